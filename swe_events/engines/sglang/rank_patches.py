"""Rewrites weight patches for one SGLang rank: only the elements that it holds, by its own names and offsets.

A patch is a file of the weight elements that changed between two weight versions, as positions and new values. It
addresses whole tensors as the model's files name them, but SGLang fuses those and shards them over its ranks.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from swe_events.engines.sglang.layout import Block, Parameter
from swe_events.weights.patch import Write, append_write, begin_patch, end_patch, read_patch
from swe_events.weights.tensors import Bits


def write_rank_patch(patches: Sequence[Path], parameters: Mapping[str, Parameter], path: Path) -> None:
    """Convert `patches`, in order, into one patch at `path` for the rank that holds `parameters`."""
    with path.open("wb") as file:
        begin_patch(file)
        for patch in patches:
            by_tensor = defaultdict(list)
            for write in read_patch(patch):
                by_tensor[write.tensor].append(write)
            for name, parameter in parameters.items():
                for write in _merged_writes(name, parameter, by_tensor):
                    append_write(file, write)
        end_patch(file)


def _merged_writes(name: str, parameter: Parameter, by_tensor: Mapping[str, list[Write]]) -> Iterator[Write]:
    """Merge the writes that touch one parameter into as few as possible.

    Each write costs a GPU kernel launch while generation is paused.
    """
    found = []
    offset = 0
    for block in parameter.blocks:
        found += [_elements_in_block(block, write, offset) for write in by_tensor.get(block.source.name, ())]
        offset += block.size
    if found:
        positions, values = (np.concatenate(arrays) for arrays in zip(*found, strict=True))
        for start in range(0, offset, 1 << 32):  # Positions are uint32, so use one write for each 2**32 elements.
            chosen = (positions >> 32) == (start >> 32)
            if chosen.any():
                dtype = parameter.blocks[0].source.dtype
                yield Write(name, dtype, start, positions[chosen].astype(np.uint32), values[chosen])


def _elements_in_block(block: Block, write: Write, offset: int) -> tuple[NDArray[np.int64], Bits]:
    """Select the new values that fall in `block`, a rectangle of a model file's tensor that lies at `offset` in the
    rank's parameter. Returns their flat positions in that parameter, and the values.
    """
    width = block.source_width
    if write.stop <= block.rows.start * width or write.start >= block.rows.stop * width:
        return np.zeros(0, np.int64), write.values[:0]
    positions = np.arange(len(write.values)) if write.positions is None else write.positions.astype(np.int64)
    rows, columns = np.divmod(positions + write.start, width)
    rows = rows - block.rows.start
    columns = columns - block.columns.start
    inside = (rows >= 0) & (rows < len(block.rows)) & (columns >= 0) & (columns < len(block.columns))
    if block.is_transposed:
        return offset + columns[inside] * len(block.rows) + rows[inside], write.values[inside]
    return offset + rows[inside] * len(block.columns) + columns[inside], write.values[inside]

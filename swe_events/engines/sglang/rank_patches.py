"""Rewrites weight patches for SGLang's ranks: for each, only the elements that it holds, by its own names and offsets.

A patch is a file of the weight elements that changed between two weight versions, as positions and new values. It
addresses whole tensors as the model's files name them, but SGLang fuses those and shards them over its ranks. A block
is a rectangle of such a tensor, which lies in one piece in a rank's parameter.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swe_events.engines.sglang.layout import Block, Parameter
from swe_events.weights.patch import Write, append_write, begin_patch, end_patch, read_patch
from swe_events.weights.simd import kernel
from swe_events.weights.tensors import CHUNK_ELEMENTS, Bits, in_parallel

Integers = NDArray[np.int64]

_WINDOW = 1 << 31
"""A write's positions have 32 bits, so a larger parameter is written in windows, which start this far apart."""
_WRITE_ELEMENTS = 1 << 19
"""A rank's changes are joined into writes of about this size, as each costs kernel launches in the pause."""
_ROW_OFFSET = 96
"""Added to each output's length, so that the outputs do not all fall into the same set of the CPU's cache."""
_ALL_POSITIONS = np.arange(CHUNK_ELEMENTS, dtype=np.uint32)


class _Band(NamedTuple):
    """Blocks of one tensor that have the same rows, and columns that do not overlap. One pass maps them all."""

    width: int
    first_row: int
    stop_row: int
    row_stride: int
    column_stride: int
    block_of_column: Integers
    """For each of the tensor's columns, the number of the block that has it, or -1."""
    outputs: Integers
    """For each block, the output that it goes to."""
    origins: Integers
    """For each block, the position that the tensor's first element would have in that output."""


class _Fanout(NamedTuple):
    """How published tensors go into one of SGLang's parameters, on all ranks."""

    outputs: list[tuple[int, int]]
    """Each output's rank, and the element of the parameter from which its positions count."""
    bands: dict[str, list[_Band]]


class RankPatcher:
    """Converts patches for the ranks that have these `layouts`: their parameters, by name."""

    def __init__(self, layouts: Sequence[Mapping[str, Parameter]]) -> None:
        names = dict.fromkeys(name for layout in layouts for name in layout)
        self._fanouts = {name: _fanout([layout.get(name) for layout in layouts]) for name in names}

    def write(self, patches: Sequence[Path], paths: Sequence[Path], threads: int | None = None) -> None:
        """Convert `patches`, in order, into one patch for each rank, at its place in `paths`."""
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("wb")) for path in paths]
            for file in files:
                begin_patch(file)
            for patch in patches:
                self._convert(patch, files, threads)
            for file in files:
                end_patch(file)

    def _convert(self, patch: Path, files: Sequence[BinaryIO], threads: int | None) -> None:
        by_tensor = defaultdict(list)
        for write in read_patch(patch):
            by_tensor[write.tensor].append(write)
        locks = [threading.Lock() for _ in files]

        def convert(name: str) -> None:
            for rank, write in _rank_writes(name, self._fanouts[name], by_tensor):
                with locks[rank]:
                    append_write(files[rank], write)

        list(in_parallel(convert, self._fanouts, threads))


def _rank_writes(name: str, fanout: _Fanout, by_tensor: Mapping[str, list[Write]]) -> Iterator[tuple[int, Write]]:
    """The writes to one parameter, each with its rank. A write's arrays hold only until the next is asked for."""
    writes = [write for source in fanout.bands for write in by_tensor.get(source, ())]
    if not writes:
        return
    # The extra row takes what belongs to no output, which spares the kernel a branch.
    shape = (len(fanout.outputs) + 1, _WRITE_ELEMENTS + CHUNK_ELEMENTS + _ROW_OFFSET)
    positions = np.empty(shape, np.uint32)
    values = np.empty(shape, writes[0].values.dtype)
    counts = np.zeros(len(positions), np.int64)

    def drain(least: int) -> Iterator[tuple[int, Write]]:
        for output in np.flatnonzero(counts >= least):
            rank, start = fanout.outputs[output]
            count = counts[output]
            yield rank, Write(name, writes[0].dtype, start, positions[output, :count], values[output, :count])
            counts[output] = 0

    for write in writes:
        assert len(write.values) <= CHUNK_ELEMENTS
        offsets = _ALL_POSITIONS[: len(write.values)] if write.positions is None else write.positions
        for band in fanout.bands[write.tensor]:
            if band.first_row * band.width - CHUNK_ELEMENTS < write.start < band.stop_row * band.width:
                fullest = _map(write.start, offsets, write.values, *band, positions, values, counts)
                if fullest >= _WRITE_ELEMENTS:
                    yield from drain(_WRITE_ELEMENTS)
    yield from drain(1)


@kernel
def _map(
    start: int,
    offsets: NDArray[np.uint32],
    new_values: Bits,
    width: int,
    first_row: int,
    stop_row: int,
    row_stride: int,
    column_stride: int,
    block_of_column: Integers,
    outputs: Integers,
    origins: Integers,
    positions: NDArray[np.uint32],
    values: Bits,
    counts: Integers,
) -> int:
    """Append a write's elements that lie in a band to their outputs. Returns the length of the longest output."""
    start_row, start_column = divmod(start, width)
    reciprocal = 1 / width  # Faster than a division, and exact for numbers of this size.
    for index in range(len(offsets)):
        offset = start_column + np.int64(offsets[index])
        rows_down = np.int64((offset + 0.5) * reciprocal)
        column = offset - rows_down * width
        row = start_row + rows_down
        block = block_of_column[np.uint64(column)]
        is_inside = (block >= 0) & (row >= first_row) & (row < stop_row)
        known = np.uint64(max(block, 0))
        output = np.uint64(outputs[known] if is_inside else len(counts) - 1)
        count = np.uint64(counts[output])
        positions[output, count] = origins[known] + row * row_stride + column * column_stride
        values[output, count] = new_values[index]
        counts[output] += is_inside
    return int(max(counts))


def _fanout(by_rank: Sequence[Parameter | None]) -> _Fanout:
    outputs: dict[tuple[int, int], int] = {}
    # By tensor and rows. A block that several ranks hold goes into a further band for each.
    groups: defaultdict[tuple[object, ...], list[tuple[Block, int, int]]] = defaultdict(list)
    copies: defaultdict[tuple[object, ...], int] = defaultdict(int)
    for rank, parameter in enumerate(by_rank):
        for block, offset in _placed_blocks(parameter) if parameter else ():
            shape = (block.source.name, block.rows, len(block.columns), block.is_transposed)
            copies[*shape, block.columns] += 1
            output = outputs.setdefault((rank, offset - offset % _WINDOW), len(outputs))
            groups[*shape, copies[*shape, block.columns]].append((block, output, offset % _WINDOW))
    bands = defaultdict(list)
    for members in groups.values():
        bands[members[0][0].source.name].append(_band(members))
    return _Fanout(list(outputs), bands)


def _placed_blocks(parameter: Parameter) -> Iterator[tuple[Block, int]]:
    """A parameter's blocks, cut to at most a window's size, each with the element at which it starts."""
    offset = 0
    for block in parameter.blocks:
        parts = -(-block.size // _WINDOW)
        for part in range(parts):
            piece = (block.column_part if block.is_transposed else block.row_part)(part, parts) if parts > 1 else block
            yield piece, offset
            offset += piece.size


def _band(members: Sequence[tuple[Block, int, int]]) -> _Band:
    """The band of these blocks, each of which is given with its output and its first position there."""
    blocks, outputs, offsets = zip(*members, strict=True)
    rows = blocks[0].rows
    width = blocks[0].source_width
    row_stride, column_stride = (1, len(rows)) if blocks[0].is_transposed else (len(blocks[0].columns), 1)
    origins = [
        offset - rows.start * row_stride - block.columns.start * column_stride
        for block, offset in zip(blocks, offsets, strict=True)
    ]
    table = _block_of_column(width, tuple(block.columns for block in blocks))
    return _Band(width, rows.start, rows.stop, row_stride, column_stride, table, np.array(outputs), np.array(origins))


@cache
def _block_of_column(width: int, columns: tuple[range, ...]) -> Integers:
    table = np.full(width, -1)
    for number, own in enumerate(columns):
        table[own.start : own.stop] = number
    return table

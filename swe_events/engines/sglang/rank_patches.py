"""Rewrites weight patches for SGLang's ranks: for each, only the elements that it holds, by its own names and offsets.

A patch is a file of the weight elements that changed between two weight versions, as positions and new values. It
addresses whole tensors as the model's files name them, but SGLang fuses those and shards them over its ranks. A block
is a rectangle of such a tensor, which lies in one piece in a rank's parameter.
"""

import math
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
Ranges = NDArray[np.uint32]

_WINDOW = 1 << 31
"""A write's positions have 32 bits, so a larger parameter is written in windows, which start this far apart."""
_WRITE_ELEMENTS = 1 << 19
"""A rank's changes are joined into writes of about this size, as each costs kernel launches in the pause."""
_ROW_OFFSET = 96
"""Added to each output's length, so that the outputs do not all fall into the same set of the CPU's cache."""
_ALL_POSITIONS = np.arange(CHUNK_ELEMENTS, dtype=np.uint32)


class _Grid(NamedTuple):
    """Blocks of one tensor that have the same shape and do not overlap. One pass over a write maps them all.

    Rows and columns are numbered by the range that they lie in, from 1. Those in no block's range have 0.
    """

    row_stride: int
    column_stride: int
    range_of_row: Ranges
    range_of_column: Ranges
    outputs: Integers
    """[row ranges, column ranges]: the output that the block goes to, or the spare one where there is no block."""
    origins: Integers
    """[row ranges, column ranges]: the position that the tensor's first element would have in that output."""


class _Fanout(NamedTuple):
    """How published tensors go into one of SGLang's parameters, on all ranks."""

    outputs: list[tuple[int, int]]
    """Each output's rank, and the element of the parameter from which its positions count."""
    grids: dict[str, list[_Grid]]


class _Buffers:
    """One thread's working memory. It is kept between versions, as touching new pages costs more than the mapping."""

    def __init__(self, outputs: int) -> None:
        # The extra row takes what belongs to no output, which spares the kernel a branch.
        shape = (outputs + 1, _WRITE_ELEMENTS + CHUNK_ELEMENTS + _ROW_OFFSET)
        self.places = np.empty((2, CHUNK_ELEMENTS), np.uint32)
        self.positions = np.empty(shape, np.uint32)
        self.values: dict[int, Bits] = {size: np.empty(shape, f"<u{size}") for size in (1, 2, 4, 8)}
        """By the size of an element. Those that are never touched take no memory."""


class RankPatcher:
    """Converts patches for the ranks that have these `layouts`: their parameters, by name."""

    def __init__(self, layouts: Sequence[Mapping[str, Parameter]]) -> None:
        names = dict.fromkeys(name for layout in layouts for name in layout)
        self._fanouts = {name: _fanout([layout.get(name) for layout in layouts]) for name in names}
        self._most_outputs = max((len(fanout.outputs) for fanout in self._fanouts.values()), default=0)
        self._idle: list[_Buffers] = []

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
            try:
                buffers = self._idle.pop()
            except IndexError:
                buffers = _Buffers(self._most_outputs)
            for rank, write in _rank_writes(name, self._fanouts[name], by_tensor, buffers):
                with locks[rank]:
                    append_write(files[rank], write)
            self._idle.append(buffers)

        list(in_parallel(convert, self._fanouts, threads))


def _rank_writes(
    name: str, fanout: _Fanout, by_tensor: Mapping[str, list[Write]], buffers: _Buffers
) -> Iterator[tuple[int, Write]]:
    """The writes to one parameter, each with its rank. A write's arrays hold only until the next is asked for."""
    writes = [write for source in fanout.grids for write in by_tensor.get(source, ())]
    if not writes:
        return
    places = buffers.places
    positions = buffers.positions
    values = buffers.values[writes[0].values.itemsize]
    counts = np.zeros(len(fanout.outputs) + 1, np.int64)

    def drain(least: int) -> Iterator[tuple[int, Write]]:
        for output in np.flatnonzero(counts >= least):
            rank, start = fanout.outputs[output]
            count = counts[output]
            yield rank, Write(name, writes[0].dtype, start, positions[output, :count], values[output, :count])
            counts[output] = 0

    for write in writes:
        assert len(write.values) <= CHUNK_ELEMENTS
        offsets = _ALL_POSITIONS[: len(write.values)] if write.positions is None else write.positions
        for grid in fanout.grids[write.tensor]:
            _locate(write.start, offsets, *grid, places)
            fullest = _append(places, write.values, positions, values, counts)
            if fullest >= _WRITE_ELEMENTS:
                yield from drain(_WRITE_ELEMENTS)
    yield from drain(1)


# As one loop, the next two take half as long again.
@kernel
def _locate(
    start: int,
    offsets: NDArray[np.uint32],
    row_stride: int,
    column_stride: int,
    range_of_row: Ranges,
    range_of_column: Ranges,
    outputs: Integers,
    origins: Integers,
    places: NDArray[np.uint32],
) -> None:
    """Fill `places`, [2, elements], with each element's output and its position there."""
    width = len(range_of_column)
    start_row, start_column = divmod(start, width)
    reciprocal = 1 / width  # Faster than a division, and exact for numbers of this size.
    for index in range(len(offsets)):
        offset = start_column + np.int64(offsets[index])
        rows_down = np.int64((offset + 0.5) * reciprocal)
        column = offset - rows_down * width
        row = start_row + rows_down
        block = range_of_row[np.uint64(row)], range_of_column[np.uint64(column)]
        places[0, index] = outputs[block]
        places[1, index] = origins[block] + row * row_stride + column * column_stride


@kernel
def _append(
    places: NDArray[np.uint32], new_values: Bits, positions: NDArray[np.uint32], values: Bits, counts: Integers
) -> int:
    """Append each element to its output. Returns the length of the longest output."""
    for index in range(len(new_values)):
        output = places[0, index]
        count = np.uint64(counts[output])
        positions[output, count] = places[1, index]
        values[output, count] = new_values[index]
        counts[output] += 1
    counts[-1] = 0
    return int(max(counts))


def _fanout(by_rank: Sequence[Parameter | None]) -> _Fanout:
    outputs: dict[tuple[int, int], int] = {}
    # By tensor and shape. A block that several ranks hold goes into a further grid for each.
    groups: defaultdict[tuple[object, ...], list[tuple[Block, int, int]]] = defaultdict(list)
    copies: defaultdict[tuple[object, ...], int] = defaultdict(int)
    for rank, parameter in enumerate(by_rank):
        for block, offset in _placed_blocks(parameter) if parameter else ():
            # Ranges of one length that start at the same remainder are either equal or apart.
            spacing = [(len(each), each.start % len(each)) for each in (block.rows, block.columns)]
            kind = (block.source.name, *spacing, block.is_transposed)
            copies[*kind, block.rows, block.columns] += 1
            output = outputs.setdefault((rank, offset - offset % _WINDOW), len(outputs))
            groups[*kind, copies[*kind, block.rows, block.columns]].append((block, output, offset % _WINDOW))
    grids = defaultdict(list)
    for members in groups.values():
        grids[members[0][0].source.name].append(_grid(members, spare_output=len(outputs)))
    return _Fanout(list(outputs), grids)


def _placed_blocks(parameter: Parameter) -> Iterator[tuple[Block, int]]:
    """A parameter's blocks, cut to at most a window's size, each with the element at which it starts."""
    offset = 0
    for block in parameter.blocks:
        parts = -(-block.size // _WINDOW)
        for part in range(parts):
            piece = (block.column_part if block.is_transposed else block.row_part)(part, parts) if parts > 1 else block
            yield piece, offset
            offset += piece.size


def _grid(members: Sequence[tuple[Block, int, int]], spare_output: int) -> _Grid:
    """The grid of these blocks, each of which is given with its output and its first position there."""
    first = members[0][0]
    row_stride, column_stride = (1, len(first.rows)) if first.is_transposed else (len(first.columns), 1)
    height = math.prod(first.source.shape) // first.source_width
    range_of_row = _numbered(height, frozenset(block.rows for block, _, _ in members))
    range_of_column = _numbered(first.source_width, frozenset(block.columns for block, _, _ in members))
    outputs = np.full((range_of_row.max() + 1, range_of_column.max() + 1), spare_output)
    origins = np.zeros_like(outputs)
    for block, output, offset in members:
        cell = range_of_row[block.rows.start], range_of_column[block.columns.start]
        outputs[cell] = output
        origins[cell] = offset - block.rows.start * row_stride - block.columns.start * column_stride
    return _Grid(row_stride, column_stride, range_of_row, range_of_column, outputs, origins)


@cache
def _numbered(length: int, ranges: frozenset[range]) -> Ranges:
    table = np.zeros(length, np.uint32)
    for number, each in enumerate(ranges, 1):
        table[each.start : each.stop] = number
    return table

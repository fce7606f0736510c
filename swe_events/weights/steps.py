"""The `steps` codec: which elements changed, and by how many representable values, given the base's exponents.

An update of one size moves a small weight far more often than a large one. Within a class of equal exponents the
changes are close to independent, so their gaps are geometric, and a Rice code comes close to their entropy.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from swe_events.weights import bit_codes, exponent_index
from swe_events.weights.bit_codes import Numbers, Padded, Words, peek, read_number, write_bits, write_number
from swe_events.weights.exponent_index import CLASSES, Index, Window
from swe_events.weights.simd import bit_length, inlined, kernel, wide
from swe_events.weights.tensors import CHUNK_ELEMENTS, Bits

Steps = NDArray[np.int32]
Bounds = NDArray[np.int64]
"""[classes + 1]: where each class's changes start, in arrays sorted by class."""

_MAX_PAYLOAD_BYTES = 4 * CHUNK_ELEMENTS
_SIGNS_AT_ONCE = 32


class _Workspace(NamedTuple):
    """Room for a chunk in which everything changes. Only the pages that get touched take memory."""

    classes: Index
    positions: Numbers
    ranks: Numbers
    spare: Numbers
    steps: Steps
    bounds: Bounds
    stream: Words


_idle: list[_Workspace] = []


@contextmanager
def _workspace() -> Iterator[_Workspace]:
    """Workspaces outlive threads, as faulting fresh pages in would cost more than coding a chunk."""
    try:
        space = _idle.pop()
    except IndexError:
        space = _Workspace(
            Index.with_room_for(CHUNK_ELEMENTS),
            np.empty(CHUNK_ELEMENTS + 4, np.uint32),
            np.empty(CHUNK_ELEMENTS + 4, np.uint32),
            np.empty(CHUNK_ELEMENTS // 2, np.uint32),
            np.empty(CHUNK_ELEMENTS, np.int32),
            np.empty(CLASSES + 1, np.int64),
            np.empty(_MAX_PAYLOAD_BYTES // 8 + 2, np.uint64),
        )
    try:
        yield space
    finally:
        _idle.append(space)


def release_workspaces() -> None:
    """Free what idle threads have left behind."""
    _idle.clear()


def encode(base: Bits, new: Bits, shift: int, mask: int) -> bytes | None:
    """Empty if nothing changed, and None if the payload would be larger than the chunk."""
    if base.shape != new.shape or base.dtype != new.dtype:
        raise ValueError("the two versions of a chunk must have one length and one width")
    base, new = _for_reading(base), _for_reading(new)
    with _workspace() as space:
        size = _encode(space, base, new, shift, mask)
        return space.stream.view(np.uint8)[:size].tobytes() if size <= new.nbytes else None


def apply(payload: memoryview, target: Bits, shift: int, mask: int, locate: bool) -> Numbers | None:
    """The whole payload is decoded first, so a malformed one changes nothing."""
    _check_chunk(target)
    if not target.flags.writeable:
        raise ValueError("the chunk is read-only")
    if not len(payload):
        return np.empty(0, np.uint32)
    if len(payload) > target.nbytes:
        raise ValueError(f"it has {len(payload):,} bytes of steps for a chunk of {target.nbytes:,}")
    with _workspace() as space:
        data = space.stream.view(np.uint8)[: len(payload) + bit_codes.PADDING]
        data[: len(payload)], data[len(payload) :] = payload, 0
        count = _apply(space, data, target, shift, mask, bool(locate))
        return space.ranks[:count].copy() if locate else None


def _check_chunk(bits: Bits) -> None:
    """The kernels check no bounds."""
    if not (bits.ndim == 1 and bits.flags.c_contiguous and 0 < len(bits) <= CHUNK_ELEMENTS and bits.itemsize <= 4):
        raise ValueError(f"a chunk must be 1 to {CHUNK_ELEMENTS:,} adjacent elements of at most 32 bits")


def _for_reading(bits: Bits) -> Bits:
    """numba would compile a kernel again for each mix of writable arguments."""
    _check_chunk(bits)
    view = bits.view()
    view.flags.writeable = False
    return view


@kernel
def _encode(space: _Workspace, base: Bits, new: Bits, shift: int, mask: int) -> int:
    """Returns the payload's size. One call for each chunk, because threads queue for the GIL between calls."""
    window = Window(shift, mask, exponent_index.choose_top(base, shift, mask))
    count = exponent_index.build(space.classes, base, window, new, space.positions)
    if not count:
        return 0
    _sort_by_class(space, base, new, window, count)
    return (_write_payload(space, window.top) + 7) >> 3


@kernel
def _apply(space: _Workspace, data: Padded, target: Bits, shift: int, mask: int, locate: bool) -> int:
    """Returns the number of changes. With `locate`, leaves their positions in `space.ranks`, in order."""
    exponent_index.build(space.classes, target, Window(shift, mask, wide(data[0])), None, space.positions)
    count = _read_payload(space, data)
    for entry in range(count):
        target[space.positions[entry]] += space.steps[entry]
    if locate:
        _sort_into(space.ranks, space.positions[:count], space.stream[: (len(target) + 63) >> 6])
    return count


@inlined
def _sort_by_class(space: _Workspace, base: Bits, new: Bits, window: Window, count: int) -> None:
    """From the changes' positions to their ranks, steps and bounds."""
    bounds, unused_bits = space.bounds, 64 - 8 * base.itemsize
    for kind in range(CLASSES + 1):
        bounds[kind] = 0
    for entry in range(count):
        bounds[np.uint64(exponent_index.class_of(base[space.positions[entry]], window))] += 1
    for kind in range(CLASSES):
        bounds[kind + 1] += bounds[kind]
    for entry in range(count - 1, -1, -1):  # Backwards, which moves each bound from its class's end to its start.
        position = space.positions[np.uint64(entry)]
        kind = exponent_index.class_of(base[position], window)
        bounds[np.uint64(kind)] -= 1
        place = np.uint64(bounds[np.uint64(kind)])
        space.ranks[place] = exponent_index.rank_of(space.classes, kind, wide(position))
        space.steps[place] = (np.int64(new[position]) - np.int64(base[position])) << unused_bits >> unused_bits


@inlined
def _count_order(previous: int) -> int:
    """Neighbouring classes have like counts: half the members, twice as likely to change. Noise goes as the root."""
    length: int = bit_length(previous)
    return (length + 2) >> 1 if previous else 0


@kernel
def _write_payload(space: _Workspace, top: int) -> int:
    """Returns its length in bits."""
    words, previous = space.stream, 0
    words[0] = 0
    at = write_bits(words, 0, top, 8)
    for kind in range(CLASSES):
        start, stop, size = space.bounds[kind], space.bounds[kind + 1], space.classes.sizes[kind]
        if size:
            change = stop - start - previous
            at = write_number(words, at, change << 1 ^ change >> 63, _count_order(previous))
            previous = stop - start
        if stop > start:
            at = bit_codes.write_subset(words, at, space.ranks[start:stop], size, space.spare)
            at = _write_steps(words, at, space.steps[start:stop], space.positions, space.spare)
    return at


@kernel
def _read_payload(space: _Workspace, data: Padded) -> int:
    """Leaves the changes' positions and steps in the workspace, and returns their count."""
    at, previous, start = 8, 0, 0
    for kind in range(CLASSES):
        size = space.classes.sizes[kind]
        if size:
            folded, at = read_number(data, at, _count_order(previous))
            count = previous = previous + (folded >> 1 ^ -(folded & 1))
            if not 0 <= count <= size:
                raise ValueError("a class has more changes than elements, or fewer than none")
            if count:
                at = bit_codes.read_subset(data, at, space.positions[start : start + count], size, space.spare)
                exponent_index.ranks_to_positions(space.classes, kind, space.positions[start : start + count])
                at = _read_steps(data, at, space.steps[start : start + count], space.ranks, space.spare)
                start += count
    if (at + 7) >> 3 != len(data) - bit_codes.PADDING or peek(data, at):
        raise ValueError("the steps do not end where the payload does")
    return start


@kernel
def _write_steps(words: Words, at: int, steps: Steps, long_ones: Numbers, spare: Numbers) -> int:
    """The signs, then which steps are longer than one, then their lengths."""
    long_count = 0
    for first in range(0, len(steps), _SIGNS_AT_ONCE):
        signs, count = 0, min(_SIGNS_AT_ONCE, len(steps) - first)
        for bit in range(count):
            step = wide(steps[np.uint64(first + bit)])
            signs |= (step >> 63 & 1) << bit
            long_ones[np.uint64(long_count)] = first + bit
            long_count += abs(step) > 1
        at = write_bits(words, at, signs, count)
    at = write_number(words, at, long_count, 0)
    if not long_count:
        return at
    at = bit_codes.write_subset(words, at, long_ones[:long_count], len(steps), spare)
    # The mean of the logarithms, because the few steps that cross zero are enormous.
    total_bits = 0
    for entry in range(long_count):
        total_bits += bit_length(abs(wide(steps[long_ones[entry]])) - 2)
    order = min((4 * total_bits + long_count) // (4 * long_count), bit_codes.MAX_ORDER)
    at = write_number(words, at, order, 0)
    for entry in range(long_count):
        at = bit_codes.write_length(words, at, abs(wide(steps[long_ones[entry]])) - 2, order)
    return at


@kernel
def _read_steps(data: Padded, at: int, steps: Steps, long_ones: Numbers, spare: Numbers) -> int:
    for first in range(0, len(steps), _SIGNS_AT_ONCE):
        signs = peek(data, at + first)
        for bit in range(min(_SIGNS_AT_ONCE, len(steps) - first)):
            steps[np.uint64(first + bit)] = 1 - 2 * (signs >> bit & 1)
    long_count, at = read_number(data, at + len(steps), 0)
    if long_count > len(steps):
        raise ValueError("a class has more long steps than changes")
    if not long_count:
        return at
    at = bit_codes.read_subset(data, at, long_ones[:long_count], len(steps), spare)
    order, at = read_number(data, at, 0)
    if order > bit_codes.MAX_ORDER:
        raise ValueError("a step is absurdly long")
    for entry in range(long_count):
        excess, at = bit_codes.read_length(data, at, order)
        steps[long_ones[entry]] *= excess + 2
    return at


@kernel
def _sort_into(ordered: Numbers, positions: Numbers, bitmap: Words) -> None:
    """Distinct positions sort by way of a bitmap, with no comparisons."""
    for word in range(len(bitmap)):
        bitmap[word] = 0
    for entry in range(len(positions)):
        position = np.uint64(positions[entry])
        bitmap[position >> np.uint64(6)] |= np.uint64(1) << (position & np.uint64(63))
    count = 0
    for word in range(len(bitmap)):
        count = exponent_index.list_set_bits(bitmap[word], word * 64, ordered, count)

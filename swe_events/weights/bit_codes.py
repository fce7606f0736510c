"""Integers and subsets as a stream of bits, lowest bit first. schemas/weights.md defines each code.

Every function takes the place in the stream, in bits, and returns the place after its code. Neither side leaves its
buffer: a writer that runs out of room overwrites the last words, and a reader finds zeros. Callers compare the final
place with the buffer's size.
"""

import numpy as np
from numpy.typing import NDArray

from swe_events.weights.simd import bit_length, inlined, kernel, load_word, popcount, trailing_zeros, wide

Words = NDArray[np.uint64]
"""What a writer fills. The first word must start as 0."""
Padded = NDArray[np.uint8]
"""What a reader reads: the stream, then `PADDING` zero bytes."""
Numbers = NDArray[np.uint32]

PADDING = 8
MAX_ORDER = 31
_PEEK_BITS = 56
_UNARY_LIMIT = 8
_MAX_NUMBER_BITS = 32


@inlined
def write_bits(words: Words, at: int, value: int, count: int) -> int:
    word, used = np.uint64(min(at >> 6, len(words) - 2)), np.uint64(at & 63)
    words[word] |= np.uint64(value) << used
    words[word + np.uint64(1)] = np.uint64(value) >> np.uint64(1) >> (np.uint64(63) - used)
    return at + count


@inlined
def peek(data: Padded, at: int) -> int:
    """The low 56 bits are the stream's."""
    word: int = load_word(data, min(at >> 3, len(data) - PADDING))
    return word >> (at & 7)


@kernel
def write_number(words: Words, at: int, number: int, order: int) -> int:
    """Exp-Golomb."""
    width = bit_length(number + (1 << order)) - 1
    at = write_bits(words, at, 1 << width - order, width - order + 1)
    return write_bits(words, at, number + (1 << order) - (1 << width), width)


@kernel
def read_number(data: Padded, at: int, order: int) -> tuple[int, int]:
    zeros = trailing_zeros(peek(data, at))
    width = zeros + order
    if width > _MAX_NUMBER_BITS:
        raise ValueError("a number is cut short or absurdly large")
    at += zeros + 1
    return (1 << width) - (1 << order) + (peek(data, at) & (1 << width) - 1), at + width


@inlined
def write_length(words: Words, at: int, number: int, order: int) -> int:
    """Rice, which turns into Exp-Golomb for outliers."""
    quotient, remainder = number >> order, number & (1 << order) - 1
    if quotient < _UNARY_LIMIT:
        return write_bits(words, at, (remainder << 1 | 1) << quotient, quotient + 1 + order)
    at = write_number(words, write_bits(words, at, 0, _UNARY_LIMIT), quotient - _UNARY_LIMIT, 0)
    return write_bits(words, at, remainder, order)


@inlined
def read_length(data: Padded, at: int, order: int) -> tuple[int, int]:
    bits = peek(data, at)
    quotient = trailing_zeros(bits)
    if quotient < _UNARY_LIMIT:
        return quotient << order | bits >> quotient + 1 & (1 << order) - 1, at + quotient + 1 + order
    beyond, at = read_number(data, at + _UNARY_LIMIT, 0)
    if beyond >> MAX_ORDER - order:
        raise ValueError("a step is absurdly long")
    return _UNARY_LIMIT + beyond << order | peek(data, at) & (1 << order) - 1, at + order


@inlined
def _gap_order(count: int, size: int) -> int:
    """The best Rice parameter, if the gaps are geometric."""
    length: int = bit_length(31 * (2 * size - count) // (64 * (count + 1)))
    return max(0, length - 1)


@kernel
def _write_gaps(words: Words, at: int, members: Numbers, size: int) -> int:
    """Rice codes, with all the remainders before all the quotients, so that no code's place waits on the last."""
    order, expected = _gap_order(len(members), size), 0
    for entry in range(len(members)):
        at = write_bits(words, at, wide(members[entry]) - expected & (1 << order) - 1, order)
        expected = wide(members[entry]) + 1
    expected = 0
    for entry in range(len(members)):
        quotient = wide(members[entry]) - expected >> order
        while quotient >= _PEEK_BITS:
            at, quotient = write_bits(words, at, 0, _PEEK_BITS), quotient - _PEEK_BITS
        at = write_bits(words, at, 1 << quotient, quotient + 1)
        expected = wide(members[entry]) + 1
    return at


@kernel
def _read_gaps(data: Padded, at: int, members: Numbers, size: int) -> int:
    order, entry, remainders, member = _gap_order(len(members), size), 0, 0, -1
    window = end = quotients_at = at + len(members) * order
    while entry < len(members):
        if window >> 3 >= len(data):
            raise ValueError("the positions are cut short")
        ones = peek(data, window) & (1 << _PEEK_BITS) - 1
        for _ in range(min(popcount(ones), len(members) - entry)):
            end = window + trailing_zeros(ones) + 1
            ones &= ones - 1
            remainders += peek(data, at) & (1 << order) - 1
            # The zeros so far are the sum of the quotients.
            member = (end - quotients_at - entry - 1 << order) + remainders + entry
            members[np.uint64(entry)] = member
            at, entry = at + order, entry + 1
        window += _PEEK_BITS
    if member >= size:
        raise ValueError("a position lies outside its class")
    return end


@kernel
def _complement(members: Numbers, others: Numbers) -> None:
    """Fill `others` with the numbers below their joint count that are not members."""
    for entry in range(len(others)):
        others[entry] = 0
    for entry in range(len(members)):
        others_before = wide(members[entry]) - entry
        if others_before < len(others):
            others[others_before] = entry + 1
    skipped = 0
    for entry in range(len(others)):
        skipped = max(skipped, wide(others[entry]))
        others[entry] = entry + skipped


@kernel
def write_subset(words: Words, at: int, members: Numbers, size: int, spare: Numbers) -> int:
    """Rising numbers below `size`, or those left out if they are fewer. The reader must know the count and `size`."""
    if 2 * len(members) <= size:
        return _write_gaps(words, at, members, size)
    _complement(members, spare[: size - len(members)])
    return _write_gaps(words, at, spare[: size - len(members)], size)


@kernel
def read_subset(data: Padded, at: int, members: Numbers, size: int, spare: Numbers) -> int:
    """Fills `members` with rising numbers below `size`, whatever the stream holds, or raises."""
    if 2 * len(members) <= size:
        return _read_gaps(data, at, members, size)
    at = _read_gaps(data, at, spare[: size - len(members)], size)
    _complement(spare[: size - len(members)], members)
    return at

"""Integers and subsets as a stream of bits, lowest bit first. schemas/weights.md defines each code.

Every function takes the place in the stream, in bits, and returns the place after its code. Neither side leaves its
buffer: a writer that runs out of room overwrites the last words, and a reader finds zeros. Callers compare the final
place with the buffer's size.
"""

import numpy as np
from numpy.typing import NDArray

from swe_events.weights.simd import bit_length, inlined, kernel, load_word, trailing_zeros, wide

Words = NDArray[np.uint64]
"""What a writer fills. The first word must start as 0."""
Padded = NDArray[np.uint8]
"""What a reader reads: the stream, then `PADDING` zero bytes."""
Numbers = NDArray[np.uint32]

PADDING = 8
MAX_DIVISOR = 1 << 30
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
    """The low 57 bits are the stream's."""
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
def write_golomb(words: Words, at: int, number: int, divisor: int) -> int:
    quotient = wide(np.uint32(number) // np.uint32(divisor))
    remainder = number - quotient * divisor
    width = bit_length(divisor) - 1
    short = (2 << width) - divisor
    # Arithmetic instead of branches, here and in the reader: which remainders are long cannot be predicted.
    is_long = (short - remainder - 1) >> 63
    excess = (remainder - short) & is_long
    code = remainder - excess + (excess >> 1) | (excess & 1) << width
    if quotient < _UNARY_LIMIT:
        return write_bits(words, at, (code << 1 | 1) << quotient, quotient + 1 + width - is_long)
    at = write_number(words, write_bits(words, at, 0, _UNARY_LIMIT), quotient - _UNARY_LIMIT, 0)
    return write_bits(words, at, code, width - is_long)


@inlined
def read_golomb(data: Padded, at: int, divisor: int) -> tuple[int, int]:
    bits = peek(data, at)
    quotient = trailing_zeros(bits)
    if quotient < _UNARY_LIMIT:
        bits, at = bits >> 1 >> quotient, at + quotient + 1
    else:
        beyond, at = read_number(data, at + _UNARY_LIMIT, 0)
        quotient, bits = _UNARY_LIMIT + beyond, peek(data, at)
        if quotient >> 31:
            raise ValueError("a number is absurdly large")
    width = bit_length(divisor) - 1
    short = (2 << width) - divisor
    code = bits & (1 << width) - 1
    is_long = (short - code - 1) >> 63
    return quotient * divisor + code + ((code - short + (bits >> width & 1)) & is_long), at + width - is_long


@inlined
def _gap_divisor(listed: int, size: int) -> int:
    """The best divisor for geometric gaps is near ln 2 times their mean."""
    return max(1, (177 * size + 43 * listed) // (256 * (listed + 1)))


@kernel
def write_subset(words: Words, at: int, members: Numbers, size: int) -> int:
    """Rising numbers below `size`, as gaps. The reader must know how many there are, and `size`."""
    count, expected = len(members), 0
    if 2 * count <= size:
        divisor = _gap_divisor(count, size)
        for entry in range(count):
            at = write_golomb(words, at, wide(members[entry]) - expected, divisor)
            expected = wide(members[entry]) + 1
        return at
    divisor, gap = _gap_divisor(size - count, size), 0
    for entry in range(count + 1):  # Those left out are fewer, so list them instead.
        member = wide(members[entry]) if entry < count else size
        for _ in range(expected, member):
            at, gap = write_golomb(words, at, gap, divisor), 0
        expected, gap = member + 1, gap + 1
    return at


@kernel
def read_subset(data: Padded, at: int, members: Numbers, size: int) -> int:
    """Fills `members` with rising numbers below `size`, whatever the stream holds, or raises."""
    count, expected = len(members), 0
    if 2 * count <= size:
        divisor = _gap_divisor(count, size)
        for entry in range(count):
            gap, at = read_golomb(data, at, divisor)
            expected += gap + 1
            if expected > size:
                raise ValueError("a position lies outside its class")
            members[entry] = expected - 1
        return at
    divisor, filled = _gap_divisor(size - count, size), 0
    for left_out in range(size - count + 1):
        gap = count - filled
        if left_out < size - count:
            gap, at = read_golomb(data, at, divisor)
        if filled + gap > count:
            raise ValueError("a position lies outside its class")
        for entry in range(filled, filled + gap):
            members[entry] = entry + left_out
        filled += gap
    return at

"""A frame carries one chunk: its codec, the start of its checksum once applied, and the payload.

Frames are independent, so any number of threads can write or apply them. schemas/weights.md gives the bytes.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from swe_events.weights import codecs
from swe_events.weights.codecs import Codec, Positions
from swe_events.weights.tensors import BadWeights, Chunk, Weights, digest, in_parallel

_CHECK_BYTES = 4
_MAX_LENGTH_BYTES = 4


class Frame(NamedTuple):
    codec: Codec
    check: bytes
    payload: memoryview


class Encoded(NamedTuple):
    chunk: Chunk
    digest: bytes
    frame: bytes


class Applied(NamedTuple):
    chunk: Chunk
    digest: bytes
    changed: Positions | None
    """None if any element may have changed."""


def encode_frames(base: Weights | None, new: Weights, codec: Codec, threads: int | None) -> Iterator[Encoded]:
    """With no base, the frames are a snapshot."""

    def encode(chunk: Chunk) -> Encoded:
        if base is not None and chunk.spec in shared:
            used, payload = codecs.encode_chunk(codec, base[chunk], new[chunk], chunk.spec.dtype)
        else:
            used, payload = codecs.encode_chunk(codecs.PLANES, new[chunk], new[chunk], chunk.spec.dtype)
        result = digest(new[chunk])
        return Encoded(chunk, result, bytes([used.tag]) + result[:_CHECK_BYTES] + _varint(len(payload)) + payload)

    shared = set(base.specs if base else ())
    return in_parallel(encode, new.chunks, threads)


def parse_frames(data: memoryview, source: str) -> Iterator[Frame]:
    at = 0
    while at < len(data):
        if (codec := codecs.BY_TAG.get(data[at])) is None:
            raise BadWeights(f"{source} is corrupt or from a newer release: unknown codec {data[at]}")
        check = bytes(data[at + 1 : at + 1 + _CHECK_BYTES])
        length, at = _read_varint(data, at + 1 + _CHECK_BYTES, source)
        if at + length > len(data):
            raise BadWeights(f"{source} is truncated: a frame claims {length:,} bytes, {len(data) - at:,} are left")
        yield Frame(codec, check, data[at : at + length])
        at += length


def apply_frames(
    frames: Iterable[Frame], target: Weights, source: str, threads: int | None, *, locate: bool = True
) -> Iterator[Applied]:
    """Apply one frame to each of the target's chunks, in place. After an error the target is neither version.

    A caller with no use for `Applied.changed` saves time with `locate=False`.
    """

    def apply(pair: tuple[Frame, Chunk]) -> Applied:
        frame, chunk = pair
        place = f"{chunk.spec.name}[{chunk.start}:{chunk.stop}]"
        try:
            changed = frame.codec.apply(frame.payload, target[chunk], chunk.spec.dtype, locate)
        except ValueError as error:
            raise BadWeights(f"{source} is corrupt at {place}: {error}") from error
        result = digest(target[chunk])
        if not result.startswith(frame.check):
            raise BadWeights(f"{source} gives the wrong checksum at {place}: it is corrupt, or has another base")
        return Applied(chunk, result, changed)

    try:
        yield from in_parallel(apply, zip(frames, target.chunks, strict=True), threads)
    except ValueError as error:
        raise BadWeights(f"{source} is corrupt: it does not hold one frame for each chunk") from error


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def _read_varint(data: memoryview, at: int, source: str) -> tuple[int, int]:
    number = 0
    for count, byte in enumerate(data[at : at + _MAX_LENGTH_BYTES]):
        number |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return number, at + count + 1
    if at + _MAX_LENGTH_BYTES > len(data):
        raise BadWeights(f"{source} is truncated: it ends inside a frame's header")
    raise BadWeights(f"{source} is corrupt: a frame claims an absurd size")

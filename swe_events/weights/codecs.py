"""Ways to write one chunk. All are lossless, as they work on bits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import zstandard
from numpy.typing import NDArray

from swe_events.weights.tensors import Bits

Positions = NDArray[np.uint32]


@dataclass(frozen=True)
class Codec:
    name: str
    tag: int
    """Its byte in a stored frame. A tag never changes its meaning."""
    encode: Callable[[Bits, Bits, str], bytes]
    """From the base's bits, the new bits and their dtype."""
    apply: Callable[[memoryview, Bits, str], Positions | None]
    """Turns the base's bits into the new ones, in place. Returns where they changed, or None for anywhere."""


def _compress(data: Bits) -> bytes:
    return zstandard.compress(np.ascontiguousarray(data).data, 1)


def _decompress(payload: memoryview, like: Bits) -> NDArray[np.uint8]:
    """Checks the claimed size first, so that a small frame cannot ask for much memory."""
    try:
        if (claimed := zstandard.frame_content_size(payload)) != like.nbytes:
            raise ValueError(f"it claims {claimed:,} bytes for a chunk of {like.nbytes:,}")
        return np.frombuffer(zstandard.decompress(payload), np.uint8)
    except zstandard.ZstdError as error:
        raise ValueError(str(error)) from error


def _apply_xor(payload: memoryview, target: Bits, _dtype: str) -> Positions:
    flipped = _decompress(payload, target).view(target.dtype)
    target ^= flipped
    return np.flatnonzero(flipped != 0).astype(np.uint32)


def _encode_planes(_base: Bits, new: Bits, _dtype: str) -> bytes:
    """Bytes of equal significance go together, as exponents compress and mantissas do not."""
    return _compress(np.stack([new.view(np.uint8)[plane :: new.itemsize] for plane in range(new.itemsize)]))


def _apply_planes(payload: memoryview, target: Bits, _dtype: str) -> None:
    for plane, values in enumerate(_decompress(payload, target).reshape(target.itemsize, -1)):
        target.view(np.uint8)[plane :: target.itemsize] = values


UNCHANGED = Codec("unchanged", 0, lambda *_: b"", lambda *_: np.empty(0, np.uint32))
PLANES = Codec("planes", 1, _encode_planes, _apply_planes)
XOR_ZSTD = Codec("xor-zstd", 2, lambda base, new, _: _compress(base ^ new), _apply_xor)

BY_TAG = {codec.tag: codec for codec in (UNCHANGED, PLANES, XOR_ZSTD)}


def encode_chunk(codec: Codec, base: Bits, new: Bits, dtype: str) -> tuple[Codec, bytes]:
    if codec is not PLANES and np.array_equal(base, new):
        return UNCHANGED, b""
    return codec, codec.encode(base, new, dtype)

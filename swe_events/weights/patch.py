"""A patch is a delta already decoded and verified: positions and their new values, ready to be written.

It passes from the staging folder to an engine on the same node, and is not kept.
"""

import mmap
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swe_events.weights.tensors import DTYPE_BITS, BadWeights, Bits, Chunk, Weights

PATCH_HANDLER = "swe_events_patch"
"""The name under which the local engine takes patches at `/plugin_weight_update`."""
RANK_PATCH_HANDLER = "swe_events_rank_patch"
"""The same for our plugin in SGLang."""

_MAGIC = b"SEWP\x01\0\0\0"
_ENTRY = struct.Struct("<16sQIH?x")
_END = _ENTRY.pack(b"", 0, 0, 0, False)
_DENSE_SHARE = 0.25


class Patches(BaseModel):
    """What an engine is told: the files, and the version that they follow."""

    paths: list[Path]
    """The local engine applies them in order. In SGLang, each tensor-parallel rank takes one."""
    base_version: str


class Write(NamedTuple):
    tensor: str
    dtype: str
    start: int
    positions: NDArray[np.uint32] | None
    """Counted from `start`. None if the values follow one another."""
    values: Bits

    @property
    def stop(self) -> int:
        """Past the last element written."""
        return self.start + (len(self.values) if self.positions is None else int(self.positions.max()) + 1)


def begin_patch(file: BinaryIO) -> None:
    file.write(_MAGIC)


def append_change(file: BinaryIO, weights: Weights, chunk: Chunk, changed: NDArray[np.uint32] | None) -> None:
    """`changed` is None if any element may have."""
    bits = weights[chunk]
    positions = None if changed is None or len(changed) > _DENSE_SHARE * len(bits) else changed
    if len(values := bits if positions is None else bits[positions]):
        append_write(file, Write(chunk.spec.name, chunk.spec.dtype, chunk.start, positions, values))


def append_write(file: BinaryIO, write: Write) -> None:
    name, positions = write.tensor.encode(), write.positions
    file.write(_ENTRY.pack(write.dtype.encode(), write.start, len(write.values), len(name), positions is None))
    for part in (memoryview(name), memoryview(b"") if positions is None else positions.data, write.values.data):
        file.write(part)
        file.write(bytes(-part.nbytes % 8))


def end_patch(file: BinaryIO) -> None:
    file.write(_END)


def read_patch(path: Path) -> list[Write]:
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise BadWeights(f"{path} is not a patch, or is from another release")
        # Dense writes are read during the pause, which faulting their pages in would lengthen.
        data = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=mmap.PROT_READ)
    try:
        return list(_writes(data))
    except (struct.error, ValueError, KeyError) as error:
        raise BadWeights(f"{path} is truncated or corrupt") from error


def _writes(data: mmap.mmap) -> Iterator[Write]:
    at = len(_MAGIC)

    def take(width: int, count: int) -> Bits:
        nonlocal at
        array = np.frombuffer(data, f"<u{width}", count, at)
        at += array.nbytes + -array.nbytes % 8
        return array

    while (entry := take(1, _ENTRY.size).tobytes()) != _END:
        padded_dtype, start, count, name_size, is_dense = _ENTRY.unpack(entry)
        dtype, name = padded_dtype.rstrip(b"\0").decode(), take(1, name_size).tobytes().decode()
        positions = None if is_dense else take(4, count).view(np.uint32)
        yield Write(name, dtype, start, positions, take(max(1, DTYPE_BITS[dtype] // 8), count))

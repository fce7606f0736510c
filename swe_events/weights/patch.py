"""The patch file: the changes between two weight versions, decoded and verified, as positions and their new values.

A node (the service that delivers weights to one machine) writes it for the engines there, and deletes it afterwards.
"""

import mmap
import struct
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swe_events.weights.tensors import DTYPE_BITS, BadWeights, Bits, Chunk, Weights

PATCH_HANDLER = "swe_events_patch"
"""The handler name under which the local engine accepts patches at `/plugin_weight_update`."""
RANK_PATCH_HANDLER = "swe_events_rank_patch"
"""The handler name under which our SGLang plugin accepts one patch for each tensor-parallel rank."""

_MAGIC = b"SEWP\x01\0\0\0"
_ENTRY = struct.Struct("<16sQIH?x")
_END = _ENTRY.pack(b"", 0, 0, 0, False)
_DENSE_FRACTION = 0.25
"""If more than this fraction of a chunk (a slice of a tensor) changed, the patch holds the whole chunk."""


JOB_STATE = "swe_events_job"
"""The key, among a rank's checksums, at which our SGLang plugin reports `running`, `done` or a failure."""


class PluginJob(StrEnum):
    """What our SGLang plugin does on each rank while the engine generates."""

    CHECKSUM = "swe_events_checksum"
    STAGE = "swe_events_stage"
    """Read and check the rank's patch."""
    USE_FOLDER = "swe_events_use_folder"
    """Have the next reload read the rank's own model folder."""


class Patches(BaseModel):
    """The request that tells an engine which patch files to apply, and which version they apply to."""

    paths: list[Path]
    """The patch files. The local engine applies all of them in order. SGLang gets one for each tensor-parallel rank."""
    base_version: str


class Write(NamedTuple):
    """One entry of a patch: new values for some elements of a flattened tensor."""

    tensor: str
    dtype: str
    start: int
    positions: NDArray[np.uint32] | None
    """Where each value goes, counted from `start`. None if the values are contiguous."""
    values: Bits

    @property
    def stop(self) -> int:
        """The index just after the last element written."""
        return self.start + (len(self.values) if self.positions is None else int(self.positions.max()) + 1)


def begin_patch(file: BinaryIO) -> None:
    file.write(_MAGIC)


def append_change(file: BinaryIO, weights: Weights, chunk: Chunk, changed: NDArray[np.uint32] | None) -> None:
    """Append the current values at a chunk's `changed` positions, or the whole chunk if `changed` is None."""
    bits = weights[chunk]
    positions = None if changed is None or len(changed) > _DENSE_FRACTION * len(bits) else changed
    values = bits if positions is None else bits[positions]
    if len(values):
        append_write(file, Write(chunk.spec.name, chunk.spec.dtype, chunk.start, positions, values))


def append_write(file: BinaryIO, write: Write) -> None:
    name = write.tensor.encode()
    positions = write.positions
    file.write(_ENTRY.pack(write.dtype.encode(), write.start, len(write.values), len(name), positions is None))
    position_bytes = memoryview(b"") if positions is None else positions.data
    for part in (memoryview(name), position_bytes, write.values.data):
        file.write(part)
        file.write(bytes(-part.nbytes % 8))  # Pad to a multiple of eight bytes.


def end_patch(file: BinaryIO) -> None:
    file.write(_END)


def read_patch(path: Path) -> list[Write]:
    """Read a patch file's entries. Their arrays are read-only views of the memory-mapped file."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise BadWeights(f"{path} is not a patch, or is from another release")
        # Load all pages now: the engine reads some values while generation is paused, and page faults would slow that.
        data = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, prot=mmap.PROT_READ)
    try:
        return list(_parse_writes(data))
    except (struct.error, ValueError, KeyError) as error:
        raise BadWeights(f"{path} is truncated or corrupt") from error


def _parse_writes(data: mmap.mmap) -> Iterator[Write]:
    offset = len(_MAGIC)

    def take(width: int, count: int) -> Bits:
        nonlocal offset
        array = np.frombuffer(data, f"<u{width}", count, offset)
        offset += array.nbytes + -array.nbytes % 8
        return array

    while (entry := take(1, _ENTRY.size).tobytes()) != _END:
        padded_dtype, start, count, name_size, is_dense = _ENTRY.unpack(entry)
        dtype = padded_dtype.rstrip(b"\0").decode()
        name = take(1, name_size).tobytes().decode()
        positions = None if is_dense else take(4, count).view(np.uint32)
        values = take(max(1, DTYPE_BITS[dtype] // 8), count)
        yield Write(name, dtype, start, positions, values)

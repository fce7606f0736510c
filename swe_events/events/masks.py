"""Keep-sets, and their binary record. schemas/masks.md gives the layout."""

import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import ConfigDict

from swe_events.events.envelope import Count, Event
from swe_events.events.episodes import Attempt, trajectory_id

_MAGIC = b"SEKS"
_LAYOUT_VERSION = 1
_PREAMBLE = struct.Struct("<4sHHII")


@dataclass(frozen=True, eq=False)
class KeepSets:
    """For each sampled token, the ids that the sampler could have chosen."""

    sizes: NDArray[np.int64]
    ids: NDArray[np.int64]
    """All sets end to end."""

    @classmethod
    def from_lists(cls, sets: list[list[int]]) -> Self:
        sizes = np.array([len(kept) for kept in sets], np.int64)
        return cls(sizes, np.array([token for kept in sets for token in kept], np.int64))

    def to_lists(self) -> list[list[int]]:
        return [kept.tolist() for kept in np.split(self.ids, self.sizes.cumsum())[:-1]]

    @cached_property
    def hash(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.sizes.astype("<u4").tobytes() + self.ids.astype("<u4").tobytes())


class MasksHeader(Event):
    """The JSON header of a `masks` record. It names the trajectory that the keep-sets belong to."""

    group: Count
    attempt: Attempt
    index: Count


class Masks(MasksHeader):
    """One episode's keep-sets, over all its segments in order."""

    topic = "masks"
    model_config = ConfigDict(arbitrary_types_allowed=True)

    keep_sets: KeepSets

    @property
    def trajectory_id(self) -> str:
        return trajectory_id(self.group, self.attempt, self.index)

    def to_bytes(self) -> bytes:
        sizes, ids = self.keep_sets.sizes, self.keep_sets.ids
        header = self.model_dump_json(exclude={"keep_sets"}).encode()
        width = 2 if ids.max(initial=0) < 1 << 16 else 4
        preamble = _PREAMBLE.pack(_MAGIC, _LAYOUT_VERSION, width, len(header), len(sizes))
        return b"".join([preamble, header, sizes.astype("<u2").tobytes(), ids.astype(f"<u{width}").tobytes()])

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        if len(data) < _PREAMBLE.size or not data.startswith(_MAGIC):
            raise ValueError("not a masks record")
        _, version, width, header_size, rows = _PREAMBLE.unpack_from(data)
        if version != _LAYOUT_VERSION or width not in (2, 4):
            raise ValueError(f"masks layout {version} with {width}-byte ids is unknown to this release")
        sizes_at = _PREAMBLE.size + header_size
        ids_at = sizes_at + 2 * rows
        if len(data) < ids_at:
            raise ValueError("the masks record is truncated")
        sizes = np.frombuffer(data, "<u2", rows, sizes_at).astype(np.int64)
        if len(data) != ids_at + width * int(sizes.sum()) or not sizes.all():
            raise ValueError("the keep-set sizes do not match the masks record's length")
        ids = np.frombuffer(data[ids_at:], f"<u{width}").astype(np.int64)
        header = MasksHeader.model_validate_json(data[_PREAMBLE.size : sizes_at])
        return cls(**dict(header), keep_sets=KeepSets(sizes, ids))

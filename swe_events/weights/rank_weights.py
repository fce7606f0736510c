"""Splitting a model's chunks (slices of its flattened tensors) among the trainer's ranks.

Each rank diffs and uploads one contiguous range of chunks, so no rank needs the whole model.
"""

from collections.abc import Iterable
from typing import Protocol, TypeVar

import numpy as np
from pydantic import TypeAdapter

from swe_events.weights.tensors import Bits, Chunk, TensorSpec, chunks_of, combine_digests, digest, in_parallel

Item = TypeVar("Item")


class Peers(Protocol):
    """The group of ranks among which the chunks are split."""

    @property
    def rank(self) -> int: ...

    def gather(self, data: bytes) -> list[bytes]:
        """All-gather: send `data`, and return every rank's bytes in rank order."""


class SingleProcess:
    """The `Peers` of a single process."""

    rank = 0

    def gather(self, data: bytes) -> list[bytes]:
        return [data]


def gather_lists(peers: Peers, adapter: TypeAdapter[list[Item]], own: list[Item]) -> list[Item]:
    """All-gather each rank's list, and return the lists concatenated in rank order."""
    return [item for data in peers.gather(adapter.dump_json(own)) for item in adapter.validate_json(data)]


class RankWeights:
    """The chunks of a model that one rank holds, as raw bits in memory."""

    def __init__(self, specs: list[TensorSpec], chunks: Iterable[Chunk]) -> None:
        """Allocate `chunks`, filled with zeros. `specs` describes the whole model, in name order."""
        self.specs = specs
        self._bits = {chunk: np.zeros(chunk.stop - chunk.start, chunk.spec.bits_dtype) for chunk in chunks}
        self.chunks = list(self._bits)

    def __getitem__(self, chunk: Chunk) -> Bits:
        return self._bits[chunk]

    def checksum(self, peers: Peers, threads: int | None = None) -> str:
        """The checksum of the whole model. This is a collective: all ranks must call it together."""
        digests = in_parallel(lambda chunk: digest(self[chunk]), self.chunks, threads)
        return combine_digests(self.specs, peers.gather(b"".join(digests)))


def allocate_rank_weights(specs: list[TensorSpec], rank: int, ranks: int) -> RankWeights:
    """Allocate the chunks that belong to `rank` out of `ranks`, filled with zeros."""
    return RankWeights(specs, rank_chunks(specs, rank, ranks))


def rank_chunks(specs: list[TensorSpec], rank: int, ranks: int) -> list[Chunk]:
    """The chunks that belong to `rank` out of `ranks`.

    The ranks' ranges are consecutive, and differ in size by less than two chunks.
    """
    total = sum(spec.size for spec in specs)
    offset = 0  # Where the current tensor starts, in bytes from the start of the model.
    chunks = []
    for spec in specs:
        width = spec.bits_dtype.itemsize
        chunks += [chunk for chunk in chunks_of(spec) if (offset + chunk.start * width) * ranks // total == rank]
        offset += spec.size
    return chunks

"""Shards travel through a cluster in pieces, so that a dead node costs the store only a small second read."""

from collections.abc import Sequence

from pydantic import BaseModel, ConfigDict, Field

from swe_events.weights.manifest import MAX_OBJECT_BYTES, Blob

MIN_PIECE_BYTES = 2 << 10
MAX_PIECE_BYTES = 8 << 20
MIN_PIECES = 32


class Piece(BaseModel):
    """A range of an object in the store."""

    model_config = ConfigDict(frozen=True)

    key: str
    start: int = Field(ge=0, le=MAX_OBJECT_BYTES)
    size: int = Field(ge=0, le=MAX_PIECE_BYTES)


def cut(blobs: Sequence[Blob], *, for_relay: bool) -> list[Piece]:
    wanted = -(-sum(blob.size for blob in blobs) // MIN_PIECES) if for_relay else MAX_PIECE_BYTES
    size = max(MIN_PIECE_BYTES, min(wanted, MAX_PIECE_BYTES))
    return [
        Piece(key=blob.key, start=start, size=min(size, blob.size - start))
        for blob in dict.fromkeys(blobs)
        for start in range(0, max(1, blob.size), size)
    ]

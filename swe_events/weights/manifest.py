"""The manifest, which describes one weight version and lists the stored objects that hold it.

A version is published by writing its manifest, which succeeds only if that version has none yet.
The weights are cut into chunks (slices of a tensor). Each is encoded as a frame, and frames are stored in shards.
"""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from swe_events.store import Store
from swe_events.store.documents import Document
from swe_events.weights.tensors import BadWeights, TensorSpec, digest

MAX_OBJECT_BYTES = 32 << 30
SHARD_MAGIC = b"SEWS\x01"

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$")]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)


class Blob(_Entry):
    """An object in the store. Its key ends in its checksum, so competing writers never overwrite each other's data."""

    key: str
    size: int = Field(ge=0)
    checksum: str

    @model_validator(mode="after")
    def _is_plausible(self) -> Self:
        if self.size > MAX_OBJECT_BYTES:
            raise ValueError(f"{self.key} claims an absurd size of {self.size:,} bytes")
        return self

    def verified(self, data: bytes) -> bytes:
        """Return `data` if it has this object's size and checksum, and raise `BadWeights` otherwise."""
        if len(data) != self.size:
            problem = "truncated" if len(data) < self.size else "corrupt"
            raise BadWeights(f"{self.key} is {problem}: {len(data):,} bytes, not {self.size:,}")
        if digest(data).hex() != self.checksum:
            raise BadWeights(f"{self.key} is corrupt: it does not match its checksum")
        return data


class Shard(Blob):
    """A stored object that holds the frames of consecutive chunks. Tensors are in name order."""

    codec: str
    """The codec that was asked for. A frame may use another codec that gave fewer bytes, and records which."""
    start: tuple[str, int]
    """The tensor name and element index at which the first chunk starts."""
    stop: tuple[str, int]
    """The tensor name and element index (exclusive) at which the last chunk ends."""


class Base(_Entry):
    """The version that a delta applies to."""

    version: int
    checksum: str
    manifest_checksum: str
    """A hash of the base's manifest. It covers that manifest's own `manifest_checksum`, so manifests form a hash chain.

    schemas/weights.md defines it.
    """


class Delta(_Entry):
    """The change from the previous version, which has the same tensors and dtypes."""

    base: Base
    shards: list[Shard]


class Snapshot(_Entry):
    """A full copy of the model, which can be loaded without any earlier version."""

    tensors: list[TensorSpec]
    shards: list[Shard]
    files: dict[FileName, Blob]
    """The config and tokenizer files, by their names in a Hugging Face model folder."""
    unused: list[str] = []
    """The tensors that the text model does not read, such as a vision tower's, or a tied weight's second copy.

    An engine need not hold them.
    """


class Manifest(Document):
    """The description of one weight version, stored as `manifests/<version>.json` with the version as eight digits."""

    run_id: str
    version: int = Field(ge=0)
    step: int = Field(ge=0)
    checksum: str
    """The checksum of the weights: their names, dtypes, shapes and bits."""
    delta: Delta | None
    """The change from the previous version. Null only for version 0."""
    snapshot: Snapshot | None
    """The whole model. Set for version 0, and then every `weights.snapshot_every` versions."""

    @model_validator(mode="after")
    def _has_weights(self) -> Self:
        if not (self.delta if self.version else self.snapshot):
            raise ValueError("version 0 must have a snapshot, and every later one a delta")
        return self

    @property
    def delta_bytes(self) -> int | None:
        return sum(shard.size for shard in self.delta.shards) if self.delta else None

    def as_base(self) -> Base:
        """The reference to this version that the next version's delta records."""
        # Hash named fields, not the file's bytes, so that a later release can add fields.
        earlier = self.delta.base.manifest_checksum if self.delta else ""
        link = f"{self.run_id} {self.version} {self.step} {self.checksum} {earlier}"
        return Base(version=self.version, checksum=self.checksum, manifest_checksum=digest(link.encode()).hex())


def put_blob(store: Store, folder: str, data: bytes) -> Blob:
    """Store `data` in `folder`, named by its checksum."""
    checksum = digest(data).hex()
    store.put(f"{folder}/{checksum}", data)
    return Blob(key=f"{folder}/{checksum}", size=len(data), checksum=checksum)

"""The storage that `torch.distributed.checkpoint` writes to and reads from: safetensors parts in the run's store."""

from collections import defaultdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    SavePlan,
    SavePlanner,
    StorageReader,
    StorageWriter,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from swe_events.bus.checkpoint import Checkpoint, CheckpointPart
from swe_events.store import Store
from swe_events.weights.chain import fetch_from
from swe_events.weights.manifest import put_blob

_PART_BYTES = 64 << 20


class _Stateless:
    """The steps of torch's protocol that we have no use for."""

    def _nothing(self, *_: Any, **__: Any) -> None:
        pass

    def _unchanged(self, plan: Any) -> Any:
        return plan

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    reset = set_up_storage_writer = set_up_storage_reader = finish = _nothing
    prepare_local_plan = prepare_global_plan = _unchanged


class PartWriter(_Stateless, StorageWriter):
    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self.parts: list[CheckpointPart] = []

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[Any]:
        tensors, rows, size = {}, {}, 0
        for item in plan.items:
            tensor, name = planner.resolve_data(item), item.index.fqn
            assert isinstance(tensor, Tensor)
            if tensor.numel():
                first = item.index.offset[0] if item.index.offset else 0
                tensors[name], rows[name] = tensor.cpu(), (first, first + len(torch.atleast_1d(tensor)))
                size += tensor.nbytes
            if tensors and (size >= _PART_BYTES or item is plan.items[-1]):
                blob = put_blob(self._store, self._folder, safetensors.torch.save(tensors))
                self.parts.append(CheckpointPart(**dict(blob), rows=rows))
                tensors, rows, size = {}, {}, 0
        return _done([])


class PartReader(_Stateless, StorageReader):
    def __init__(self, store: Store, checkpoint: Checkpoint) -> None:
        self._fetch = fetch_from(store)
        self._shapes = checkpoint.shapes
        self._holders: defaultdict[str, list[CheckpointPart]] = defaultdict(list)
        for part in checkpoint.parts:
            for name in part.rows:
                self._holders[name].append(part)

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        return Metadata({name: self._describe(name, torch.Size(shape)) for name, shape in self._shapes.items()})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        parts, reads = {}, defaultdict(list)
        for item in plan.items:
            part = self._holders[item.storage_index.fqn][item.storage_index.index or 0]
            parts[part.key] = part
            reads[part.key].append(item)
        for key, items in reads.items():
            tensors = safetensors.torch.load(self._fetch(parts[key]))
            for item in items:
                box = zip(item.storage_offsets, item.lengths, strict=True)
                values = tensors[item.storage_index.fqn][tuple(slice(first, first + count) for first, count in box)]
                planner.commit_tensor(item, planner.resolve_tensor(item).detach().copy_(values))
        return _done(None)

    def _describe(self, name: str, shape: torch.Size) -> TensorStorageMetadata:
        chunks = [
            ChunkStorageMetadata(
                torch.Size([first, *[0] * len(shape)][: len(shape)]),
                torch.Size([stop - first, *shape[1:]][: len(shape)]),
            )
            for first, stop in (part.rows[name] for part in self._holders[name])
        ]
        return TensorStorageMetadata(TensorProperties(torch.float32), shape, chunks)


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future

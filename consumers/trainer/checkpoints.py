"""Masters and optimiser state in the store: safetensors parts first, and their index last."""

from collections.abc import Iterable, Iterator

import safetensors.torch
from torch import Tensor

from swe_events.bus import Position
from swe_events.bus.checkpoint import Checkpoint
from swe_events.store import Store
from swe_events.store.documents import read_document
from swe_events.weights.chain import fetch_from
from swe_events.weights.manifest import put_blob

_PART_BYTES = 64 << 20
_INDEX = "checkpoint.json"


def save(store: Store, step: int, state: Iterable[tuple[str, Tensor]], positions: list[Position]) -> None:
    folder = f"checkpoints/{step:08d}"
    parts = [put_blob(store, folder, safetensors.torch.save(part)) for part in _in_parts(state)]
    store.put(f"{folder}/{_INDEX}", Checkpoint(step=step, parts=parts, positions=positions).to_bytes())


def latest(store: Store) -> Checkpoint | None:
    indexes = _indexes(store)
    return read_document(store, indexes[-1], Checkpoint) if indexes else None


def tensors(store: Store, checkpoint: Checkpoint) -> Iterator[tuple[str, Tensor]]:
    for part in checkpoint.parts:
        yield from safetensors.torch.load(fetch_from(store)(part)).items()


def steps(store: Store) -> list[int]:
    return [int(key.split("/")[1]) for key in _indexes(store)]


def remove_before(store: Store, step: int) -> None:
    """What is left of unfinished checkpoints goes too. An index goes before its parts."""
    for key in sorted(store.keys("checkpoints"), key=lambda key: not key.endswith(_INDEX)):
        if int(key.split("/")[1]) < step:
            store.delete(key)


def _indexes(store: Store) -> list[str]:
    return [key for key in store.keys("checkpoints") if key.endswith(_INDEX)]


def _in_parts(state: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    part, size = {}, 0
    for name, tensor in state:
        part[name] = tensor.cpu()
        size += tensor.nbytes
        if size >= _PART_BYTES:
            yield part
            part, size = {}, 0
    if part:
        yield part

"""Saving and loading a checkpoint: the fp32 master weights and optimiser state, as safetensors parts and an index.

A part holds consecutive rows of some tensors, so a checkpoint loads at any number of ranks. The index lists the parts.
It is written last, on a local disk as in the object store, so it marks a complete save. Nothing is pickled.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import safetensors.torch
import torch
from pydantic import TypeAdapter
from torch import Tensor
from torch.distributed.tensor import DTensor

from swe_events.bus import Position
from swe_events.errors import Outage, RunError, one_line
from swe_events.models.dtensors import first_row, local
from swe_events.models.stored import DTYPE_NAMES
from swe_events.runs.checkpoint_index import Checkpoint, CheckpointPart, checkpoint_folder, checkpoint_key
from swe_events.store import Store
from swe_events.trainer.distributed import Ranks
from swe_events.weights.chain import fetch_from
from swe_events.weights.tensor_file import header_for
from swe_events.weights.tensors import TensorSpec, digest, in_parallel

ReadParts = Callable[[list[CheckpointPart]], Iterator[tuple[CheckpointPart, bytes]]]
"""Yields each of the given parts with its bytes, in any order."""

_PARTS = TypeAdapter(list[CheckpointPart])
_PART_BYTES = 64 << 20
_PARTS_AT_ONCE = 4


class FoundCheckpoint(NamedTuple):
    """The index of a checkpoint that can be loaded, and how to read its parts."""

    checkpoint: Checkpoint
    read_parts: ReadParts


@dataclass(frozen=True)
class SealedCheckpoint:
    """A checkpoint that is ready to write: its parts have checksums, and all ranks have the same index."""

    checkpoint: Checkpoint
    parts_by_rank: list[list[CheckpointPart]]
    own: dict[str, bytes]
    """This rank's parts, by key."""


@dataclass(frozen=True)
class Capture:
    """A copy of this rank's state in the host's memory, which later steps do not change."""

    step: int
    shapes: dict[str, tuple[int, ...]]
    parts: list[tuple[CheckpointPart, bytes]]

    def seal(self, ranks: Ranks, positions: list[Position]) -> SealedCheckpoint:
        """Build the index. All ranks call this together.

        The index keeps rank 0's `positions`: the Kafka offsets from which a restored trainer resumes reading.
        """
        listed = _PARTS.dump_json([part for part, _ in self.parts])
        by_rank = [_PARTS.validate_json(encoded) for encoded in ranks.gather(listed)]
        all_parts = [part for rank_parts in by_rank for part in rank_parts]
        index = Checkpoint(step=self.step, shapes=self.shapes, parts=all_parts, positions=positions)
        index = Checkpoint.model_validate_json(ranks.broadcast(index.to_bytes()))
        return SealedCheckpoint(index, by_rank, {part.key: data for part, data in self.parts})


class _Rows(NamedTuple):
    """Consecutive rows of a tensor, and the index of the first."""

    first: int
    values: Tensor


def capture(ranks: Ranks, step: int, state: Mapping[str, Tensor]) -> Capture:
    """Copy this rank's part of `state`. Only the first replica saves, and only rank 0 saves unsharded tensors."""
    own = {
        name: tensor
        for name, tensor in state.items()
        if ranks.in_first_replica and (ranks.rank == 0 or isinstance(tensor, DTensor))
    }
    parts = in_parallel(partial(_copy_part, ranks, step), _cut_into_parts(own), _PARTS_AT_ONCE)
    return Capture(step, {name: tuple(tensor.shape) for name, tensor in state.items()}, list(parts))


def _cut_into_parts(state: Mapping[str, Tensor]) -> Iterator[dict[str, _Rows]]:
    """Cut large tensors by rows and join small ones, into parts of about `_PART_BYTES`."""
    part: dict[str, _Rows] = {}
    size = 0
    for name, tensor in state.items():
        rows = local(tensor)
        if not rows.numel():
            continue
        count = len(torch.atleast_1d(rows))
        step = -(-_PART_BYTES * count // rows.nbytes)
        for start in range(0, count, step):
            part[name] = _Rows(first_row(tensor) + start, rows[start : start + step] if rows.dim() else rows)
            size += part[name].values.nbytes
            if size >= _PART_BYTES:
                yield part
                part = {}
                size = 0
    if part:
        yield part


def _copy_part(ranks: Ranks, step: int, tensors: dict[str, _Rows]) -> tuple[CheckpointPart, bytes]:
    """Serialise as safetensors, with one copy of the data in the host's memory where the library makes three."""
    specs = [
        TensorSpec(name=name, dtype=DTYPE_NAMES[values.dtype], shape=values.shape)
        for name, (_, values) in tensors.items()
    ]
    with ranks.side_stream():
        bits = [values.cpu().reshape(-1).view(torch.uint8).numpy().data for _, values in tensors.values()]
    data = b"".join([header_for(specs), *bits])
    checksum = digest(data).hex()
    rows = {name: (first, first + len(torch.atleast_1d(values))) for name, (first, values) in tensors.items()}
    key = f"{checkpoint_folder(step)}/{checksum}"
    return CheckpointPart(key=key, size=len(data), checksum=checksum, rows=rows), data


def upload(store: Store, ranks: Ranks, sealed: SealedCheckpoint) -> None:
    """Put every rank's parts in the store, and then the index. All ranks call this together."""
    failure = ""
    try:
        list(in_parallel(lambda key: store.put(key, sealed.own[key]), sealed.own, _PARTS_AT_ONCE))
    except (RunError, OSError) as error:  # Raise only after the gather, or the other ranks would hang in it.
        failure = one_line(error)
    failure = max(ranks.gather(failure.encode())).decode()
    if failure:
        raise Outage(f"cannot save the checkpoint of step {sealed.checkpoint.step}: {failure}")
    if ranks.rank == 0:
        store.put(checkpoint_key(sealed.checkpoint.step), sealed.checkpoint.to_bytes())


def in_store(store: Store, checkpoint: Checkpoint) -> FoundCheckpoint:
    """A checkpoint whose parts are read from the store."""
    return FoundCheckpoint(checkpoint, partial(_read_from_store, store))


def _read_from_store(store: Store, parts: list[CheckpointPart]) -> Iterator[tuple[CheckpointPart, bytes]]:
    return zip(parts, in_parallel(fetch_from(store), parts, _PARTS_AT_ONCE), strict=True)


def load(found: FoundCheckpoint, state: Mapping[str, Tensor]) -> None:
    """Fill this rank's rows of `state`, in place. It reads only the parts that hold them."""
    checkpoint = found.checkpoint
    failure = f"cannot load the checkpoint of step {checkpoint.step}"
    own = {name: _Rows(first_row(tensor), torch.atleast_1d(local(tensor))) for name, tensor in state.items()}

    parts = [part for part in checkpoint.parts if _shared_rows(part, own)]
    found_rows = Counter[str]()
    for part in parts:
        found_rows.update({name: len(rows) for name, rows in _shared_rows(part, own).items()})
    for name, tensor in state.items():
        if checkpoint.shapes.get(name) != tensor.shape or (tensor.numel() and found_rows[name] < len(own[name].values)):
            raise RunError(f"{failure}: it lacks {name} of the shape {tuple(tensor.shape)}")
    try:
        for part, data in found.read_parts(parts):
            saved = safetensors.torch.load(data)
            for name, rows in _shared_rows(part, own).items():
                values = torch.atleast_1d(saved[name])[rows.start - part.rows[name][0] :][: len(rows)]
                own[name].values[rows.start - own[name].first :][: len(rows)] = values
    except RunError as error:
        raise (Outage if isinstance(error, Outage) else RunError)(f"{failure}: {one_line(error)}") from error


def _shared_rows(part: CheckpointPart, own: Mapping[str, _Rows]) -> dict[str, range]:
    """By tensor, the rows that are both in the part and on this rank."""
    shared = {}
    for name in part.rows.keys() & own.keys():
        start, stop = part.rows[name]
        first, values = own[name]
        shared[name] = range(max(start, first), min(stop, first + len(values)))
    return {name: rows for name, rows in shared.items() if rows}

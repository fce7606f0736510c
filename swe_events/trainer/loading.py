"""Building one rank's learner: from the last checkpoint, or version 0, or else the pretrained model.

A learner holds the model's shard, its fp32 master weights and their optimiser. A version is a numbered set of weights
that the trainer published to the object store, and version 0 is the initial model.
"""

import json
import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from swe_events.config import Config
from swe_events.errors import RunError, one_line
from swe_events.models.dtensors import local
from swe_events.models.hub import fetch_model
from swe_events.rl.objective import Objective
from swe_events.runs.checkpoint_index import Checkpoint, checkpoint_steps, read_checkpoint
from swe_events.store import Store
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.checkpoints.local_disk import LocalDisk
from swe_events.trainer.checkpoints.saving import FoundCheckpoint
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.learner import Learner
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.chain import (
    latest_version,
    path_to,
    read_manifest,
    read_rank_weights,
    write_companion_files,
    write_version,
)
from swe_events.weights.damage import is_damage
from swe_events.weights.rank_weights import RankWeights, allocate_rank_weights, rank_chunks
from swe_events.weights.tensors import all_chunks

Result = TypeVar("Result")


class Loaded(NamedTuple):
    """A learner that is ready to train, and the checkpoint that it was restored from, if any."""

    learner: Learner
    checkpoint: Checkpoint | None
    damage: list[str]
    """Why each newer checkpoint could not be used."""


def load_learner(
    config: Config, store: Store, ranks: Ranks, disk: LocalDisk | None = None, at_most: float = math.inf
) -> Loaded:
    """Build this rank's learner, from the newest intact checkpoint up to step `at_most`, or else from version 0.

    A later checkpoint on `disk` is preferred to the store's. All ranks call this together.
    """
    if not ranks.gather_numbers(latest_version(store) is not None)[0, 0]:
        return Loaded(_prepared(_learner_of(config, _pretrained_policy(config, ranks))), None, [])
    damage: list[str] = []
    # An earlier trainer may still be writing, so all ranks go by what rank 0 sees.
    listed = json.dumps([step for step in checkpoint_steps(store) if step <= at_most])
    stored = json.loads(ranks.broadcast(listed.encode()))
    for step in [*reversed(stored), -1]:
        on_disk = disk.newest(after=step) if disk else None
        if on_disk or step >= 0:
            learner = _learner_of(config, published_policy(config, store, ranks))
            checkpoint, problem = _on_every_rank(ranks, partial(_restore, store, step, on_disk, learner))
            if not problem:
                return Loaded(_prepared(learner), checkpoint, damage)
            damage.append(problem)
            del learner
    # A quantised version 0 lacks the master weights, so those come from the model's own files.
    policy = _pretrained_policy(config, ranks) if config.model.quantization else None
    policy = policy or _stored_policy(config, store, ranks, with_weights=True)
    learner = _prepared(_learner_of(config, policy))
    _require_first_version(config, store, policy)
    return Loaded(learner, None, damage)


def _require_first_version(config: Config, store: Store, policy: ShardedPolicy) -> None:
    """Raise unless the policy has version 0's weights. The model's files may have changed since the run began."""
    ranks = policy.ranks
    checksum = policy.export(allocate_rank_weights(policy.specs, ranks.rank, ranks.size)).checksum(ranks)
    first, _ = _on_every_rank(ranks, partial(read_manifest, store, 0))
    if first and first.checksum != checksum:
        raise RunError(
            f"{store.url} has lost its checkpoints, and {config.initial_model} is no longer the model that the run "
            "began with; restore one of the two"
        )


def _restore(store: Store, step: int, on_disk: FoundCheckpoint | None, learner: Learner) -> Checkpoint:
    found = on_disk or saving.in_store(store, read_checkpoint(store, step))
    saving.load(found, learner.state())
    return found.checkpoint


def _learner_of(config: Config, policy: ShardedPolicy) -> Learner:
    return Learner(policy, Objective.from_config(config), config.trainer)


def _prepared(learner: Learner) -> Learner:
    learner.round_masters()
    learner.policy.prepare()
    return learner


def _pretrained_policy(config: Config, ranks: Ranks) -> ShardedPolicy:
    folder = fetch_model(config.initial_model)
    policy = ShardedPolicy(folder, ranks, config)
    policy.load_folder(folder)
    return policy


def _stored_policy(config: Config, store: Store, ranks: Ranks, *, with_weights: bool) -> ShardedPolicy:
    """The model as version 0 has it. If the store cannot give that, the pretrained model takes its place."""

    def read_weights(policy: ShardedPolicy) -> None:
        _read_carried(store, policy)
        if with_weights or policy.adapters:  # LoRA's frozen base is in no checkpoint.
            weights = RankWeights(policy.specs, filter(policy.holds_part_of, all_chunks(policy.specs)))
            read_rank_weights(store, 0, weights)
            policy.load_chunks(weights)

    with tempfile.TemporaryDirectory(prefix="swe-events-trainer-") as scratch:
        _, problem = _on_every_rank(ranks, partial(write_companion_files, store, Path(scratch)))
        if not problem:
            policy = _empty_policy(config, store, ranks, Path(scratch))
            _, problem = _on_every_rank(ranks, partial(read_weights, policy))
            if not problem:
                return policy
            del policy
    try:
        return _pretrained_policy(config, ranks)
    except RunError as error:
        raise RunError(f"the store's initial model is damaged ({problem}), and {error}") from error


def published_policy(config: Config, store: Store, ranks: Ranks) -> ShardedPolicy:
    """Build the model of a run that has published, with the tensors that no checkpoint holds."""
    return _stored_policy(config, store, ranks, with_weights=False)


def _empty_policy(config: Config, store: Store, ranks: Ranks, companion_files: Path) -> ShardedPolicy:
    snapshot = read_manifest(store, 0).snapshot
    assert snapshot
    return ShardedPolicy(companion_files, ranks, config, snapshot.tensors)


def _read_carried(store: Store, policy: ShardedPolicy) -> None:
    """Read the tensors that are published but never trained."""
    exported = rank_chunks(policy.specs, policy.ranks.rank, policy.ranks.size)
    carried = RankWeights(policy.specs, filter(policy.carries, exported))
    if carried.chunks:  # Every version has the same values, and clean-up never removes the newest snapshot.
        newest_snapshot = path_to(store, read_manifest(store).version)[0]
        read_rank_weights(store, newest_snapshot.manifest.version, carried)
        policy.load_chunks(carried)


def _on_every_rank(ranks: Ranks, read: Callable[[], Result]) -> tuple[Result | None, str]:
    """Call `read`. Returns its result, and the damage that it met on any rank, if any. Other errors are raised."""
    result = None
    problem = ""
    try:
        result = read()
    except RunError as error:
        if not is_damage(error):
            raise
        problem = one_line(error)
    return result, max(ranks.gather(problem.encode())).decode()


def load_reference(config: Config, store: Store, policy: ShardedPolicy) -> ShardedPolicy:
    """The pretrained model, as the KL penalty's reference for `policy`.

    Version 0 has the same weights, but clean-up may have removed it. So it is used only if the model's files are gone.
    """
    if policy.adapters:
        return policy.without_adapters()
    with tempfile.TemporaryDirectory(prefix="swe-events-reference-") as scratch:
        try:
            folder = fetch_model(config.initial_model)
        except RunError:
            folder = Path(scratch)
            write_version(store, 0, folder)
        reference = ShardedPolicy(folder, policy.ranks, config, is_frozen=True)
        reference.load_folder(folder)
    reference.load_master_weights({name: local(parameter) for name, parameter in reference.model.named_parameters()})
    reference.prepare()
    return reference

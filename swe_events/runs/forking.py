"""Fork a run: copy its Kafka topics and object store up to one of its steps.

The copy is a run of its own, whose trainer starts through ordinary crash recovery. The origin is the run that is
copied. A group is the episodes sampled for one task, and is "given up" if the trainer dropped it for a replacement.
A version is a numbered set of published weights, whose files its manifest lists.
"""

from collections.abc import Iterator
from typing import Any, TypeVar

import anyio.to_thread

from swe_events.bus import Bus
from swe_events.errors import RunError
from swe_events.events import BatchChosen, Dropped, Event, TrainerStarted, VersionPublished
from swe_events.events.attachments import Attachment
from swe_events.run_state.eval_episodes import evaluation_keys
from swe_events.runs.checkpoint_index import checkpoint_key, newest_checkpoint
from swe_events.runs.history import History, earliest_state
from swe_events.store import MissingObject, Store
from swe_events.store.keys import manifest_key
from swe_events.weights.chain import ChainHop, fetch_from, read_manifest
from swe_events.weights.manifest import Blob, Manifest

Copied = TypeVar("Copied", bound=Event)

_PUBLISH_BATCH_SIZE = 64


async def check_fork(origin: Bus, step: int) -> History:
    """Return the origin's history, or raise if the origin never reached `step` or can no longer restore it."""
    history = await History.read(origin)
    history.require_step(step)
    earliest = await anyio.to_thread.run_sync(earliest_state, origin.store)
    if step < earliest:
        raise RunError(f"step {step} is older than store.replay_horizon_steps; fork at {earliest} or later")
    return history


async def copy_run(origin: Bus, history: History, step: int, fork: Bus) -> None:
    """Copy the origin's events, trained episodes, checkpoints and weights up to `step` into the fork.

    Safe to repeat after an interruption. Version 0's manifest is written last, and marks the copy as complete.
    """
    batches = [history.decisions.batches[number] for number in range(1, step + 1)]
    # The keys of `staleness` are the versions published at or before `step`.
    version = max(history.decisions.staleness(step + 1))
    published = {event.id: event for event in await origin.history("weights") if isinstance(event, VersionPublished)}
    events = [*_decisions_to_copy(history, batches), *(history.steps[batch.step] for batch in batches)]
    events += [event for event in published.values() if event.version <= version]
    copied = {event.id for event in await fork.history("decisions", "steps", "weights")}
    await fork.publish(*(_with_run_id(event, fork) for event in events if event.id not in copied))
    trained = {trajectory_id for batch in batches for trajectory_id in batch.trajectory_ids}
    await _copy_episodes(origin, trained, fork)
    await anyio.to_thread.run_sync(_copy_store, origin.store, step, version, fork.store, fork.run_id)


def _decisions_to_copy(history: History, batches: list[BatchChosen]) -> Iterator[Event]:
    """Yield the fork's `decisions` topic: the trainer starts, the trained batches, and the groups given up.

    A given-up group is copied only if its number is below that of the highest group in `batches`. The fork samples
    again every group that is neither in `batches` nor copied as given up.
    """
    trained = {group for batch in batches for group in batch.groups}
    given_up = {drop.group: drop for drop in history.decisions.drops if drop.replace}
    last_epoch = max([min(history.starts), *(history.steps[batch.step].epoch for batch in batches)])
    for epoch, start in history.starts.items():
        if epoch <= last_epoch:
            yield _without_seed(start)
            yield from (batch for batch in batches if batch.epoch == epoch)
    for group in sorted(given_up.keys() & range(max(trained, default=0))):
        yield _without_trajectories(given_up[group], last_epoch)


def _without_seed(start: TrainerStarted) -> TrainerStarted:
    """Remove the seed from a trainer's recorded settings, so that the fork may choose another."""
    settings = {key: value for key, value in start.settings.items() if key != "seed"}
    return start.model_copy(update={"settings": settings})


def _without_trajectories(drop: Dropped, epoch: int) -> Dropped:
    """Copy a drop into this trainer epoch, without its trajectory ids: the fork has no dropped trajectories."""
    return drop.model_copy(update={"trajectory_ids": [], "epoch": epoch})


async def _copy_episodes(origin: Bus, trained: set[str], fork: Bus) -> None:
    """Copy the trajectories whose ids are in `trained`, with their records on `masks` and `routing`."""
    for topic in ("masks", "routing", "trajectories"):
        pending = []
        async with origin.read(topic) as reader:
            async for record in reader.backlog():
                event = record.event
                trajectory_id = event.trajectory_id if isinstance(event, Attachment) else event.id
                if trajectory_id in trained:
                    pending.append(_with_run_id(event, fork))
                if len(pending) == _PUBLISH_BATCH_SIZE:
                    await fork.publish(*pending)
                    pending.clear()
        await fork.publish(*pending)


def _with_run_id(event: Copied, fork: Bus) -> Copied:
    return event.model_copy(update={"run_id": fork.run_id})


def _copy_store(origin: Store, step: int, version: int, fork: Store, run_id: str) -> None:
    """Copy the checkpoints needed at `step`, and the evaluations and weights up to `version`."""

    def copy(blob: Blob) -> None:
        if fork.size(blob.key) is None:
            fork.put(blob.key, fetch_from(origin)(blob))

    # Also copy step 0's checkpoint, if any: when versions are quantised, re-running training needs its fp32 weights.
    for checkpoint in filter(None, (newest_checkpoint(origin, at_most) for at_most in {0, step})):
        for part in checkpoint.parts:
            copy(part)
        # Clear the origin's Kafka offsets, so that the fork's trainer reads the fork's topics from the start.
        fork.put(checkpoint_key(checkpoint.step), checkpoint.model_copy(update={"positions": []}).to_bytes())
    for key in evaluation_keys(origin, version):
        fork.put(key, origin.get(key))
    manifests: list[Manifest] = []
    for number in range(version + 1):
        manifest = read_manifest(origin, number)
        for as_snapshot in (False, True):
            for blob in ChainHop(manifest=manifest, as_snapshot=as_snapshot).blobs():
                try:
                    copy(blob)
                except MissingObject:
                    if number == version:  # `store.replay_horizon_steps` may have deleted older versions.
                        raise
        changes: dict[str, Any] = {"run_id": run_id}
        if manifest.delta:
            changes["delta"] = manifest.delta.model_copy(update={"base": manifests[-1].as_base()})
        manifests.append(manifest.model_copy(update=changes))
    for manifest in reversed(manifests):
        fork.put(manifest_key(manifest.version), manifest.to_bytes())

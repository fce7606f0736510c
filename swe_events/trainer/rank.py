"""The synchronous part of a trainer rank: optimiser steps, weight versions and checkpoints. It uses no Kafka."""

from collections.abc import Mapping
from concurrent.futures import Future

import orjson
import structlog

from swe_events.bus import Position
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import BatchChosen
from swe_events.files import cache_folder
from swe_events.models.dtensors import local
from swe_events.models.precision import choose_compute_dtype
from swe_events.runs.checkpoint_index import checkpoint_key, checkpoint_steps, remove_checkpoints
from swe_events.store import Store
from swe_events.store.documents import MAX_DOCUMENT_BYTES
from swe_events.store.keys import manifest_key
from swe_events.trainer.checkpoints.checkpointer import Checkpointer, Place
from swe_events.trainer.checkpoints.local_disk import LocalDisk
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.loading import load_learner
from swe_events.trainer.rank_protocol import Rank, RankCommand
from swe_events.trainer.versions import VersionWriter
from swe_events.weights import retention
from swe_events.weights.chain import latest_version, read_manifest
from swe_events.weights.damage import is_damage
from swe_events.weights.manifest import Manifest

log = structlog.get_logger(__name__)


class TrainerRank(Rank):
    """A rank of a live trainer. It starts from the newest checkpoint, or else from version 0."""

    def __init__(self, config: Config, store: Store, run_id: str, ranks: Ranks) -> None:
        ranks.use_device()
        local_dir = config.trainer.local_dir or cache_folder() / "checkpoints"
        self._disk = LocalDisk(local_dir / run_id, ranks.on_channel("checkpoints"))
        _remove_torn_manifests(store, ranks)
        learner, checkpoint, self.damage = load_learner(config, store, ranks, self._disk)
        super().__init__(config, store, run_id, learner)
        self.compute_dtype = choose_compute_dtype(config.model, ranks.device)
        state_bytes = sum(local(tensor).nbytes for tensor in learner.state().values())
        self._checkpointer = Checkpointer(config.trainer, store, self._disk, ranks, state_bytes)
        learner.before_update = self._checkpointer.wait_for_copy
        self._load_reference_for(config.trainer.kl_weight)
        self._versions = VersionWriter(config, store, run_id, learner.policy)
        newest = latest_version(store)
        self.step = checkpoint.step if checkpoint else 0
        self._cleaned_after: int | None = None
        self.positions = checkpoint.positions if checkpoint else []
        """Where to resume reading trajectories, masks and routing."""
        self.furthest_step = max(self.step, 0 if newest is None else read_manifest(store, newest).step)
        """The last step that a checkpoint or a published version shows to have been taken."""

    def worker_loop(self) -> None:
        """On ranks above 0, run rank 0's commands until told to stop, then delete the local checkpoints."""
        super().worker_loop()
        self._shut_down()

    def _run_command(self, command: RankCommand) -> None:
        match command:
            case RankCommand(action="ensure_first_version"):
                self.ensure_first_version()
            case RankCommand(action="publish", decision=BatchChosen() as decision):
                self.publish(decision, command.epoch)
            case RankCommand(action="try_weights", decision=BatchChosen() as decision):
                self.find_divergence(decision)
            case RankCommand(action="store_whole"):
                self.store_newest_whole()
            case RankCommand(action="save"):
                self.save([], command.places)
            case _:
                super()._run_command(command)

    def ensure_first_version(self) -> Manifest:
        """Publish version 0 if the store has no version, or else continue from its newest. Returns that version.

        Call this only after `open_decision_log`, which stops any earlier trainer from committing another batch.
        """
        self._broadcast(RankCommand(action="ensure_first_version"))
        newest = latest_version(self._store)
        version = int(self._ranks.gather_numbers(-1 if newest is None else newest)[0, 0])  # As rank 0 sees it.
        if version < 0:
            if self._config.model.quantization:  # Checkpoint step 0, as a quantised version lacks the fp32 weights.
                self._checkpointer.begin(0, self._learner.state(), [], ["store"])
                self._checkpointer.wait()
            self._versions.publish_first()
        else:
            self._versions.continue_from(version)
        return self._versions.newest

    def _select_objective(self, decision: BatchChosen) -> None:
        """Raise `RunError` unless the step's recorded advantage and loss are the ones in the config."""
        for key in ("advantage", "loss"):
            recorded = getattr(decision.settings, key)
            if recorded != getattr(self._config.trainer, key):
                raise RunError(
                    f"step {decision.step} is on record with trainer.{key} = {recorded}; "
                    "resume with that, and change it once the run has stopped at a checkpoint"
                )

    def publish(self, decision: BatchChosen, epoch: int) -> Future[Manifest | None]:
        """Start publishing the step's version on all ranks, as `VersionWriter.begin` describes."""
        self._broadcast(RankCommand(action="publish", decision=decision, epoch=epoch))
        return self._versions.begin(decision, epoch)

    def find_divergence(self, decision: BatchChosen) -> str | None:
        """What is wrong with the weights after this step, if it has broken them."""
        self._broadcast(RankCommand(action="try_weights", decision=decision))
        problem = self._learner.find_divergence(decision.settings)
        if problem:  # The process is about to exit. Let the checkpoint of the step before finish.
            self._checkpointer.wait()
        return problem

    def has_lost_newest_manifest(self) -> bool:
        return self._store.size(manifest_key(self._versions.newest.version)) is None

    def store_newest_whole(self) -> int | None:
        """Add a snapshot to the newest version on all ranks, as `VersionWriter.store_newest_whole` describes."""
        self._broadcast(RankCommand(action="store_whole"))
        return self._versions.store_newest_whole()

    def checkpoint_due(self) -> list[Place]:
        """Where a checkpoint should be saved now. Empty if none is due."""
        return self._checkpointer.due()

    def save(self, positions: list[Position], places: list[Place], after: Future[None] | None = None) -> None:
        """Start a checkpoint on all ranks. It is copied in the background, and written once `after` is done.

        `positions` are the Kafka offsets to resume reading from. `places` says where to write: disk, store or both.
        """
        self._broadcast(RankCommand(action="save", places=places))
        self._checkpointer.begin(self.step, self._learner.state(), positions, places, after)

    def finish(self, positions: list[Position]) -> None:
        """Make sure that the store has this step's checkpoint, and stop the other ranks."""
        self._checkpointer.wait()
        is_stored = self._store.size(checkpoint_key(self.step)) is not None
        if self.step and (not is_stored or (self.damage and self._checkpointer.stored_step != self.step)):
            self.save(positions, ["store"])
        self.stop_workers()
        self._shut_down()

    def clean_up(self, version_steps: Mapping[int, int], oldest_served: int | None) -> None:
        """Remove the checkpoints and versions that neither recovery, a replay of recent steps nor an engine needs.

        Does nothing unless a checkpoint has reached the store since the last call. `version_steps` maps each version to
        the step that made it, and `oldest_served` is the oldest version on any engine.
        """
        if self._cleaned_after == self._checkpointer.stored_step:
            return
        self._cleaned_after = self._checkpointer.stored_step
        steps = checkpoint_steps(self._store)
        horizon = self._config.store.replay_horizon_steps
        oldest_kept_step = steps[-self._config.trainer.keep_checkpoints :][0]
        oldest_version = 0
        if horizon is not None:
            # Until a checkpoint is at least `horizon` steps old, a replay starts from version 0.
            replay_start = max((step for step in steps if step <= self.step - horizon), default=0)
            oldest_kept_step = min(oldest_kept_step, replay_start)
            needed = max(version for version, step in version_steps.items() if step <= oldest_kept_step)
            if oldest_served is not None:
                needed = min(needed, oldest_served)
            try:
                keep_first = bool(self._learner.policy.adapters)
                oldest_version = retention.remove_before(self._store, needed, keep_first=keep_first)
            except RunError as error:
                if not is_damage(error):
                    raise
                log.warning("old versions are kept, as a manifest is damaged", problem=str(error))
        # Keep step 0's checkpoint as long as version 0 exists: replaying a quantised run needs its fp32 master weights.
        remove_checkpoints(self._store, range(0 if oldest_version else 1, oldest_kept_step))

    def _shut_down(self) -> None:
        self._versions.wait()
        self._checkpointer.wait()
        self._ranks.gather(b"")  # A barrier: delete local checkpoints only once every rank has finished uploading.
        self._disk.clear()


def _remove_torn_manifests(store: Store, ranks: Ranks) -> None:
    """Delete the newest manifests if they are not even JSON, so that their versions are published again."""
    while ranks.rank == 0 and (version := latest_version(store)):
        try:
            orjson.loads(store.get(manifest_key(version), 0, MAX_DOCUMENT_BYTES))
            break
        except orjson.JSONDecodeError:
            log.warning("damaged manifest removed", version=version)
            store.delete(manifest_key(version))
    ranks.gather(b"")  # A barrier.

"""Publishing a rank's share of each weight version. Training pauses only while the weights are copied.

To publish is to write the weights to the object store, as a numbered version, for the engines to load. Version 0 is the
initial model. Most later ones are stored as a delta from the one before, and a manifest lists a version's files.
"""

from concurrent.futures import Future
from functools import partial

import structlog

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import BatchChosen
from swe_events.store import Store
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights import codecs
from swe_events.weights.chain import read_manifest, read_rank_weights
from swe_events.weights.damage import is_damage
from swe_events.weights.manifest import Manifest
from swe_events.weights.publishing import Fenced, Publisher
from swe_events.weights.rank_weights import allocate_rank_weights

log = structlog.get_logger(__name__)


class VersionWriter:
    """Publishes the policy's weights, one version at a time. All ranks call each method together."""

    newest: Manifest
    """The newest version in the store. Set by `publish_first` or `continue_from`."""

    def __init__(self, config: Config, store: Store, run_id: str, policy: ShardedPolicy) -> None:
        self._store = store
        self._policy = policy
        self._ranks = policy.ranks.on_channel("versions")
        self._threads = config.trainer.threads
        codec = codecs.BY_NAME[config.weights.codec]
        self._publisher = Publisher(
            store, run_id, config.weights.snapshot_every, codec, threads=self._threads, peers=self._ranks
        )
        # A delta is taken between two buffers: the last published weights, and a spare that the new ones go into.
        self._base = allocate_rank_weights(policy.specs, self._ranks.rank, self._ranks.size)
        self._spare = allocate_rank_weights(policy.specs, self._ranks.rank, self._ranks.size)
        self._job: Future[Manifest | None] | None = None
        self._base_is_known = True
        """False if the store is too damaged to give the newest version, until a repeated step has given it again."""

    def publish_first(self) -> None:
        """Publish version 0, with the model's config and tokenizer files."""
        weights = self._policy.export(self._base)
        self.newest = self._publisher.publish_first(weights, self._policy.files, self._policy.unused)

    def continue_from(self, version: int) -> None:
        """Make a published version the base of the next delta."""
        self._policy.export(self._base)
        self._rebase(version)

    def begin(self, decision: BatchChosen, epoch: int) -> Future[Manifest | None]:
        """Wait for the last version, copy the weights, and publish the step's version in a thread.

        `epoch` identifies this trainer, and is higher after each restart. The future raises `Fenced` if this trainer
        chose the batch but another published the version first, which means that the other has taken over.
        """
        self.wait()
        self._policy.export(self._spare)
        self._job = self._ranks.start_thread(partial(self._publish, decision, epoch))
        return self._job

    def store_newest_whole(self) -> int | None:
        """Add a snapshot to the newest version, and return its number. None if its weights are not known yet."""
        self.wait()
        if not self._base_is_known:
            return None
        self.newest = self._publisher.add_snapshot(self.newest, self._base)
        return self.newest.version

    def wait(self) -> None:
        """Block until the last version is published, and raise its error if it failed."""
        if self._job:
            self._job.result()

    def _publish(self, decision: BatchChosen, epoch: int) -> Manifest | None:
        """Publish the spare buffer unless the store has the step's version. This must not touch the policy.

        Returns None for a version that was published before a restart, and whose manifest is damaged.
        """
        assert decision.version is not None
        if decision.version > self.newest.version:
            if not self._base_is_known:
                raise RunError(
                    f"version {self.newest.version} is damaged in the store, and training again gave other bits; "
                    "run `swe-events store repair` on the kind of machine that trained it"
                )
            try:
                self.newest = self._publisher.publish_next(self.newest, self._base, self._spare, decision.step)
                self._base, self._spare = self._spare, self._base
                return self.newest
            except Fenced:
                if decision.epoch == epoch:
                    raise
                self._rebase(decision.version)  # The trainer that we replaced published this version first.
        try:
            manifest = read_manifest(self._store, decision.version)
        except RunError as error:
            if not is_damage(error):
                raise
            manifest = None
        checksum = self._spare.checksum(self._ranks, self._threads)
        if manifest and manifest.checksum != checksum:
            # Only warn, and keep the stored version: later deltas are computed from it, so they still apply exactly.
            log.warning("a step gave other bits than before the restart", step=decision.step)
        elif manifest and manifest.version == self.newest.version and not self._base_is_known:
            self._base, self._spare = self._spare, self._base
            self._base_is_known = True
        return manifest

    def _rebase(self, version: int) -> None:
        """Read a published version into the base buffer, unless that holds it already."""
        self.newest = read_manifest(self._store, version)
        if self._base.checksum(self._ranks) != self.newest.checksum:
            try:
                read_rank_weights(self._store, version, self._base)
            except RunError as error:
                if not is_damage(error):
                    raise
                log.warning("the newest version is damaged, and will be rebuilt", problem=str(error))
            self._base_is_known = self._base.checksum(self._ranks) == self.newest.checksum

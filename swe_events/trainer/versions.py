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
        self._job: Future[Manifest] | None = None

    def publish_first(self) -> None:
        """Publish version 0, with the model's config and tokenizer files."""
        weights = self._policy.export(self._base)
        self.newest = self._publisher.publish_first(weights, self._policy.files, self._policy.unused)

    def continue_from(self, version: int) -> None:
        """Make a published version the base of the next delta."""
        self._policy.export(self._base)
        self._rebase(version)

    def begin(self, decision: BatchChosen, epoch: int) -> Future[Manifest]:
        """Wait for the last version, copy the weights, and publish the step's version in a thread.

        `epoch` identifies this trainer, and is higher after each restart. The future raises `Fenced` if this trainer
        chose the batch but another published the version first, which means that the other has taken over.
        """
        self.wait()
        self._policy.export(self._spare)
        self._job = self._ranks.start_thread(partial(self._publish, decision, epoch))
        return self._job

    def wait(self) -> None:
        """Block until the last version is published, and raise its error if it failed."""
        if self._job:
            self._job.result()

    def _publish(self, decision: BatchChosen, epoch: int) -> Manifest:
        """Publish the spare buffer unless the store has the step's version. This must not touch the policy."""
        assert decision.version is not None
        if decision.version > self.newest.version:
            try:
                self.newest = self._publisher.publish_next(self.newest, self._base, self._spare, decision.step)
                self._base, self._spare = self._spare, self._base
                return self.newest
            except Fenced:
                if decision.epoch == epoch:
                    raise
                self._rebase(decision.version)  # The trainer that we replaced published this version first.
        manifest = read_manifest(self._store, decision.version)
        if manifest.checksum != self._spare.checksum(self._ranks, self._threads):
            # Only warn, and keep the stored version: later deltas are computed from it, so they still apply exactly.
            log.warning("a step gave other bits than before the restart", step=decision.step)
        return manifest

    def _rebase(self, version: int) -> None:
        """Read a published version into the base buffer, unless that holds it already."""
        self.newest = read_manifest(self._store, version)
        if self._base.checksum(self._ranks) != self.newest.checksum:
            read_rank_weights(self._store, version, self._base)
            if self._base.checksum(self._ranks) != self.newest.checksum:
                raise RunError(f"version {version} is corrupt: its weights do not match its checksum")

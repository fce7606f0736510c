"""The trainer's blocking half: the learner, and its traffic with the store. Nothing here touches Kafka."""

import tempfile
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import structlog
import torch
import transformers

from swe_events.bus import Position
from swe_events.config import Config
from swe_events.events import BatchChosen
from swe_events.models.hub import companion_files, fetch_model
from swe_events.models.policy import context_length, load_policy
from swe_events.rl.episode import Episode
from swe_events.rl.learner import Learner, StepResult
from swe_events.store import Store
from swe_events.weights import codecs, retention
from swe_events.weights.chain import latest_version, read_manifest, write_version
from swe_events.weights.manifest import Manifest
from swe_events.weights.publishing import Fenced, Publisher
from swe_events.weights.tensors import Weights

from . import checkpoints

log = structlog.get_logger(__name__)


class TrainerState:
    published: Manifest

    def __init__(self, config: Config, store: Store, run_id: str) -> None:
        """Load the last checkpoint, or version 0, or else the pretrained model."""
        self._config = config
        self._store = store
        self._publisher = Publisher(
            store,
            run_id,
            config.weights.snapshot_every,
            codecs.BY_NAME[config.weights.codec],
            threads=config.trainer.threads,
        )
        self._published_weights = Weights({})
        checkpoint, newest = checkpoints.latest(store), latest_version(store)
        with tempfile.TemporaryDirectory(prefix="swe-events-trainer-") as scratch:
            folder = fetch_model(config.model.name) if newest is None else Path(scratch)
            if newest is not None:
                write_version(store, newest if checkpoint else 0, folder)  # Clean-up may have removed version 0.
            self._files = companion_files(folder, config.model.dtype)
            self._learner = Learner(load_policy(folder, config.model.device), getattr(torch, config.model.dtype))
        if checkpoint:
            self._learner.load_state(checkpoints.tensors(store, checkpoint))
        self.step = self._saved_step = checkpoint.step if checkpoint else 0
        self.positions = checkpoint.positions if checkpoint else []
        self.furthest_step = max(self.step, 0 if newest is None else read_manifest(store, newest).step)
        self._saved_at = time.monotonic()

    def ensure_first_version(self) -> None:
        """Call once no earlier trainer can commit another batch."""
        if latest_version(self._store) is None:
            self._publisher.publish_first(self._learner.served_weights(), self._files)
        self._adopt(read_manifest(self._store))

    def train(self, decision: BatchChosen, batch: list[Episode], staleness: Mapping[int, int]) -> StepResult:
        result = self._learner.step(batch, decision.settings, staleness)
        self.step = decision.step
        return result

    def publish(self, decision: BatchChosen, epoch: int) -> Manifest | None:
        if decision.version is None:
            return None
        weights = self._learner.served_weights()
        if decision.version > self.published.version:
            try:
                self.published = self._publisher.publish_next(
                    self.published, self._published_weights, weights, decision.step
                )
                self._remember(weights)
                return self.published
            except Fenced:
                if decision.epoch == epoch:
                    raise
                self._adopt(read_manifest(self._store, decision.version))  # The trainer we replaced finished its step.
        manifest = read_manifest(self._store, decision.version)
        if manifest.checksum != weights.checksum(self._config.trainer.threads):
            # The published version stands. Later deltas start from it, so engines stay exact.
            log.warning("a step gave other bits than before the restart", step=decision.step)
        return manifest

    def checkpoint_is_due(self) -> bool:
        return time.monotonic() - self._saved_at >= self._config.trainer.checkpoint_every_s

    def save(self, positions: list[Position]) -> None:
        if self.step > self._saved_step:
            checkpoints.save(self._store, self.step, self._learner.state(), positions)
            log.info("checkpoint", step=self.step)
        self._saved_step, self._saved_at = self.step, time.monotonic()

    def clean_up(self, version_steps: Mapping[int, int], oldest_served: int | None) -> None:
        """Remove what neither recovery, the replay horizon nor a live engine needs."""
        steps, horizon = checkpoints.steps(self._store), self._config.store.replay_horizon_steps
        if not steps:
            return
        anchor = steps[-self._config.trainer.keep_checkpoints :][0]
        if horizon is not None:
            # Until a checkpoint lies beyond the horizon, a replay starts from version 0.
            anchor = min(anchor, max((step for step in steps if step <= self.step - horizon), default=0))
            needed = max(version for version, step in version_steps.items() if step <= anchor)
            retention.remove_before(self._store, needed if oldest_served is None else min(needed, oldest_served))
        checkpoints.remove_before(self._store, anchor)

    def find_fault(self, episode: Episode) -> str | None:
        model = self._learner.model
        return episode.fault(len(model.get_output_embeddings().weight), context_length(model))

    def environment(self) -> dict[str, str]:
        return {
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "device": str(self._learner.model.device),
            "cpu": torch.backends.cpu.get_cpu_capability(),
            "threads": str(torch.get_num_threads()),
        }

    def _adopt(self, manifest: Manifest) -> None:
        """The next delta starts from what the store holds, never from what we believe it holds."""
        self.published, ours = manifest, self._learner.served_weights()
        self._published_weights = Weights.zeros(ours.specs)
        if ours.checksum() == manifest.checksum:
            self._remember(ours)
        else:
            with tempfile.TemporaryDirectory(prefix="swe-events-trainer-") as scratch:
                self._remember(write_version(self._store, manifest.version, Path(scratch)))

    def _remember(self, weights: Weights) -> None:
        for name, bits in weights.bits.items():
            np.copyto(self._published_weights.bits[name], bits)

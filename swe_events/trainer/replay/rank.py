"""The synchronous part of a replay: it trains again on a run's recorded batches, and writes nothing to the run.

A decision is the record of one step's batch and settings. A version is a numbered set of weights that the run
published, and version 0 is the initial model.
"""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import BatchChosen
from swe_events.models.stored import as_tensor
from swe_events.rl.objective import Objective
from swe_events.store import Store
from swe_events.store.folder import FolderStore
from swe_events.trainer.batching.buffer import HeldEpisode
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.loading import load_learner
from swe_events.trainer.metrics import EpisodeSummary
from swe_events.trainer.partition import select
from swe_events.trainer.rank_protocol import Rank, RankCommand
from swe_events.trainer.replay.attribution import EpisodeGradient
from swe_events.weights.chain import read_rank_weights, write_version
from swe_events.weights.publishing import Publisher
from swe_events.weights.rank_weights import RankWeights, allocate_rank_weights


class ReplayRank(Rank):
    """A rank that takes recorded steps again."""

    def __init__(
        self, recorded: Config, changed: Config, store: Store, run_id: str, ranks: Ranks, first_step: int
    ) -> None:
        """Start from the store's last checkpoint before `first_step`, or else from version 0.

        `recorded` is the run's config, and `changed` is that config with the user's `--set` overrides.
        """
        ranks.use_device()
        self._configs_by_objective = {
            (config.trainer.advantage, config.trainer.loss): config for config in (recorded, changed)
        }
        learner, checkpoint, _ = load_learner(changed, store, ranks, at_most=first_step - 1)
        super().__init__(changed, store, run_id, learner)
        self._weights = self._allocate_weights()
        self._start_weights = self._learner.policy.export(self._allocate_weights())
        self._published: tuple[int, RankWeights] | None = None
        """The version that was last read, so that the next call applies only the deltas since."""
        self.step = checkpoint.step if checkpoint else 0
        self.positions = checkpoint.positions if checkpoint else []

    def _run_command(self, command: RankCommand) -> None:
        match command:
            case RankCommand(action="probe", decision=BatchChosen() as decision):
                self._prepare_step(command, decision)
                self._learner.measure_gradient({}, None, decision.settings)
            case RankCommand(action="checksum"):
                self.checksum()
            case RankCommand(action="distance", decision=BatchChosen() as decision):
                self.distance(decision)
            case RankCommand(action="export", folder=Path() as folder):
                self._publish(folder)
            case _:
                super()._run_command(command)

    def probe(self, decision: BatchChosen, batch: Sequence[HeldEpisode]) -> list[EpisodeGradient]:
        """Measure each episode's gradient, without changing the weights. This is rank 0, and it must hold them all."""
        self._select_objective(decision)
        held = self.holders.own_episodes([episode.records for episode in batch])
        summaries = [EpisodeSummary.of(episode) for episode in held.values()]
        rule = self._learner.objective.advantage
        selection = select(summaries, rule, decision.shaped_rewards, decision.settings.objective, score_all=True)
        gradients = []
        for index, episode in held.items():
            self._prepare_step(RankCommand(action="probe", decision=decision), decision)
            advantage = selection.advantages[index]
            alone = selection._replace(advantages={index: advantage})
            grad_norm, log_ratios = self._learner.measure_gradient(held, alone, decision.settings)
            gradients.append(EpisodeGradient(episode, advantage, grad_norm, log_ratios))
        return gradients

    def checksum(self) -> str:
        """The checksum that the current weights would have as a published version."""
        self._broadcast(RankCommand(action="checksum"))
        return self._learner.policy.export(self._weights).checksum(self._ranks)

    def distance(self, decision: BatchChosen) -> float:
        """The L2 distance from the version that `decision` published, over that version's distance from the start."""
        assert decision.version is not None
        self._broadcast(RankCommand(action="distance", decision=decision))
        published = self._published_weights(decision.version)
        error = _squared_distance(published, self._learner.policy.export(self._weights))
        movement = _squared_distance(published, self._start_weights)
        error, movement = self._ranks.gather_numbers(error, movement).sum(0).tolist()
        return math.sqrt(error / movement) if movement else math.inf

    def _published_weights(self, version: int) -> RankWeights:
        """This rank's part of a published version. Call with rising versions."""
        held_version, published = self._published or (None, self._allocate_weights())
        read_rank_weights(self._store, version, published, held_version)
        self._published = (version, published)
        return published

    def _allocate_weights(self) -> RankWeights:
        return allocate_rank_weights(self._learner.policy.specs, self._ranks.rank, self._ranks.size)

    def export(self, folder: Path) -> None:
        """Write the current weights as a Hugging Face model folder, on a disk that all ranks share."""
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            self._broadcast(RankCommand(action="export", folder=Path(scratch)))
            write_version(self._publish(Path(scratch)), 0, folder)

    def _publish(self, folder: Path) -> Store:
        """Publish the current weights as version 0 of a scratch store in `folder`. All ranks call this together."""
        store = FolderStore(folder, is_durable=False)
        publisher = Publisher(store, "replay", peers=self._ranks)
        publisher.publish_first(self._learner.policy.export(self._weights), self._learner.policy.files)
        return store

    def _select_objective(self, decision: BatchChosen) -> None:
        """Use the advantage and loss that `decision` names. Raises `RunError` if neither config has that pair."""
        names = (decision.settings.advantage, decision.settings.loss)
        if names not in self._configs_by_objective:
            raise RunError(
                f"step {decision.step} is on record with trainer.advantage = {names[0]} and trainer.loss = {names[1]}, "
                "and only functions that a config names are imported; replay with a copy of the config that has these"
            )
        self._learner.objective = Objective.from_config(self._configs_by_objective[names])


def _squared_distance(first: RankWeights, second: RankWeights) -> float:
    total = 0.0
    for chunk in first.chunks:
        ours, theirs = (as_tensor(weights[chunk], chunk.spec.dtype).double() for weights in (first, second))
        total += (ours - theirs).square().sum().item()
    return total

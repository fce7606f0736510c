"""How a trainer's ranks work together, in training and in replay.

Only rank 0 talks to Kafka. Before each collective operation it broadcasts a command, and the other ranks join in.

A decision (`BatchChosen`) is the record of one step's batch and settings. A replay takes recorded steps again.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel

from swe_events.config import Config
from swe_events.events import BatchChosen
from swe_events.store import Store
from swe_events.trainer.batching.buffer import HeldEpisode
from swe_events.trainer.batching.holders import EpisodeRecords, Holders
from swe_events.trainer.checkpoints.checkpointer import Place
from swe_events.trainer.environment import environment
from swe_events.trainer.learner import Learner, StepResult
from swe_events.trainer.loading import load_reference


class RankCommand(BaseModel):
    """What rank 0 tells the other ranks to do next, with the arguments that the action needs."""

    action: Literal[
        "ensure_first_version",
        "train",
        "try_weights",
        "publish",
        "store_whole",
        "save",
        "stop",
        "checksum",
        "distance",
        "probe",
        "export",
        "rewrite",
    ]
    """In training, `ensure_first_version` publishes the initial weights if the store has none, `try_weights`
    looks for divergence, `publish` stores a step's weights, `store_whole` a snapshot, and `save` a checkpoint. In a
    replay, `checksum` hashes the weights, `distance` compares them with a published version, `export` writes them as a
    model folder, `probe` measures one episode's gradient, and `rewrite` repairs a version."""
    decision: BatchChosen | None = None
    """For `train`, `publish`, `distance` and `probe`: the step's batch and settings."""
    batch: list[EpisodeRecords] = []
    """For `train`: which rank holds each episode, and as which records."""
    epoch: int = 0
    """For `publish`: a number that identifies this trainer, and is higher after each restart."""
    places: list[Place] = []
    """For `save`: where to write the checkpoint (local disk, object store or both)."""
    threads: int = 0
    """For `train`: if not 0, the number of CPU threads to compute with, which affects floating-point rounding."""
    folder: Path | None = None
    """For `export`: the temporary folder that all ranks write their weights to."""


class Rank(ABC):
    """One process of a trainer or a replay. Its methods block, so async code calls them in a thread."""

    step: int
    """The last step that the learner has taken."""

    def __init__(self, config: Config, store: Store, run_id: str, learner: Learner) -> None:
        self._config = config
        self._store = store
        self._run_id = run_id
        self._learner = learner
        self._ranks = learner.policy.ranks
        self.holders = Holders(store, run_id, self._ranks, learner.policy.limits())

    def worker_loop(self) -> None:
        """On ranks above 0, run the commands that rank 0 broadcasts until told to stop."""
        serving = self.holders.start_serving()
        while True:
            command = RankCommand.model_validate_json(self._ranks.broadcast())
            if command.action == "stop":
                break
            self._run_command(command)
        for thread in serving:
            thread.result()

    def stop_workers(self) -> None:
        """On rank 0, end the other ranks' `worker_loop`."""
        self.holders.stop_serving()
        self._broadcast(RankCommand(action="stop"))

    def train(
        self, decision: BatchChosen, batch: list[HeldEpisode], staleness: Mapping[int, int], threads: int = 0
    ) -> StepResult:
        """On rank 0, take the step that `decision` records, together with the other ranks.

        `staleness` maps each weight version to how many steps old it is. `threads`, if not 0, sets torch's CPU threads.
        """
        records = [episode.records for episode in batch]
        self._prepare_step(RankCommand(action="train", decision=decision, batch=records, threads=threads), decision)
        held = self.holders.own_episodes(records)
        result = self._learner.lead_step(held, decision.settings, staleness, decision.shaped_rewards)
        self.step = decision.step
        return result

    def environment(self) -> dict[str, str]:
        """The libraries and hardware that a step's exact result depends on."""
        return environment(self._ranks)

    def _run_command(self, command: RankCommand) -> None:
        """A worker rank's part of one command. A subclass handles its own actions, and passes the rest here."""
        match command:
            case RankCommand(action="train", decision=BatchChosen() as decision):
                self._prepare_step(command, decision)
                self._learner.join_step(decision.settings, self.holders.own_episodes(command.batch))
                self.step = decision.step
            case _:  # Fail on an unknown command: ignoring it would leave rank 0 waiting in a collective for ever.
                raise ValueError(f"{type(self).__name__} cannot run the command {command.action}")

    def _broadcast(self, command: RankCommand) -> None:
        """Send a command from rank 0. A no-op on the other ranks, so that all can run the same method."""
        self._ranks.use_device()
        if self._ranks.rank == 0:
            self._ranks.broadcast(command.model_dump_json().encode())

    def _prepare_step(self, command: RankCommand, decision: BatchChosen) -> None:
        """Get all ranks ready to compute with a step's recorded settings, which may differ from the config's."""
        self._select_objective(decision)
        self._broadcast(command)
        if command.threads:
            torch.set_num_threads(command.threads)
        self._load_reference_for(decision.settings.kl_weight)

    def _load_reference_for(self, kl_weight: float) -> None:
        if kl_weight and not self._learner.reference:
            self._learner.reference = load_reference(self._config, self._store, self._learner.policy)

    @abstractmethod
    def _select_objective(self, decision: BatchChosen) -> None:
        """Make the learner use the advantage and loss that `decision` records, or raise `RunError`."""

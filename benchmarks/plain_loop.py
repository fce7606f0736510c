"""Sample, grade and step in one process, on our own decoder, learner and sandbox, with no Kafka, HTTP or deltas."""

from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import torch

from swe_events.config import Config
from swe_events.config.loading import with_settings
from swe_events.engines import client, generation
from swe_events.engines.client import generate_body
from swe_events.engines.local.decoder import Decoder
from swe_events.engines.local.protocol import DecodeRequest, GenerateBody, meta_info
from swe_events.evaluation.held_out import Evaluation, evaluate
from swe_events.events import Assignment, Masks, Metrics, Sampling, Trajectory
from swe_events.events.task import Task
from swe_events.models.hub import fetch_model
from swe_events.models.tokenizer import Tokenizer
from swe_events.rl.length_penalty import LengthBudgets
from swe_events.rl.schedule import step_settings
from swe_events.rollout.agents.factory import open_agent
from swe_events.rollout.agents.single_turn import SingleTurnAgent
from swe_events.rollout.grading.rewards import Grader, Score, open_grader
from swe_events.tasks.scheduler import sampling_for, task_at
from swe_events.tasks.splits import load_tasks
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.episode import Episode
from swe_events.trainer.learner import Learner
from swe_events.trainer.sharded_policy import ShardedPolicy


class DirectFleet:
    """Whoever waits for tokens takes turns at stepping the decoder."""

    def __init__(self, decoder: Decoder, tokenizer: Tokenizer) -> None:
        self._decoder, self.tokenizer = decoder, tokenizer

    async def generate(
        self, prompt: list[int], samplings: Sequence[Sampling], stop: list[str], version: int, *_seat_and_routes
    ) -> list[generation.Generation]:
        ends = list(self.tokenizer.end_tokens)
        asked = [generation.GenerationRequest(prompt, sampling, 0, ends) for sampling in samplings]
        flat = {"return_flat_raw_sampling_mask": True, "return_flat_raw_sampling_mask_b64": True}
        body = GenerateBody(**generate_body(asked, stop, version, None), **flat)
        requests = [DecodeRequest(prompt, each, body, seed=each.sampling_seed) for each in body.sampling_params]
        self._decoder.submit(requests)
        while not all(request.finish_reason for request in requests):
            await anyio.lowlevel.checkpoint()
            if self._decoder.has_work:
                self._decoder.step(str(version))
        replies = [
            {"output_ids": each.output_ids, "meta_info": meta_info(each, each.output, each.finish_reason, "")}
            for each in requests
        ]
        return [client.read_reply(*pair, None, "", overlaps=False) for pair in zip(replies, asked, strict=True)]


class PlainLoop:
    """Once it is under way, every token is exactly `trainer.max_staleness` steps stale."""

    def __init__(self, config: Config, grader: Grader) -> None:
        folder = fetch_model(config.model.name)
        self.learner, self.step = Learner(_policy(config, folder), config=config.trainer), 0
        self._config, self._tasks, self._waiting = config, load_tasks(config.tasks), deque[list[Episode]]()
        self._budgets = LengthBudgets(config.length_penalty)
        served = with_settings(config, {"trainer.quantization_aware": True})
        self._sampler = self.learner.policy if served == config else _policy(served, folder)
        self.learner.round_masters()
        self._update_sampler()
        tokenizer = Tokenizer(folder)
        self._decoder = Decoder(self._sampler.model, tokenizer, config.engine)
        self.engine_pool = DirectFleet(self._decoder, tokenizer)
        self.agent = SingleTurnAgent(self.engine_pool, grader)

    async def advance(self) -> Metrics:
        while len(self._waiting) <= min(self._config.trainer.max_staleness, self._config.steps - self.step - 1):
            self._waiting.append(await self.sample(self.step + len(self._waiting)))
        staleness = {version: self.step - version for version in range(self.step + 1)}
        self.step += 1
        batch = self._waiting.popleft()
        shaping = self._budgets.shape(self.step, [episode.trajectory for episode in batch])
        result = self.learner.step(
            batch, step_settings(self._config, self.step), staleness, shaping and shaping.rewards
        )
        self._update_sampler()
        self._decoder.flush_cache()
        return result.metrics

    async def evaluate(self) -> Evaluation:
        return await evaluate(self.agent, self._config, self._tasks, self.step)

    async def sample(self, batch: int) -> list[Episode]:
        config, episodes = self._config, dict[int, list[Episode]]()

        async def attempt(group: int) -> None:
            task = task_at(self._tasks, group, config.seed)
            place = {"run_id": "plain", "group": group, "group_size": config.sampling.group_size}
            events = await self.agent.attempt(
                Assignment(**place, min_version=self.step, task=task, sampling=sampling_for(config, task, group))
            )
            masks = {event.trajectory_id: event.keep_sets for event in events if isinstance(event, Masks)}
            scored = [event for event in events if isinstance(event, Trajectory) and not event.failure]
            episodes[group] = [Episode(trajectory, masks[trajectory.id]) for trajectory in scored]

        async with anyio.create_task_group() as attempts:
            for number in range(config.trainer.batch_groups):
                attempts.start_soon(attempt, batch * config.trainer.batch_groups + number)
        return [episode for group in sorted(episodes) for episode in episodes[group]]

    def _update_sampler(self) -> None:
        if self._sampler is not self.learner.policy:
            self._sampler.load_master_weights(self.learner.masters)


@asynccontextmanager
async def open_plain_loop(config: Config, grades: dict | None = None) -> AsyncIterator[PlainLoop]:
    """With `grades`, an answer that is in there is not run again."""
    async with open_grader(config) as grader:

        async def remembering(task: Task, completion: str, cut_off: bool, *more) -> Score:
            if (key := (task.id, completion, cut_off)) not in grades:
                grades[key] = await grader(task, completion, cut_off, *more)
            return grades[key]

        loop = PlainLoop(config, chosen := grader if grades is None else remembering)
        async with open_agent(config, loop.engine_pool, chosen) as loop.agent:
            yield loop


def _policy(config: Config, folder: Path) -> ShardedPolicy:
    policy = ShardedPolicy(folder, Ranks(torch.device("cpu")), config)
    policy.load_folder(folder)
    policy.prepare()
    return policy

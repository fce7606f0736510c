"""The simplest agent: one prompt, one completion, one score."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import anyio
import xxhash

from swe_events.config import Config
from swe_events.engines.faults import EngineRefused
from swe_events.engines.fleet import Fleet
from swe_events.engines.generation import Generation
from swe_events.errors import one_line
from swe_events.events import Assignment, Costs, ExpertChoices, Failure, Masks, Routing, Sampling, Segment, Trajectory
from swe_events.events.episodes import trajectory_id
from swe_events.tasks.rewards import Grader, Score
from swe_events.tasks.task import Task


@dataclass(frozen=True)
class Played:
    prompt: list[int]
    sampling: Sampling
    generation: Generation | None
    completion: str
    score: Score


def sampling_for(config: Config, task: Task, label: object) -> Sampling:
    """The run's sampling settings, with a seed that belongs to `label`."""
    settings = config.sampling
    return Sampling(
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k,
        max_new_tokens=min(settings.max_new_tokens, task.max_new_tokens or settings.max_new_tokens),
        seed=_derive_seed(config.seed, label),
    )


def episode_samplings(sampling: Sampling, count: int) -> list[Sampling]:
    return [sampling.model_copy(update={"seed": _derive_seed(sampling.seed, index)}) for index in range(count)]


@dataclass(frozen=True)
class SingleTurnAgent:
    fleet: Fleet
    grader: Grader

    async def play(self, task: Task, samplings: Sequence[Sampling], min_version: int) -> list[Played]:
        """One episode for each of `samplings`."""
        prompt: list[int] = []
        try:
            prompt = self._prompt_ids(task)
            generations = await self.fleet.generate(prompt, samplings, task.stop_strings(), min_version)
        except EngineRefused as error:
            refused = Score(None, failure=Failure(reason="engine_refused", detail=str(error)))
            return [Played(prompt, sampling, None, "", refused) for sampling in samplings]
        texts = [task.until_stop(self.fleet.tokenizer.continuation(prompt, each.token_ids)) for each in generations]
        answers = [(text, each.finish_reason == "length") for text, each in zip(texts, generations, strict=True)]
        scores: dict[tuple[str, bool], Score] = {}

        async def grade(answer: tuple[str, bool]) -> None:
            scores[answer] = await self.grader(task, *answer)

        async with anyio.create_task_group() as graders:
            for answer in dict.fromkeys(answers):
                graders.start_soon(grade, answer)
        return [
            Played(prompt, sampling, generation, answer[0], scores[answer])
            for sampling, generation, answer in zip(samplings, generations, answers, strict=True)
        ]

    async def attempt(self, assignment: Assignment) -> list[Trajectory | Masks | Routing]:
        """Sample and score a whole group. Each episode's masks and routing come before its trajectory."""
        samplings = episode_samplings(assignment.sampling, assignment.group_size)
        episodes = await self.play(assignment.task, samplings, assignment.min_version)
        attempt = secrets.token_hex(4)
        return [event for index, played in enumerate(episodes) for event in _events(assignment, attempt, index, played)]

    def _prompt_ids(self, task: Task) -> list[int]:
        try:
            return self.fleet.tokenizer.prompt_ids(task)
        except Exception as error:  # A chat template may raise anything.
            raise EngineRefused(f"the prompt cannot be tokenised ({one_line(error)})") from error


def _events(assignment: Assignment, attempt: str, index: int, played: Played) -> list[Trajectory | Masks | Routing]:
    name, generation = trajectory_id(assignment.group, attempt, index), played.generation
    place: dict[str, Any] = {"run_id": assignment.run_id, "group": assignment.group, "attempt": attempt, "index": index}
    experts = ExpertChoices(generation.experts) if generation and generation.experts is not None else None
    trajectory = Trajectory(
        id=name,
        **place,
        group_size=assignment.group_size,
        task_id=assignment.task.id,
        task_hash=assignment.task.content_hash(),
        completion=played.completion,
        reward=played.score.reward,
        verdict=played.score.verdict,
        failure=played.score.failure,
        finish_reason=generation.finish_reason if generation else "error",
        sampling=played.sampling,
        costs=Costs(
            prompt_tokens=len(played.prompt), sampled_tokens=len(generation.token_ids) if generation else 0, turns=1
        ),
        masks_hash=generation.keep_sets.hash if generation else None,
        routing_hash=experts.hash if experts else None,
        segments=[_segment(played.prompt, generation)] if generation else [],
    )
    masks = [Masks(id=f"{name}.masks", **place, keep_sets=generation.keep_sets)] if generation else []
    routing = [Routing(id=f"{name}.routing", **place, experts=experts)] if experts else []
    return [*masks, *routing, trajectory]


def _segment(prompt: list[int], generation: Generation) -> Segment:
    return Segment(
        token_ids=prompt + generation.token_ids,
        loss_mask=[0 if place < len(prompt) else 1 for place in range(len(prompt) + len(generation.token_ids))],
        log_probs=generation.log_probs,
        versions=generation.versions,
    )


def _derive_seed(seed: int, label: object) -> int:
    """Below 2**53, so that JSON readers that use doubles keep it exact."""
    return xxhash.xxh3_64_intdigest(f"{seed}/{label}".encode()) >> 11

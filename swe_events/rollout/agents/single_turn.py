"""The simplest agent: one prompt, one completion, one score."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import anyio

from swe_events.engines.errors import EngineRefused
from swe_events.engines.generation import Generation
from swe_events.engines.pool import EnginePool
from swe_events.errors import one_line
from swe_events.events import Costs, ExpertChoices, Failure, Sampling, Segment
from swe_events.events.task import Task
from swe_events.rollout.agents.agent import Agent, Rollout
from swe_events.rollout.grading.own_reward import EpisodeRecord
from swe_events.rollout.grading.rewards import Grader, Score
from swe_events.rollout.proxy.template import ChatTemplate


class _Completion(NamedTuple):
    """What the grader is given."""

    text: str
    cut_off: bool
    answer: str | None
    tokens: int


@dataclass(frozen=True)
class SingleTurnAgent(Agent):
    """Samples a group's completions of one prompt, and grades each distinct completion once."""

    engine_pool: EnginePool
    grader: Grader

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.engine_pool.tokenizer)

    async def rollout(self, task: Task, samplings: Sequence[Sampling], min_version: int) -> list[Rollout]:
        prompt: list[int] = []
        try:
            prompt = self._prompt_ids(task)
            generations = await self.engine_pool.generate(prompt, samplings, task.stop_strings(), min_version)
        except EngineRefused as error:
            refused = Score(None, failure=Failure(reason="engine_refused", detail=str(error)))
            return [Rollout(sampling, refused, Costs(prompt_tokens=len(prompt), turns=1)) for sampling in samplings]
        completions = [self._read(task, prompt, generation) for generation in generations]
        scores: dict[_Completion, Score] = {}

        async def grade(completion: _Completion) -> None:
            text, cut_off, answer, tokens = completion
            costs = Costs(prompt_tokens=len(prompt), sampled_tokens=tokens, turns=1)
            record = EpisodeRecord.of_answer(task, text, cut_off, costs)
            scores[completion] = await self.grader(task, text, cut_off, answer, record)

        async with anyio.create_task_group() as graders:
            for completion in dict.fromkeys(completions):
                graders.start_soon(grade, completion)
        return [
            _as_rollout(prompt, sampling, generation, completion.text, scores[completion])
            for sampling, generation, completion in zip(samplings, generations, completions, strict=True)
        ]

    def _read(self, task: Task, prompt: list[int], generation: Generation) -> _Completion:
        """Decode a completion. A reasoning model's keeps its markers, and is split as the proxy would split it."""
        tokenizer = self.engine_pool.tokenizer
        sampled = generation.token_ids
        cut_off = generation.finish_reason == "length"
        if task.code_prefix() is None and self._template.has_reasoning:
            text, end = tokenizer.reply_text(prompt, sampled)
            text = task.until_stop(text)
            prompt_text = tokenizer.decode(prompt[-64:], keep_special=True)
            return _Completion(text, cut_off, self._template.parse(text, prompt_text, [], end).content, len(sampled))
        # An end token need not be a special one, which decoding would skip.
        shown = sampled[:-1] if sampled[-1] in tokenizer.end_tokens else sampled
        return _Completion(task.until_stop(tokenizer.continuation(prompt, shown)), cut_off, None, len(sampled))

    def _prompt_ids(self, task: Task) -> list[int]:
        try:
            return self.engine_pool.tokenizer.prompt_ids(task)
        except Exception as error:  # A chat template may raise anything.
            raise EngineRefused(f"the prompt cannot be tokenised ({one_line(error)})") from error


def _as_rollout(
    prompt: list[int], sampling: Sampling, generation: Generation, completion: str, score: Score
) -> Rollout:
    segment = Segment(
        token_ids=prompt + generation.token_ids,
        loss_mask=[0] * len(prompt) + [1] * len(generation.token_ids),
        log_probs=generation.log_probs,
        versions=generation.versions,
    )
    costs = Costs(prompt_tokens=len(prompt), sampled_tokens=len(generation.token_ids), turns=1)
    experts = None if generation.experts is None else ExpertChoices(generation.experts)
    return Rollout(sampling, score, costs, completion, generation.finish_reason, generation, [segment], experts=experts)

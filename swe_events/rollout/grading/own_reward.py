"""A user's reward function: calling it, and turning the number or the named parts that it returns into a score."""

import inspect
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import anyio
import anyio.to_thread

from swe_events.config.functions import import_function
from swe_events.config.task_settings import TasksConfig
from swe_events.errors import RunError, one_line
from swe_events.events import Costs, Failure, Verdict
from swe_events.events.episodes import MAX_REWARD, MAX_REWARD_PARTS
from swe_events.events.task import Task
from swe_events.rollout.grading.score import Score

CONCURRENT_REWARDS = 64
TESTS_PART = "tests"
_PART_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}")


@dataclass(frozen=True)
class EpisodeRecord:
    """What happened in an episode, for a reward function that asks for it."""

    messages: list[dict[str, Any]]
    """Everything that the model was sent and replied, in OpenAI's chat format."""
    finish_reason: str = "stop"
    costs: Costs = field(default_factory=Costs)

    @classmethod
    def of_answer(cls, task: Task, completion: str, cut_off: bool, costs: Costs | None = None) -> "EpisodeRecord":
        """An episode of a single turn."""
        messages = [
            *(message.model_dump() for message in task.messages()),
            {"role": "assistant", "content": completion},
        ]
        return cls(messages, "length" if cut_off else "stop", costs or Costs(turns=1))


def import_reward(config: TasksConfig) -> Callable[..., Any]:
    """The function that `tasks.reward` names. Raises `RunError` if it is missing, or takes other parameters."""
    name = config.reward or ""
    return import_function("tasks.reward", name, config.import_path, "task", "completion", optional="episode")


class OwnReward:
    """Calls `tasks.reward`. An exception, a timeout or a bad return value is a failure with no reward."""

    def __init__(self, config: TasksConfig) -> None:
        assert config.reward
        self._config = config
        self._function = import_reward(config)
        self._wants_episode = "episode" in inspect.signature(self._function).parameters
        self._name = config.reward.partition(":")[2].strip("_")
        self._slots = anyio.Semaphore(CONCURRENT_REWARDS)

    async def score(self, task: Task, completion: str, episode: EpisodeRecord, tested: Score | None) -> Score:
        """`tested` is the score that the task's tests gave, under `tasks.reward_with_tests`."""
        try:
            returned = await self._call(task, completion, episode, tested)
            return self._to_score(returned, tested)
        except (Exception, SystemExit) as error:
            detail = f"{self._config.reward}: {one_line(error)}"
            return Score(None, failure=Failure(reason="reward_error", detail=detail))

    async def _call(self, task: Task, completion: str, episode: EpisodeRecord, tested: Score | None) -> Any:
        call = partial(self._function, task.model_dump(mode="json"), completion)
        if self._wants_episode:
            verdict = tested.verdict.model_dump() if tested and tested.verdict else None
            facts = {"messages": episode.messages, "finish_reason": episode.finish_reason, "tests": verdict}
            call = partial(call, episode=facts | episode.costs.model_dump())
        timeout_s = self._config.reward_timeout_s
        async with self._slots:  # Waiting here does not count towards the timeout.
            with anyio.move_on_after(timeout_s):
                own_thread = anyio.CapacityLimiter(1)
                returned = await anyio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=own_thread)
                return await returned if inspect.isawaitable(returned) else returned
        raise RunError(f"it took over {timeout_s:g} s; speed it up, or raise tasks.reward_timeout_s")

    def _to_score(self, returned: Any, tested: Score | None) -> Score:
        config = self._config
        if not (isinstance(returned, Mapping) or tested or config.reward_weights or config.pass_part):
            reward = _number(returned, "it returned")
            return Score(reward, Verdict(passed=reward >= 1))
        named = dict(returned) if isinstance(returned, Mapping) else {self._name: _number(returned, "it returned")}
        if tested:
            if TESTS_PART in named:
                raise RunError(f'it returned a part "{TESTS_PART}", which is the tests\' own; rename it')
            named[TESTS_PART] = tested.reward
        parts = self._checked_parts(named)
        weighted = math.fsum(config.reward_weights.get(name, 1) * value for name, value in parts.items())
        reward = _number(weighted, "its parts add up to")
        passed = tested.passed if tested else reward >= 1
        if config.pass_part:
            passed = parts.get(config.pass_part, 0) >= 1
        verdict = (tested and tested.verdict) or Verdict(passed=passed)
        return Score(reward, verdict.model_copy(update={"passed": passed}), parts=parts)

    def _checked_parts(self, named: dict[Any, Any]) -> dict[str, float]:
        """The parts as numbers, without those that are None, which do not apply to this episode."""
        if not 0 < len(named) <= MAX_REWARD_PARTS:
            raise RunError(f"it returned {len(named)} parts; return between 1 and {MAX_REWARD_PARTS}")
        for name in named:
            if not (isinstance(name, str) and _PART_NAME.fullmatch(name)):
                raise RunError(f"it returned a part called {name!r:.100}; use letters, digits, - and _")
        for name in (*self._config.reward_weights, self._config.pass_part):
            if name and name not in named:
                found = ", ".join(named)
                raise RunError(
                    f'the config names a part "{name}" (found: {found}); return it, as None if it has no value'
                )
        return {name: _number(value, f'its part "{name}" is') for name, value in named.items() if value is not None}


def _number(value: Any, lead: str) -> float:
    if hasattr(value, "item"):  # numpy and torch scalars
        value = value.item()
    if not isinstance(value, int | float) or not -MAX_REWARD <= value <= MAX_REWARD:
        raise RunError(f"{lead} {value!r:.100}, not a number within ±{MAX_REWARD:g}")
    return float(value)

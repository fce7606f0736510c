"""Base classes for agents whose episodes have many turns. A `Session` samples and records each episode's replies.

A workspace is a sandboxed copy of the task's files. A harness is an external agent program that calls the model.
"""

import shlex
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from weakref import WeakValueDictionary

import anyio
import orjson

from swe_events.config import Config
from swe_events.engines.generation import Generation
from swe_events.engines.pool import EnginePool
from swe_events.errors import root_cause
from swe_events.events import Failure, Sampling
from swe_events.events.task import Task
from swe_events.rollout.agents.agent import EpisodeAgent, Rollout
from swe_events.rollout.agents.kv_budget import KvBudget
from swe_events.rollout.grading.own_reward import EpisodeRecord
from swe_events.rollout.grading.repository import SharedScores
from swe_events.rollout.grading.rewards import Grader, Score, grade_workspace
from swe_events.rollout.proxy.apis.chat_completions import wire_message
from swe_events.rollout.proxy.journal import Journal
from swe_events.rollout.proxy.limits import LimitedSession
from swe_events.rollout.proxy.served_model import ServedModel, ServedSession
from swe_events.rollout.proxy.session import Session
from swe_events.rollout.proxy.template import ChatTemplate
from swe_events.rollout.workspace.runtime import Access
from swe_events.rollout.workspace.workspace import Workspace, open_workspace
from swe_events.tasks.sandbox import SandboxError


@dataclass(frozen=True)
class MultiTurnAgent(EpisodeAgent):
    """Runs each episode in a session of its own. Subclasses implement `work`."""

    model: EnginePool | ServedModel
    grader: Grader
    config: Config
    kv_budget: KvBudget = field(default_factory=lambda: KvBudget(None), kw_only=True)
    name: str | None = field(default=None, kw_only=True)
    """Its name among `agent.harnesses`."""

    @cached_property
    def template(self) -> ChatTemplate:
        assert not isinstance(self.model, ServedModel)
        return ChatTemplate(self.model.tokenizer)

    @abstractmethod
    async def work(self, task: Task, session: LimitedSession) -> tuple[str, Score]:
        """Run one episode to its end. Returns the completion that was graded, and its score."""

    async def episode(
        self, task: Task, sampling: Sampling, min_version: int, journal: Journal | None = None
    ) -> Rollout:
        if isinstance(self.model, ServedModel):
            return await self._play(task, ServedSession(self.model, self.config.agent, sampling))
        session = Session(self.model, self.template, self.config, sampling, min_version)
        session.journal = journal
        async with self.kv_budget.admitting(session):
            played = await self._play(task, session)
        segments, sampled = session.recording.segments()
        experts = session.recording.expert_choices()
        return replace(played, generation=sampled if segments else None, segments=segments, experts=experts)

    async def _play(self, task: Task, session: LimitedSession) -> Rollout:
        """Run and grade the episode. The result has no tokens."""
        if task.repository and task.repository.timeout_s:
            session.timeout_s = min(session.timeout_s, task.repository.timeout_s)
        completion, score = await self.work(task, session)
        return Rollout(
            sampling=session.sampling,
            score=score,
            costs=session.costs(),
            completion=completion,
            finish_reason=session.finish_reason,
            generation=Generation.empty(),
            turns=session.turns,
            harness=self.name,
        )

    async def grade_answer(self, task: Task, session: LimitedSession, answer: str | None) -> tuple[str, Score]:
        """Grade the answer that the harness gave, or else the last reply. Returns the graded text and its score."""
        if answer is not None:
            return answer, await self.grader(task, answer, False, None, record_of(session))
        reply = session.last_reply()
        # If the reasoning has been taken out of the reply, the grader looks for no more.
        answer = reply.content if session.separates_reasoning else None
        cut_off = reply.finish_reason == "length"
        return reply.content, await self.grader(task, reply.content, cut_off, answer, record_of(session))


@dataclass(frozen=True)
class WorkspaceAgent(MultiTurnAgent):
    """Gives each episode a fresh workspace, and grades what it leaves there. Subclasses implement `act`."""

    @cached_property
    def _shared_scores(self) -> WeakValueDictionary[str, SharedScores]:
        """The cached test scores of the tasks with episodes in progress, so that identical changes are tested once."""
        return WeakValueDictionary()

    def access(self) -> Access:
        """What the workspace's processes may reach outside it."""
        return Access()

    @abstractmethod
    async def act(self, workspace: Workspace, session: LimitedSession) -> Failure | None:
        """Let the policy work in the workspace. Returns a failure if the episode cannot be graded."""

    async def work(self, task: Task, session: LimitedSession) -> tuple[str, Score]:
        """Open a workspace, run `act` in it, and grade the result. A sandbox error gives a failure with no reward."""
        shared = self._shared_scores.setdefault(task.id, SharedScores())
        try:
            async with open_workspace(task, self.config, self.access()) as workspace:
                if session.journal:
                    session.journal.workspace = workspace
                failure = await self.act(workspace, session)
                if not failure:
                    return await self.grade(workspace, session, shared)
        except* SandboxError as errors:
            failure = Failure(reason="sandbox_error", detail=str(root_cause(errors)))
        return "", Score(None, failure=failure)

    async def grade(self, workspace: Workspace, session: LimitedSession, shared: SharedScores) -> tuple[str, Score]:
        """Grade the workspace's changes. Returns them as a diff, and their score."""
        return await grade_workspace(workspace, self.grader, commands_of(session), shared, record_of(session))


def record_of(session: LimitedSession) -> EpisodeRecord:
    return EpisodeRecord(
        [wire_message(message) for message in session.messages], session.finish_reason, session.costs()
    )


def commands_of(session: LimitedSession) -> list[str]:
    """The shell commands in a session's tool calls, to be checked against the cheating rules."""
    commands = []
    for turn in session.turns:
        for call in turn.tool_calls:
            arguments = orjson.loads(call.arguments)
            for key in ("command", "cmd"):
                command = arguments.get(key)
                if isinstance(command, str):
                    commands.append(command)
                elif isinstance(command, list):  # Some harnesses take a command as a list of arguments.
                    commands.append(shlex.join(map(str, command)))
    return commands


async def drive(session: LimitedSession, act: Callable[[], Awaitable[None]]) -> Failure | None:
    """Run `act` until it returns or the session ends. Returns a failure if the episode cannot be graded."""

    async def act_and_end() -> None:
        await act()
        session.end()

    async with anyio.create_task_group() as acting:
        acting.start_soon(act_and_end)
        await session.until_over()
        acting.cancel_scope.cancel()
    if not (session.failure or session.turns):
        return Failure(reason="harness_error", detail="the harness never got a reply from the model")
    return session.failure

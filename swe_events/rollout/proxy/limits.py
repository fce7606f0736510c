"""An episode's limits on turns and time, which hold whatever answers its requests.

The requests come from the harness: an external agent program, or the built-in agent.
"""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import anyio
import orjson

from swe_events.config.agent_settings import AgentConfig
from swe_events.engines.errors import EngineRefused
from swe_events.events import Costs, Failure, Sampling
from swe_events.events.episodes import Input, ToolCall, Turn
from swe_events.rollout.proxy.chat import Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.compaction import clipped, since_last_reply
from swe_events.rollout.proxy.journal import Journal

CONTEXT_EXCEEDED = "context_length_exceeded"
_SHOWN_CHARACTERS = 4000


@dataclass(frozen=True)
class Reply:
    """The model's answer to one request, with its token counts."""

    message: ChatMessage
    finish_reason: str
    prompt_tokens: int
    sampled_tokens: int
    stop_string: str | None = None


class LimitedSession(ABC):
    """One episode's connection to a model. It enforces the limits on turns and time. Subclasses get the replies.

    The episode's clock measures the time taken by the harness and its tools. It stops while the model is sampling.
    """

    def __init__(self, settings: AgentConfig, sampling: Sampling) -> None:
        self.sampling = sampling
        self.turns: list[Turn] = []
        self.messages: list[ChatMessage] = []
        """What the turns were sent and replied, with nothing left out."""
        self.finish_reason = "stop"
        self.failure: Failure | None = None
        self.timeout_s = settings.timeout_s
        self.journal: Journal | None = None
        self.untrained: Sequence[re.Pattern[str]] = ()
        """A request whose first message matches one of these is answered, and left out of the episode."""
        self._settings = settings
        self._request_count = 0
        self._untrained_count = 0
        self._prompt_tokens = 0
        self._pauses: set[anyio.CancelScope] = set()  # The open `clock_stopped` blocks.
        self._over = anyio.Event()
        self._error: Exception | None = None
        self._clock_started_at: float | None = None  # When the clock last started.
        self._clock_s = 0.0  # The clock's reading when it last stopped.
        self._start_up_s = 0.0  # The clock's reading at the first request.

    @abstractmethod
    async def count_tokens(self, chat: Chat) -> int:
        """The length of the prompt that this request would have."""

    @property
    @abstractmethod
    def separates_reasoning(self) -> bool:
        """Whether a reply's content is known to hold no reasoning."""

    @abstractmethod
    def opens_a_call(self, content: str) -> bool:
        """Whether a reply's content holds the start of a tool call that could not be read."""

    @abstractmethod
    async def _take_turn(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        """Get a reply of up to `limit` tokens, and pass it to `_note_turn`."""

    @abstractmethod
    async def _reply_aside(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        """Get a reply that is no part of the episode."""

    async def reply(self, chat: Chat, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Reply:
        """Get and record the next reply. Raises `Refusal` if the request cannot be served.

        An error in the engine or in our code also ends the episode, however the harness handles the refusal.
        """
        limit = min(self.sampling.max_new_tokens, max_tokens or self.sampling.max_new_tokens)
        if chat.thinking is None:
            chat = replace(chat, thinking=self._settings.thinking)
        if any(pattern.search(chat.messages[0].content) for pattern in self.untrained):
            return await self._untrained_reply(chat, limit, stop)
        if self._request_count >= self._settings.max_turns:
            self.end("length")
        if not self._over.is_set():
            if not self._request_count:
                self._start_up_s = self._harness_seconds()
            self._request_count += 1
            with self._guarded():
                return await self._take_turn(chat, limit, stop)
        raise Refusal("this episode is over", "episode_over", 403)

    def end(self, finish_reason: str = "stop", failure: Failure | None = None) -> None:
        """End the episode, and cancel its requests in flight. Only the first call has any effect."""
        if not self._over.is_set():
            self.finish_reason = finish_reason
            self.failure = failure
            self._clock_s = self._harness_seconds()
            self._over.set()
            for scope in self._pauses:
                scope.cancel()

    async def until_over(self) -> None:
        """Start the clock, and wait until the episode ends or reaches `timeout_s`.

        Raises the unexpected error that ended the episode, if one did.
        """
        self._clock_started_at = time.monotonic()
        while not self._over.is_set():
            if self.seconds_left() <= 0:
                self.end("timeout")
            with anyio.move_on_after(max(self.seconds_left(), 0.05)):
                await self._over.wait()
        if self._error:
            raise self._error

    def seconds_left(self) -> float:
        return self.timeout_s - self._harness_seconds()

    def costs(self) -> Costs:
        replies = sum(turn.kind == "reply" for turn in self.turns)
        return Costs(
            prompt_tokens=self._prompt_tokens,
            sampled_tokens=sum(turn.sampled_tokens for turn in self.turns),
            turns=replies,
            tool_seconds=self._harness_seconds() - self._start_up_s if replies else 0,
        )

    def last_reply(self) -> Turn:
        """The last turn that is not a summary, or else the last turn. There must be at least one."""
        return next((turn for turn in reversed(self.turns) if turn.kind == "reply"), self.turns[-1])

    def _harness_seconds(self) -> float:
        """The reading of the episode's clock."""
        if self._clock_started_at is None or self._pauses or self._over.is_set():
            return self._clock_s
        return self._clock_s + time.monotonic() - self._clock_started_at

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Stop the clock for a wait that the policy did not cause. The block is cancelled if the episode ends."""
        self._clock_s = self._harness_seconds()
        with anyio.CancelScope() as scope:
            self._pauses.add(scope)
            try:
                yield
            finally:
                self._pauses.discard(scope)
                self._clock_started_at = time.monotonic()

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Stop the clock for a request. Any error but a `Refusal` is caught, and ends the episode."""
        with self.clock_stopped():
            try:
                yield
            except Refusal:
                raise
            except EngineRefused as error:
                self.end("error", Failure(reason="engine_refused", detail=str(error)))
            except Exception as error:
                self._error = error
                self.end("error")

    async def _untrained_reply(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        self._untrained_count += 1
        if self._untrained_count > self._settings.max_turns:
            raise Refusal("this episode has made too many requests that are not trained", "episode_over", 403)
        with self._guarded():
            return await self._reply_aside(chat, limit, stop)
        raise Refusal("this episode is over", "episode_over", 403)

    def _note_turn(
        self, kind: Literal["reply", "summary"], sent: Sequence[ChatMessage], reply: Reply, segment: int
    ) -> None:
        """Keep a turn as text, for people and reward functions. Training uses the recorded token ids instead."""
        inputs = since_last_reply(sent)
        message = reply.message
        self.messages += [*inputs, message]
        calls = [ToolCall(name=call.name, arguments=orjson.dumps(call.arguments).decode()) for call in message.calls]
        turn = Turn(
            kind=kind,
            segment=segment,
            inputs=[Input(role=each.role, content=clipped(each.content, _SHOWN_CHARACTERS)) for each in inputs],
            reasoning=message.reasoning,
            content=message.content,
            tool_calls=calls,
            finish_reason=reply.finish_reason,
            sampled_tokens=reply.sampled_tokens,
        )
        self.turns.append(turn)

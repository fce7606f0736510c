"""One episode's requests to the model: sample and record each reply, and enforce the episode's limits.

The requests come from the harness: an external agent program, or the built-in agent. When the context is nearly full,
the conversation is compacted: older messages are replaced with a summary, or truncated.
"""

import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import anyio
import anyio.to_thread
import orjson

from swe_events.config import Config
from swe_events.engines.errors import EngineRefused
from swe_events.engines.pool import EnginePool, SessionAffinity
from swe_events.errors import RunError
from swe_events.events import Costs, Failure, Sampling
from swe_events.events.episodes import Input, ToolCall, Turn
from swe_events.rollout.proxy.chat import Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.compaction import Compactions, View, clipped, since_last_reply, transcript
from swe_events.rollout.proxy.recording import Prompt, Recording
from swe_events.rollout.proxy.template import ChatTemplate

CONTEXT_EXCEEDED = "context_length_exceeded"
_SHOWN_CHARACTERS = 4000
_TEMPLATE_TOKENS = 16
"""Tokens reserved for the role markers that a chat template puts around one message."""
_UNUSABLE_TOKENS = 8
"""Tokens left unused at the end of the context, since SGLang refuses a prompt that reaches them."""


@dataclass(frozen=True)
class Reply:
    """The model's answer to one request, with its token counts."""

    message: ChatMessage
    finish_reason: str
    prompt_tokens: int
    sampled_tokens: int


class Session:
    """One episode's connection to the model. It enforces the limits on turns, time and context.

    The episode's clock measures the time taken by the harness and its tools. It stops while the model is sampling.
    """

    def __init__(
        self, engine_pool: EnginePool, template: ChatTemplate, config: Config, sampling: Sampling, min_version: int
    ) -> None:
        self.sampling = sampling
        self.recording = Recording(template)
        self.turns: list[Turn] = []
        self.finish_reason = "stop"
        self.failure: Failure | None = None
        self.timeout_s = config.agent.timeout_s
        self._engine_pool = engine_pool
        self._template = template
        self._settings = config.agent
        self._min_version = min_version
        self._affinity = SessionAffinity()
        self._compactions = Compactions()
        self._context = context_tokens(config, template)
        self._summary_tokens = config.agent.summary_tokens or min(self._context // 8, 4096)
        self._request_count = 0
        self._sample_count = 0  # How many generations were requested, summaries included.
        self._prompt_tokens = 0
        self._pauses: set[anyio.CancelScope] = set()  # The open `clock_stopped` blocks.
        self._over = anyio.Event()
        self._error: Exception | None = None
        self._clock_started_at: float | None = None  # When the clock last started.
        self._clock_s = 0.0  # The clock's reading when it last stopped.
        self._start_up_s = 0.0  # The clock's reading at the first request.

    async def reply(self, chat: Chat, max_tokens: int | None = None, stop: Sequence[str] = ()) -> Reply:
        """Sample and record the next reply. Raises `Refusal` if the request cannot be served.

        An error in the engine or in our code also ends the episode, however the harness handles the refusal.
        """
        if self._request_count >= self._settings.max_turns:
            self.end("length")
        if not self._over.is_set():
            limit = min(self.sampling.max_new_tokens, max_tokens or self.sampling.max_new_tokens)
            if chat.thinking is None:
                chat = replace(chat, thinking=self._settings.thinking)
            with self._handling_request():
                prompt = await self._fitting_prompt(chat, limit)
                return await self._sample("reply", chat, prompt, limit, stop)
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
    def _handling_request(self) -> Iterator[None]:
        """Count a request, and stop the clock for it. Any error but a `Refusal` is caught, and ends the episode."""
        if not self._request_count:
            self._start_up_s = self._harness_seconds()
        self._request_count += 1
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

    async def _prompt_for(self, chat: Chat) -> Prompt:
        return await anyio.to_thread.run_sync(self.recording.prompt_for, chat)

    async def _fitting_prompt(self, request: Chat, reply_tokens: int) -> Prompt:
        """The request's prompt, compacted if the context is nearly full. Raises `Refusal` if it still does not fit."""
        view = self._compactions.view(request)
        prompt = await self._prompt_for(view.chat)
        # Reserve room for the reply, and then for asking for and sampling a summary in the same context.
        summary_prompt_tokens = len(self._template.encode(self._settings.summary_prompt)) + _TEMPLATE_TOKENS
        limit = self._context - reply_tokens - summary_prompt_tokens - self._summary_tokens
        is_due = len(prompt) > limit and view.can_shrink and self._settings.compaction != "off"
        if is_due:
            shortest = await self._prompt_for(view.restarted("", ""))
            if len(shortest) + self._summary_tokens < limit:
                prompt = await self._compact(request, view, limit)
        if len(prompt) >= self._context:
            raise Refusal(
                f"This model's maximum context length is {self._context} tokens, and these messages take {len(prompt)}",
                CONTEXT_EXCEEDED,
            )
        return prompt

    async def _compact(self, request: Chat, view: View, limit: int) -> Prompt:
        """Replace the history with a summary, or with its last tokens, and return the shorter prompt."""
        notes = await self._summary(view) if self._settings.compaction == "summarise" else None
        if notes is None:
            notes = self._truncated(transcript(view.history[len(view.opening) :]))
        restarted = await anyio.to_thread.run_sync(
            view.restarted_within, limit, notes, lambda chat: len(self.recording.prompt_for(chat))
        )
        self._compactions.add(request, restarted)
        return await self._prompt_for(restarted)

    async def _summary(self, view: View) -> str | None:
        """Ask the model to summarise the history.

        None if the history does not fit in the context, which happens only when a harness supplies history of its own.
        """
        summary_request = replace(
            view.chat, messages=[*view.history, ChatMessage("user", self._settings.summary_prompt)]
        )
        prompt = await self._prompt_for(summary_request)
        if len(prompt) >= self._context:
            return None
        summary = (
            await self._sample("summary", replace(summary_request, tools=[]), prompt, self._summary_tokens)
        ).message
        return (summary.content or summary.reasoning).strip()

    def _truncated(self, text: str) -> str:
        """The last `_summary_tokens` tokens of `text`, as text."""
        tokens = self._template.encode(text[-16 * self._summary_tokens :])
        return self._template.tokenizer.decode(tokens[-self._summary_tokens :])

    async def _sample(
        self, kind: Literal["reply", "summary"], chat: Chat, prompt: Prompt, limit: int, stop: Sequence[str] = ()
    ) -> Reply:
        """Sample up to `limit` tokens after `prompt`, parse them as a message, and record the turn."""
        # Derive a new seed each time, or a retry or a compaction would reuse the random draws of the same positions.
        sampling = self.sampling.derived(self._sample_count)
        self._sample_count += 1
        sampling = sampling.model_copy(update={"max_new_tokens": min(limit, self._context - len(prompt))})
        ids = prompt.token_ids()
        tokenizer = self._template.tokenizer
        [generation] = await self._engine_pool.generate(
            ids, [sampling], list(stop), self._min_version, self._affinity, prompt.routed.inputs
        )
        sampled = generation.token_ids
        text, end = tokenizer.reply_text(ids, sampled)
        first_stop = min((text.index(string) for string in stop if string in text), default=None)
        shown = text[:first_stop]
        message = self._template.parse(shown, prompt.text, chat.tools, end if shown == text else "")
        message = _with_call_ids(message, chat.messages)
        node = self.recording.add(prompt, generation, message if shown == text else None)
        reply = Reply(message, generation.finish_reason, len(ids), len(sampled))
        self._prompt_tokens += len(prompt.new_token_ids)
        self.turns.append(_readable_turn(kind, node.segment, since_last_reply(chat.messages), reply))
        return reply


def context_tokens(config: Config, template: ChatTemplate) -> int:
    """An episode's context length: `agent.context_tokens`, within what the model and a local engine allow."""
    is_local = not (config.engine.urls or config.devices.engines)
    most = template.tokenizer.context_length
    if is_local:
        most = min(most, config.engine.max_total_tokens)
    if (config.agent.context_tokens or 0) > most:
        raise RunError(f"agent.context_tokens is over the {most} tokens that model and engine take; lower it")
    return min(config.agent.context_tokens or most, most - _UNUSABLE_TOKENS)


def _with_call_ids(reply: ChatMessage, history: list[ChatMessage]) -> ChatMessage:
    """Give each call a unique id of nine letters and digits, as Mistral's templates want.

    Such an id that the model wrote is kept, since the call's result will cite it.
    """
    taken = {call.id for message in history for call in message.calls}
    calls = []
    for call in reply.calls:
        is_usable = re.fullmatch("[A-Za-z0-9]{9}", call.id) and call.id not in taken
        calls.append(call if is_usable else replace(call, id=secrets.token_hex(5)[:9]))
        taken.add(calls[-1].id)
    return replace(reply, calls=tuple(calls))


def _readable_turn(kind: Literal["reply", "summary"], segment: int, inputs: list[ChatMessage], reply: Reply) -> Turn:
    """The turn as text, for display. Training uses the recorded token ids instead."""
    message = reply.message
    return Turn(
        kind=kind,
        segment=segment,
        inputs=[Input(role=sent.role, content=clipped(sent.content, _SHOWN_CHARACTERS)) for sent in inputs],
        reasoning=message.reasoning,
        content=message.content,
        tool_calls=[
            ToolCall(name=call.name, arguments=orjson.dumps(call.arguments).decode()) for call in message.calls
        ],
        finish_reason=reply.finish_reason,
        sampled_tokens=reply.sampled_tokens,
    )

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
from typing import Literal, Self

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
from swe_events.rollout.proxy.journal import Journal, SampledTurn
from swe_events.rollout.proxy.recording import Prompt, Recording, TurnNode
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
    stop_string: str | None = None

    @classmethod
    def of(cls, turn: SampledTurn) -> Self:
        generation = turn.generation
        return cls(turn.reply, generation.finish_reason, len(turn.prompt), len(generation.token_ids), turn.stop_string)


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
        self.journal: Journal | None = None
        self.untrained: Sequence[re.Pattern[str]] = ()
        """A request whose first message matches one of these is answered, and left out of the episode."""
        self.longest_context = 0
        self._engine_pool = engine_pool
        self._template = template
        self._settings = config.agent
        self._min_version = min_version
        self._affinity = SessionAffinity()
        self._compactions = Compactions()
        self.context_tokens = context_tokens(config, template)
        self._summary_tokens = config.agent.summary_tokens or min(self.context_tokens // 8, 4096)
        self._request_count = 0
        self._untrained_count = 0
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
                turn = await self._repeated_reply(chat)
                if turn is None:
                    shown, prompt = await self._fitting_prompt(chat, limit)
                    turn = await self._recorded_turn("reply", chat, shown, prompt, limit, stop)
                return Reply.of(turn)
        raise Refusal("this episode is over", "episode_over", 403)

    async def count_tokens(self, chat: Chat) -> int:
        """The length of the prompt that this request would have."""
        return len(await self._prompt_for(self._compactions.view(chat).chat))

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

    async def _prompt_for(self, chat: Chat) -> Prompt:
        return await anyio.to_thread.run_sync(self.recording.prompt_for, chat)

    async def _fitting_prompt(self, request: Chat, reply_tokens: int) -> tuple[Chat, Prompt]:
        """The conversation and its prompt, compacted if the context is nearly full. Raises `Refusal` if too long."""
        view = self._compactions.view(request)
        chat = view.chat
        prompt = await self._prompt_for(chat)
        # Reserve room for the reply, and then for asking for and sampling a summary in the same context.
        summary_prompt_tokens = len(self._template.encode(self._settings.summary_prompt)) + _TEMPLATE_TOKENS
        limit = self.context_tokens - reply_tokens - summary_prompt_tokens - self._summary_tokens
        is_due = len(prompt) > limit and view.can_shrink and self._settings.compaction != "off"
        if is_due:
            shortest = await self._prompt_for(view.restarted("", ""))
            if len(shortest) + self._summary_tokens < limit:
                chat = await self._compact(request, view, limit)
                prompt = await self._prompt_for(chat)
        self._require_room(prompt)
        return chat, prompt

    async def _compact(self, request: Chat, view: View, limit: int) -> Chat:
        """Replace the history with a summary, or with its last tokens, and return the shorter conversation."""
        notes = await self._summary(request, view) if self._settings.compaction == "summarise" else None
        if notes is None:
            notes = self._truncated(transcript(view.history[len(view.opening) :]))
        restarted = await anyio.to_thread.run_sync(
            view.restarted_within, limit, notes, lambda chat: len(self.recording.prompt_for(chat))
        )
        self._compactions.add(request, restarted)
        return restarted

    async def _summary(self, request: Chat, view: View) -> str | None:
        """Ask the model to summarise the history.

        None if the history does not fit in the context, which happens only when a harness supplies history of its own.
        """
        summary_request = replace(
            view.chat, messages=[*view.history, ChatMessage("user", self._settings.summary_prompt)]
        )
        prompt = await self._prompt_for(summary_request)
        if len(prompt) >= self.context_tokens:
            return None
        without_tools = replace(summary_request, tools=[])
        turn = await self._recorded_turn("summary", request, without_tools, prompt, self._summary_tokens)
        return (turn.reply.content or turn.reply.reasoning).strip()

    def _truncated(self, text: str) -> str:
        """The last `_summary_tokens` tokens of `text`, as text."""
        tokens = self._template.encode(text[-16 * self._summary_tokens :])
        return self._template.tokenizer.decode(tokens[-self._summary_tokens :])

    async def _recorded_turn(
        self,
        kind: Literal["reply", "summary"],
        request: Chat,
        chat: Chat,
        prompt: Prompt,
        limit: int,
        stop: Sequence[str] = (),
    ) -> SampledTurn:
        """Sample a turn on the way to answering `request`, and record it for training and in the journal."""
        turn = await self._sample(kind, chat, prompt, limit, stop)
        node = self._add(turn)
        if self.journal:
            await self.journal.write(request, turn, node, self.turns[-1])
        return turn

    async def _sample(
        self, kind: Literal["reply", "summary"], chat: Chat, prompt: Prompt, limit: int, stop: Sequence[str]
    ) -> SampledTurn:
        """Sample up to `limit` tokens after `prompt`, and parse them as a message."""
        # Derive a new seed each time, or a retry or a compaction would reuse the random draws of the same positions.
        sampling = self.sampling.derived(self._sample_count)
        self._sample_count += 1
        sampling = sampling.model_copy(update={"max_new_tokens": min(limit, self.context_tokens - len(prompt))})
        ids = prompt.token_ids()
        [generation] = await self._engine_pool.generate(
            ids, [sampling], list(stop), self._min_version, self._affinity, prompt.routed.inputs
        )
        text, end = self._template.tokenizer.reply_text(ids, generation.token_ids)
        stop_string = min((string for string in stop if string in text), key=text.index, default=None)
        shown = text.partition(stop_string)[0] if stop_string else text
        message = self._template.parse(shown, prompt.text, chat.tools, "" if stop_string else end)
        message = _with_call_ids(message, chat.messages)
        return SampledTurn(kind, chat.messages, prompt, generation, message, stop_string, self._affinity.url)

    def _add(self, turn: SampledTurn) -> TurnNode:
        node = self.recording.add(turn.prompt, turn.generation, None if turn.stop_string else turn.reply)
        self._prompt_tokens += len(turn.prompt.new_token_ids)
        self.longest_context = max(self.longest_context, node.length)
        self.turns.append(_readable_turn(turn, node.segment))
        return node

    async def _repeated_reply(self, request: Chat) -> SampledTurn | None:
        """The reply that this request got before another worker took the episode over, if it got one."""
        turns_before = len(self.turns)
        turn = await self.journal.repeat(request, self._add) if self.journal else None
        if turn:
            # The model goes on from the tools' results that it saw then, whatever they print this time.
            self._compactions.add(request, replace(request, messages=turn.messages))
            self._sample_count += len(self.turns) - turns_before
            self._affinity.url = turn.engine
        return turn

    async def _untrained_reply(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        """Sample a reply that is no part of the episode."""
        self._untrained_count += 1
        if self._untrained_count > self._settings.max_turns:
            raise Refusal("this episode has made too many requests that are not trained", "episode_over", 403)
        with self._guarded():
            prompt = await anyio.to_thread.run_sync(Recording(self._template).prompt_for, chat)
            self._require_room(prompt)
            return Reply.of(await self._sample("reply", chat, prompt, limit, stop))
        raise Refusal("this episode is over", "episode_over", 403)

    def _require_room(self, prompt: Prompt) -> None:
        if len(prompt) >= self.context_tokens:
            limit = f"This model's maximum context length is {self.context_tokens} tokens"
            raise Refusal(f"{limit}, and these messages take {len(prompt)}", CONTEXT_EXCEEDED)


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


def _readable_turn(turn: SampledTurn, segment: int) -> Turn:
    """The turn as text, for display. Training uses the recorded token ids instead."""
    inputs = since_last_reply(turn.messages)
    return Turn(
        kind=turn.kind,
        segment=segment,
        inputs=[Input(role=sent.role, content=clipped(sent.content, _SHOWN_CHARACTERS)) for sent in inputs],
        reasoning=turn.reply.reasoning,
        content=turn.reply.content,
        tool_calls=[
            ToolCall(name=call.name, arguments=orjson.dumps(call.arguments).decode()) for call in turn.reply.calls
        ],
        finish_reason=turn.generation.finish_reason,
        sampled_tokens=len(turn.generation.token_ids),
    )

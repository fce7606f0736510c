"""One episode's requests to the model: sample and record each reply.

The requests come from the harness: an external agent program, or the built-in agent. When the context is nearly full,
the conversation is compacted: older messages are replaced with a summary, or truncated.
"""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import anyio
import anyio.to_thread

from swe_events.config import Config
from swe_events.engines.pool import EnginePool, SessionAffinity
from swe_events.errors import RunError
from swe_events.events import Sampling
from swe_events.rollout.proxy.chat import Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.compaction import Compactions, View, transcript
from swe_events.rollout.proxy.journal import SampledTurn
from swe_events.rollout.proxy.limits import CONTEXT_EXCEEDED, LimitedSession, Reply
from swe_events.rollout.proxy.recording import Prompt, Recording, TurnNode
from swe_events.rollout.proxy.template import ChatTemplate

_TEMPLATE_TOKENS = 16
"""Tokens reserved for the role markers that a chat template puts around one message."""
_UNUSABLE_TOKENS = 8
"""Tokens left unused at the end of the context, since SGLang refuses a prompt that reaches them."""


class Session(LimitedSession):
    """One episode's connection to our engines. It records every token, and keeps the context within its limit."""

    def __init__(
        self, engine_pool: EnginePool, template: ChatTemplate, config: Config, sampling: Sampling, min_version: int
    ) -> None:
        super().__init__(config.agent, sampling)
        self.recording = Recording(template)
        self.longest_context = 0
        self._engine_pool = engine_pool
        self._template = template
        self._min_version = min_version
        self._affinity = SessionAffinity()
        self._compactions = Compactions()
        self.context_tokens = context_tokens(config, template)
        self._summary_tokens = config.agent.summary_tokens or min(self.context_tokens // 8, 4096)
        self._sample_count = 0  # How many generations were requested, summaries included.

    async def count_tokens(self, chat: Chat) -> int:
        return len(await self._prompt_for(self._compactions.view(chat).chat))

    @property
    def separates_reasoning(self) -> bool:
        return self._template.has_reasoning

    def opens_a_call(self, content: str) -> bool:
        return self._template.opens_a_call(content)

    async def _take_turn(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        turn = await self._repeated_reply(chat)
        if turn is None:
            shown, prompt = await self._fitting_prompt(chat, limit)
            turn = await self._recorded_turn("reply", chat, shown, prompt, limit, stop)
        return _as_reply(turn)

    async def _reply_aside(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        prompt = await anyio.to_thread.run_sync(Recording(self._template).prompt_for, chat)
        self._require_room(prompt)
        return _as_reply(await self._sample("reply", chat, prompt, limit, stop))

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
        self._note_turn(turn.kind, turn.messages, _as_reply(turn), node.segment)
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


def _as_reply(turn: SampledTurn) -> Reply:
    generation = turn.generation
    return Reply(turn.reply, generation.finish_reason, len(turn.prompt), len(generation.token_ids), turn.stop_string)

"""A model's chat template: from messages to text and tokens, and from a reply's text back to a message."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, groupby, product
from typing import Any

from swe_events.errors import one_line
from swe_events.models.end_tokens import any_of
from swe_events.models.reasoning import reasoning_syntax
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal, Tool
from swe_events.rollout.proxy.replies import ReplyParser, ResponseTemplate
from swe_events.rollout.proxy.tool_parsers import TOOL_PARSERS

_BREAK = "\ufdd0"
"""A marker put inside special-token text in a message, so that it is tokenised as plain text. `encode` removes it."""

_PROBE_CALL = Call("probe_function", {"probe_key": "probe value"}, "probe0000")
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_CALL.name,
        "description": "probe description",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}},
    },
}
_PROBE_QUESTION = ChatMessage("user", "probe question")
_PROBE_ANSWER = ChatMessage("assistant", "probe answer")
_PROBE_RESULT = ChatMessage("tool", "probe result", call_id=_PROBE_CALL.id)
_PROBE_FOLLOW_UP = ChatMessage("user", _PROBE_RESULT.content)
_PROBE_THOUGHT = "probe thought"


@dataclass(frozen=True)
class _Style:
    """The form in which a chat template wants an assistant's message."""

    arguments_as_text: bool = False
    """A call's arguments are a JSON string."""
    names_in_ids: bool = False
    """A call's id is `functions.NAME:INDEX`. Kimi's templates write the id in place of the name."""
    reasoning_as_part: bool = False
    """Reasoning is a part of the content, as for Mistral."""
    text_as_reasoning: bool = False
    """Text beside a call is more reasoning. gpt-oss refuses to write both, and Gemma 4 would end the turn with it."""


class ChatTemplate:
    """Renders conversations with a model's chat template, and parses its replies.

    The tool-call syntax is detected by rendering a made-up call, the probe, and trying each parser on it. If none can
    read it, tools and calls are written as plain text in the Hermes format: JSON within `<tool_call>` tags.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._special = any_of([text for text in tokenizer.special_texts() if len(text) > 1])
        self._end = any_of(tokenizer.end_tokens.values())
        declared = ResponseTemplate(tokenizer.response_template) if tokenizer.response_template else None
        self._parser = ReplyParser(reasoning_syntax(tokenizer.chat_template), TOOL_PARSERS["hermes"], declared)
        self._style = _Style()
        self.tool_parser: str | None = None
        self._lists_tools = False  # Whether the template writes the tools' descriptions into the prompt.
        self._example = _hermes(_PROBE_CALL)
        self._closes_answers = self._probe_answer()
        self._probe_tools()
        self._probe_reasoning()

    @property
    def has_reasoning(self) -> bool:
        """Whether the model has a syntax for reasoning, which `parse` then separates from the content."""
        return self._parser.has_reasoning

    def render(self, chat: Chat, *, for_reply: bool = True) -> str:
        """The conversation's text, by default as the prompt for the next reply. Raises `Refusal` if it is rejected."""
        reserved = sorted(chat.options.keys() & self.tokenizer.reserved_options)
        if reserved:
            raise Refusal(f"chat_template_kwargs cannot set {reserved[0]}; leave it out", "unsupported_parameter")
        messages = chat.messages if self.tool_parser else _without_tool_roles(chat.messages)
        if chat.tools and not self._lists_tools:
            messages = _with_tools_described(messages, chat.tools, self._example)
        options = self._escaped(chat.options) | {"add_generation_prompt": for_reply}
        if chat.thinking is not None:
            options["enable_thinking"] = chat.thinking
        try:
            return self._render(messages, chat.tools if self._lists_tools else [], **options)
        except Exception as error:  # A chat template may raise anything.
            raise Refusal(f"the model's chat template refuses these messages ({one_line(error)})") from error

    def encode(self, text: str) -> list[int]:
        """Tokenise rendered text. Special-token text in a message, such as `<|im_end|>`, becomes ordinary tokens."""
        pieces = text.split(_BREAK)
        return [token for piece in pieces for token in self.tokenizer.encode(piece, add_special_tokens=False)]

    def reply_tokens(self, request: Chat, reply: ChatMessage) -> list[int]:
        """The tokens that a model would sample to give this reply, end-of-turn token included. Raises `Refusal`."""
        prompt = self.render(request)
        results = [replace(_PROBE_RESULT, call_id=call.id) for call in reply.calls]
        # Render the reply followed by only its tool results, if any, and then by a user message. Some templates drop
        # the reasoning once a user message follows, and others write the end-of-turn token only if a message follows.
        for following in (results, [_PROBE_FOLLOW_UP]):
            text = self.render(replace(request, messages=[*request.messages, reply, *following]), for_reply=False)
            written = self._continuation(prompt, text, reply)
            end = self._end.search(written)
            if end and self._is_whole(reply, written[: end.start()]):
                return self.encode(written[: end.end()])
        raise Refusal("the model's chat template does not write this reply as a continuation of its prompt")

    def end_of_reply(self, text: str, start: int, reply: ChatMessage) -> int | None:
        """The offset of the end-of-turn token of the reply at `start`. None if the reply was not rendered whole."""
        is_closed = self._closes_answers or (reply.calls and self.tool_parser)
        end = self._end.search(text, start) if is_closed else None
        if not end or text.find(self._escaped(reply.reasoning), start, end.start()) < 0:
            return None
        return end.start()

    def parse(self, text: str, prompt: str, tools: list[Tool], end: str = "") -> ChatMessage:
        """Split sampled text into reasoning, content and tool calls. The prompt may already have opened the reasoning.

        `end` is the end token that followed `text`, or "" if the reply was cut off.
        """
        return self._parser.parse(text, prompt, tools, end)

    def opens_a_call(self, text: str) -> bool:
        """Whether `text` holds the start of a tool call, well formed or not."""
        return self._parser.call_start(text) is not None

    def _continuation(self, prompt: str, text: str, reply: ChatMessage) -> str:
        """What `text`, which goes on with `reply`, adds to `prompt`. Empty if it does not continue it."""
        # Compare from the prompt's last end token on, since a template may rewrite the turns before it.
        *earlier, prompt = self._end.split(prompt)
        if earlier:
            text = self._end.split(text, maxsplit=len(earlier))[-1]
        if text.startswith(prompt):
            return text[len(prompt) :]
        syntax = self._parser.reasoning
        if not syntax or reply.reasoning:
            return ""
        # Many templates mark the absence of reasoning in one way in the prompt, and in another in the history.
        markers = re.compile(rf"(?:(?:{re.escape(syntax.opening)}|{re.escape(syntax.closing)})\s*)*")
        start = next(place for place in count(max(len(prompt) - 64, 0)) if markers.fullmatch(prompt, place))
        written = markers.match(text, start) if text.startswith(prompt[:start]) else None
        closing = "" if syntax.split("", prompt).is_closed else syntax.closing
        return closing + text[written.end() :] if written else ""

    def _is_whole(self, reply: ChatMessage, written: str) -> bool:
        """Whether the template wrote the reply's reasoning and every call, and stopped before the next message."""
        names = [call.name for call in reply.calls]
        has_calls = all(written.count(name) >= names.count(name) for name in names)
        return has_calls and self._escaped(reply.reasoning) in written and _PROBE_RESULT.content not in written

    def _render(self, messages: list[ChatMessage], tools: list[Tool], /, **options: Any) -> str:
        plain = _as_dicts(messages, self._style)
        return self.tokenizer.render_chat(self._escaped(plain), self._escaped(tools) or None, **options)

    def _escaped(self, value: Any) -> Any:
        """A copy of `value` with `_BREAK` inserted wherever one of its strings contains a special token's text."""
        if isinstance(value, str):
            return self._special.sub(lambda found: found[0][0] + _BREAK + found[0][1:], value)
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        return [self._escaped(item) for item in value] if isinstance(value, list) else value

    def _probe_answer(self) -> bool:
        """Whether the template ends an earlier answer with an end-of-turn token."""
        with suppress(Exception):
            text = self._render([_PROBE_QUESTION, _PROBE_ANSWER, _PROBE_FOLLOW_UP], [])
            return bool(self._end.search(text, text.index(_PROBE_ANSWER.content), text.index(_PROBE_RESULT.content)))
        return False

    def _probe_tools(self) -> None:
        """Select the first parser that reads the probe call back as the template wrote it, if any does."""
        for names_in_ids, arguments_as_text in product((False, True), repeat=2):
            self._style = _Style(arguments_as_text, names_in_ids)
            try:
                prompt, written, end = self._write_probe(ChatMessage("assistant", calls=(_PROBE_CALL,)))
            except Exception:
                continue
            own = (name for name, it in TOOL_PARSERS.items() if it.parse(written, [_PROBE_TOOL])[1] == (_PROBE_CALL,))
            name = next(own, None)
            parser = replace(self._parser, tool_parser=TOOL_PARSERS[name or "hermes"])
            if name or parser.parse(written, "", [_PROBE_TOOL], end).calls == (_PROBE_CALL,):
                self.tool_parser = name or "response_template"
                self._parser = parser
                self._example = written[parser.call_start(written) :]
                self._lists_tools = "probe description" in prompt
                if name and parser.declared and self._alters_arguments(parser):
                    self._parser = replace(parser, declared=None)
                return
        self._style = _Style()

    def _alters_arguments(self, parser: ReplyParser) -> bool:
        """Whether the response template changes an argument that our parser keeps. Some strip the indent of code."""
        call = replace(_PROBE_CALL, arguments={"probe_key": "  3.10\n"})
        _, written, end = self._write_probe(ChatMessage("assistant", calls=(call,)))
        is_kept = parser.tool_parser.parse(written, [_PROBE_TOOL])[1] == (call,)
        return is_kept and parser.parse(written, "", [_PROBE_TOOL], end).calls != (call,)

    def _probe_reasoning(self) -> None:
        """Find how the template takes reasoning, and text beside a call."""

        def written(reply: ChatMessage) -> str:
            with suppress(Exception):
                return self._write_probe(reply)[1]
            return ""

        calls = (_PROBE_CALL,) if self.tool_parser else ()
        thinking = ChatMessage("assistant", "", _PROBE_THOUGHT, calls)
        if _PROBE_THOUGHT in written(thinking):
            if calls and _PROBE_ANSWER.content not in written(replace(thinking, content=_PROBE_ANSWER.content)):
                self._style = replace(self._style, text_as_reasoning=True)
        elif self._parser.reasoning:
            self._style = replace(self._style, reasoning_as_part=True)
            # A template that knows no parts may print the list, so look for the marker too.
            is_marked = self._parser.reasoning.opening + _PROBE_THOUGHT in written(thinking)
            self._style = replace(self._style, reasoning_as_part=is_marked)

    def _write_probe(self, reply: ChatMessage) -> tuple[str, str, str]:
        """Render a reply to the probe question. Returns the prompt, the reply's text and its end-of-turn token."""
        prompt = self._render([_PROBE_QUESTION], [_PROBE_TOOL])
        text = self._render([_PROBE_QUESTION, reply, _PROBE_RESULT if reply.calls else _PROBE_FOLLOW_UP], [_PROBE_TOOL])
        start = len(prompt) if text.startswith(prompt) else text.index(_PROBE_QUESTION.content)
        turns = text[start : text.index(_PROBE_RESULT.content)]
        return prompt, self._end.split(turns)[-2], self._end.findall(turns)[-1]


def _as_dicts(messages: list[ChatMessage], style: _Style) -> list[dict[str, Any]]:
    """The messages as a chat template takes them."""
    dicts = []
    answered: dict[str, Call] = {}  # The latest call with each of the harness's ids, as the template is given it.
    numbers = count()
    for message in messages:
        plain: dict[str, Any] = {"role": message.role} | _text_fields(message, style)
        if message.role == "tool":
            call = answered.get(message.call_id, Call("", {}, message.call_id))
            plain |= {"tool_call_id": call.id, "name": call.name}
        for call in message.calls:
            call_id = f"functions.{call.name}:{next(numbers)}" if style.names_in_ids else call.id
            answered[call.id] = replace(call, id=call_id)
            arguments = _json(call.arguments) if style.arguments_as_text else call.arguments
            function = {"name": call.name, "arguments": arguments}
            plain.setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})
        dicts.append(plain)
    return dicts


def _text_fields(message: ChatMessage, style: _Style) -> dict[str, Any]:
    """The fields that hold a message's content and reasoning."""
    content = message.content
    reasoning = message.reasoning
    if message.calls and style.text_as_reasoning:
        reasoning = "\n".join(filter(None, [reasoning, content]))
        content = ""
    if not reasoning:
        return {"content": content}
    if style.reasoning_as_part:
        return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]}
    return {"content": content, "reasoning_content": reasoning, "thinking": reasoning}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _hermes(call: Call) -> str:
    return f"<tool_call>\n{_json({'name': call.name, 'arguments': call.arguments})}\n</tool_call>"


def as_text(message: ChatMessage) -> str:
    """A message's content and its tool calls, in the Hermes format, without its reasoning."""
    return "\n".join(filter(None, [message.content, *map(_hermes, message.calls)]))


def _without_tool_roles(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Rewrite tool calls as plain text, and consecutive tool results as one user message."""
    plain = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{message.content}\n</tool_response>" for message in run)
            plain.append(ChatMessage("user", "\n".join(results)))
        else:
            plain += [replace(turn, content=as_text(turn), calls=()) if turn.calls else turn for turn in run]
    return plain


def _with_tools_described(messages: list[ChatMessage], tools: list[Tool], example: str) -> list[ChatMessage]:
    """Add the tools' descriptions and an example call to the first message."""
    example = example.replace(_PROBE_CALL.name, "NAME").replace("probe_key", "KEY").replace("probe value", "VALUE")
    listed = "\n".join(_json(tool["function"]) for tool in tools)
    described = f"You have these tools:\n{listed}\n\nTo call one, write:\n{example}"
    first = messages[0]
    parts = [first.content, described] if first.role == "system" else [described, first.content]
    return [replace(first, content="\n\n".join(parts)), *messages[1:]]

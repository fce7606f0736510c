"""Read sampled text as a message: its reasoning, its content and its tool calls.

A model may ship a response template, which declares its syntax to transformers' parser. Our own parsers read other
models' replies, and any call that transformers cannot.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from swe_events.errors import RunError, one_line
from swe_events.models.reasoning import ReasoningSyntax, Split
from swe_events.rollout.proxy.argument_types import BareText
from swe_events.rollout.proxy.chat import Call, ChatMessage, Tool
from swe_events.rollout.proxy.tool_parsers import MALFORMED, ToolParser, read_call

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class _Parsed(NamedTuple):
    message: ChatMessage
    ends_in_reasoning: bool


@dataclass
class _Region:
    """A stretch of a reply that belongs to one field of a response template."""

    field: str
    text: str = ""
    value: Any = None


class ResponseTemplate:
    """A model's own response template, applied by transformers."""

    def __init__(self, spec: dict[str, Any]) -> None:
        from transformers.utils.chat_parsing.response_templates import load_response_template

        try:
            self._template = load_response_template(spec)
        except (ValueError, TypeError) as error:
            raise RunError(
                f"the response_template in the model's tokenizer_config.json is not valid ({one_line(error)}); "
                "correct it, or remove it"
            ) from error
        self._calls = self._template.fields.get("tool_calls")
        self.has_reasoning = any(field in self._template.fields for field in _REASONING_FIELDS)

    def call_starts(self, text: str) -> list[int]:
        """The offsets at which `text` opens a call."""
        opening = self._calls.open_re if self._calls else None
        return [found.start() for found in opening.finditer(text)] if opening else []

    def parse(self, text: str, prompt: str, tools: Sequence[Tool]) -> _Parsed | None:
        """Parse a reply, given with its end token. None if it cannot be read.

        transformers rejects a whole reply for one malformed call. We then leave the last call in the content, or all.
        """
        starts = self.call_starts(text)
        for cut in dict.fromkeys([len(text), *starts[-1:], *starts[:1]]):
            with suppress(*MALFORMED):
                message, ends_in_reasoning = self._parse_whole(text[:cut], prompt, tools)
                if cut == len(text) or not ends_in_reasoning:
                    return _Parsed(replace(message, content=message.content + text[cut:]), ends_in_reasoning)
        return None

    def _parse_whole(self, text: str, prompt: str, tools: Sequence[Tool]) -> _Parsed:
        """Raises one of `MALFORMED` unless all of `text` can be read."""
        regions = self._regions(text, prompt)
        # transformers accepts a region that the text never closed, such as half a call.
        last = regions[-1] if regions else _Region("")
        is_unclosed = bool(last.text and text.endswith(last.text) and self._template.fields[last.field].close_re)
        calls = [call for region in regions if region.field == "tool_calls" for call in self._read(region, tools)]
        if (is_unclosed and last.field == "tool_calls") or (calls and not tools):
            raise ValueError("a call is not closed, or no tool was offered")
        # A field's value would be only its last region.
        content = "".join(region.text for region in regions if region.field == "content")
        reasoning = "\n".join(region.text for region in regions if region.field in _REASONING_FIELDS)
        message = ChatMessage("assistant", content, reasoning, tuple(calls))
        return _Parsed(message, is_unclosed and last.field in _REASONING_FIELDS)

    def _regions(self, text: str, prompt: str) -> list[_Region]:
        from transformers.utils.chat_parsing import ResponseParser

        # Without the anchor, transformers would take the whole prompt for the start of the reply.
        prefix = prompt if self._template.start_anchor_re.search(prompt) else prompt[-32:]
        parser = ResponseParser(self._template, prefix=prefix)
        regions: list[_Region] = []
        # Of what the prompt began, only a region that is still open belongs to the reply.
        for event in parser.initial_events:
            if event["type"] != "region_chunk":
                regions = [_Region(event["field"])] if event["type"] == "region_open" else []
        for event in [*parser.feed(text), *parser.finalize()[1]]:
            if event["type"] == "region_open":
                regions.append(_Region(event["field"]))
            elif event["type"] == "region_chunk":
                regions[-1].text += event["text"]
            else:
                regions[-1].value = event["value"]
        return regions

    def _read(self, region: _Region, tools: Sequence[Tool]) -> list[Call]:
        """A region's calls. We type the arguments ourselves, as transformers follows neither `$ref` nor `enum`."""
        field = self._template.fields[region.field]
        is_bare = field.content in ("xml-inline", "kv-lines") and "value_parser_by" not in field.content_args
        calls = []
        for call in region.value if isinstance(region.value, list) else [region.value]:
            written = call.get("function", call) | {"id": call.get("id")}
            if is_bare:
                values = written["arguments"].items()
                written["arguments"] = {key: BareText(it) if isinstance(it, str) else it for key, it in values}
            calls.append(read_call(written, tools))
        return calls


@dataclass(frozen=True)
class ReplyParser:
    """Reads one model's replies."""

    reasoning: ReasoningSyntax | None
    tool_parser: ToolParser
    declared: ResponseTemplate | None = None

    @property
    def has_reasoning(self) -> bool:
        return bool(self.reasoning or (self.declared and self.declared.has_reasoning))

    def parse(self, text: str, prompt: str, tools: Sequence[Tool], end: str) -> ChatMessage:
        """Read `text`, sampled after `prompt`. `end` is the text of its end token, or "" if it was cut off."""
        message, ends_in_reasoning = self._parse(text, prompt, tools, end)
        # Models do call a tool without closing their reasoning. In a reply that was cut off, that is only a draft.
        start = self.call_start(message.reasoning) if ends_in_reasoning and end and tools else None
        if start is None:
            return message
        rest = self._parse(message.reasoning[start:], "", tools, end).message
        return replace(rest, reasoning=message.reasoning[:start].strip())

    def call_start(self, text: str) -> int | None:
        """The offset at which `text` first opens a tool call, well formed or not."""
        starts = self.declared.call_starts(text) if self.declared else []
        found = re.search(self.tool_parser.opening, text)
        return next(iter(starts), found.start() if found else None)

    def _parse(self, text: str, prompt: str, tools: Sequence[Tool], end: str) -> _Parsed:
        parsed = self.declared.parse(text + end, prompt, tools) if self.declared else None
        if parsed:
            # A response template need not list every end token, nor read every call that our parser can.
            message = parsed.message
            content, calls = self._own_calls(message.content.removesuffix(end).strip(), tools)
            reasoning = message.reasoning.removesuffix(end).strip()
            return parsed._replace(message=ChatMessage("assistant", content, reasoning, message.calls + calls))
        split = self.reasoning.split(text, prompt) if self.reasoning else Split("", text)
        content, calls = self._own_calls(split.rest, tools)
        # A malformed call keeps its markup, by which an agent knows it.
        if self.reasoning and self.call_start(content) is None:
            content = self.reasoning.without_headers(content)
        return _Parsed(ChatMessage("assistant", content, split.reasoning, calls), not split.is_closed)

    def _own_calls(self, text: str, tools: Sequence[Tool]) -> tuple[str, tuple[Call, ...]]:
        return self.tool_parser.parse(text, tools) if tools else (text, ())

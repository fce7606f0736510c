"""Parsers for the tool-call syntax of each model family, for models that ship no response template."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import orjson

from swe_events.rollout.proxy.argument_types import BareText, typed_arguments
from swe_events.rollout.proxy.chat import Call, Tool

_Reader = Callable[[re.Match[str]], tuple[list[Any], int]]
"""Takes the match of an opening. Returns the calls there, as `read_call` takes them, and the offset of their end."""

MALFORMED = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
"""What reading a malformed call may raise."""

_JSON = json.JSONDecoder(strict=False)  # Allow raw newlines in strings, which models often write.


@dataclass(frozen=True)
class ToolParser:
    """One tool-call syntax: regular expressions for a call's opening and closing, and a reader for what is between."""

    opening: str
    read: _Reader
    closing: str

    def parse(self, text: str, tools: Sequence[Tool]) -> tuple[str, tuple[Call, ...]]:
        """Split a reply into prose and calls. A malformed call stays in the prose, for the agent to handle."""
        opening = re.compile(self.opening)
        prose = ""
        calls = []
        consumed = 0  # The text before this offset is already in `prose` or `calls`.
        search_from = 0
        while found := opening.search(text, search_from):
            search_from = found.end() if found[0] else found.end() + 1  # Step past an empty match.
            parsed = self._calls_at(found, tools)
            if parsed:
                prose += text[consumed : found.start()]
                calls += parsed[0]
                consumed = search_from = parsed[1]
        if not calls:
            return text, ()
        return (prose + text[consumed:]).strip(), tuple(calls)

    def _calls_at(self, found: re.Match[str], tools: Sequence[Tool]) -> tuple[list[Call], int] | None:
        """The calls that open at `found` and the offset of their end, or None if they are malformed."""
        try:
            written, end = self.read(found)
            calls = [read_call(call, tools) for call in written]
        except MALFORMED:
            return None
        closing = re.compile(self.closing).match(found.string, end)
        return (calls, closing.end()) if calls and closing else None


def read_call(written: Any, tools: Sequence[Tool]) -> Call:
    """The call in an object with `name`, `arguments` and perhaps `id`. Raises one of `MALFORMED` if it holds none."""
    name = written["name"]
    arguments = written.get("arguments", written.get("parameters", {}))
    if isinstance(arguments, str):
        arguments = _JSON.decode(arguments)
    if not (isinstance(name, str) and name and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    arguments = typed_arguments(name, arguments, tools)
    # Reject a call that cannot be sent to the agent as JSON: one with NaN, a lone surrogate or a huge number.
    if orjson.loads(orjson.dumps([name, arguments])) != [name, arguments]:
        raise ValueError("a call must survive being written as JSON")
    return Call(name, arguments, str(written.get("id") or ""))


def _json_call(found: re.Match[str]) -> tuple[list[Any], int]:
    call, end = _JSON.raw_decode(found.string, found.end())
    return [call], end


def _json_calls(found: re.Match[str]) -> tuple[list[Any], int]:
    return _JSON.raw_decode(found.string, found.end())


def _name_then_json(found: re.Match[str]) -> tuple[list[Any], int]:
    arguments, end = _JSON.raw_decode(found.string, found.end())
    return [found.groupdict() | {"arguments": arguments}], end


def _name_then_tags(opening: str, closing: str, last: str) -> _Reader:
    """A reader for syntaxes with one tag for each argument. `opening` captures `key`, and `last` follows the last tag.

    A value may itself hold `closing`, which ends it only where another argument or `last` comes next.
    """
    following = opening.replace("?P<key>", "?:").replace("?P<quoted>", "?:")
    pattern = re.compile(rf"\s*{opening}(?P<value>.*?){closing}(?=\s*(?:{following}|{last}))", re.DOTALL)

    def read(found: re.Match[str]) -> tuple[list[Any], int]:
        arguments = {}
        end = found.end()
        if not re.compile(last).search(found.string, end):  # Saves time on a reply that only repeats an opening.
            raise ValueError("the call is not closed")
        while tag := pattern.match(found.string, end):
            arguments[tag["key"]] = _tag_value(tag["value"], tag.groupdict().get("quoted"))
            end = tag.end()
        return [{"name": found["name"], "arguments": arguments}], end

    return read


def _tag_value(text: str, quoted: str | None) -> Any:
    """A tag's value. `quoted` is "true" or "false" in a syntax that says whether the value is a string."""
    if quoted is None:
        return BareText(text)
    return text if quoted == "true" else _JSON.decode(text)


_GEMMA_PIECE = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|(?<=[{,])(?P<key>[^{}\[\],:<"]+)(?=:)|None|(?P<tag><\|tool_call>|<tool_call\|>)',
    re.DOTALL,
)


def _name_then_gemma_object(found: re.Match[str]) -> tuple[list[Any], int]:
    """Read Gemma 4's arguments: JSON with bare keys, and with unescaped strings between two `<|"|>`."""
    as_json = ""
    end = found.end()
    for piece in _GEMMA_PIECE.finditer(found.string, end):
        as_json += found.string[end : piece.start()]
        if piece["tag"]:
            return [{"name": found["name"], "arguments": _JSON.decode(as_json)}], piece.start()
        # The template writes null as None, which matches neither group.
        as_json += json.dumps(piece["key"].strip() if piece["key"] else piece["string"])
        end = piece.end()
    raise ValueError("the call is not closed")


def _keyword_calls(found: re.Match[str]) -> tuple[list[Any], int]:
    """Read OLMo 3's calls: `name(key=JSON, ...)`, one a line."""
    text = found.string
    end = found.end()
    calls = []
    while head := re.compile(rf"\s*{_NAME}\(").match(text, end):
        arguments = {}
        end = head.end()
        while keyword := re.compile(r",?\s*(?P<key>[\w.-]+)=").match(text, end):
            arguments[keyword["key"]], end = _JSON.raw_decode(text, keyword.end())
        if text[end] != ")":
            raise ValueError("the call is not closed")
        end += 1
        calls.append({"name": head["name"], "arguments": arguments})
    return calls, end


def _deepseek(tag: str) -> str:
    """DeepSeek's special token for a tool tag, such as `call begin`."""
    return f"<\uff5ctool\u2581{tag.replace(' ', chr(0x2581))}\uff5c>"


def _invoke_parser(section: str, prefix: str = "", attribute: str = "") -> ToolParser:
    """The syntax with `<invoke>` and `<parameter>` tags inside a `section` tag. `prefix` starts each tag's name."""
    return ToolParser(
        rf'(?:<{prefix}{section}>\s*)?<{prefix}invoke name="{_NAME}">',
        _name_then_tags(
            rf'<{prefix}parameter name="(?P<key>[^"\n]+)"{attribute}>', f"</{prefix}parameter>", f"</{prefix}invoke>"
        ),
        rf"\s*</{prefix}invoke>\s*(?:</{prefix}{section}>)?",
    )


_NAME = r"(?P<name>[\w.-]+)"
_DEEPSEEK_OPENING = f"(?:{_deepseek('calls begin')})?{_deepseek('call begin')}"
_DEEPSEEK_CLOSING = rf"\s*{_deepseek('call end')}\s*(?:{_deepseek('calls end')})?"
_HARMONY_CHANNEL = r"(?:<\|channel\|>\w+)?"  # The recipient may come before the channel or after it.

TOOL_PARSERS = {
    "hermes": ToolParser(r"<tool_call>\s*", _json_call, r"\s*</tool_call>"),
    "qwen-coder": ToolParser(
        rf"<tool_call>\s*<function={_NAME}>",
        _name_then_tags(r"<parameter=(?P<key>[^>\n]+)>\n?", r"\n?</parameter>", "</function>"),
        r"\s*</function>\s*</tool_call>",
    ),
    "glm": ToolParser(
        rf"<tool_call>{_NAME}",
        _name_then_tags(r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>", "</arg_value>", "</tool_call>"),
        r"\s*</tool_call>",
    ),
    "llama": ToolParser(r'\A\s*(?:<\|python_tag\|>\s*)?(?=\{\s*"(?:name|type)")', _json_call, r"\s*\Z"),
    "mistral": ToolParser(rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\](?P<id>\w*))?\[ARGS\]\s*", _name_then_json, ""),
    "mistral-nemo": ToolParser(r"\[TOOL_CALLS\]\s*", _json_calls, ""),
    "deepseek-v3": ToolParser(
        rf"{_DEEPSEEK_OPENING}function{_deepseek('sep')}{_NAME}\s*```json\s*",
        _name_then_json,
        rf"\s*```{_DEEPSEEK_CLOSING}",
    ),
    "deepseek-v3.1": ToolParser(
        rf"{_DEEPSEEK_OPENING}{_NAME}{_deepseek('sep')}\s*", _name_then_json, _DEEPSEEK_CLOSING
    ),
    "deepseek-v3.2": _invoke_parser(r"\w*calls", "\uff5cDSML\uff5c ?", ' string="(?P<quoted>true|false)"'),
    "minimax": _invoke_parser("minimax:tool_call"),
    "kimi": ToolParser(
        r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*"
        rf"(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>\s*",
        _name_then_json,
        r"\s*<\|tool_call_end\|>\s*(?:<\|tool_calls_section_end\|>)?",
    ),
    "harmony": ToolParser(
        rf"(?:\A|<\|start\|>assistant){_HARMONY_CHANNEL} ?to=(?:functions\.)?{_NAME} ?{_HARMONY_CHANNEL}"
        r" ?(?:<\|constrain\|>)?\w*<\|message\|>\s*",
        _name_then_json,
        r"\s*(?:<\|call\|>|<\|end\|>|\Z)",
    ),
    "olmo": ToolParser("<function_calls>", _keyword_calls, r"\s*</function_calls>"),
    "gemma": ToolParser(rf"<\|tool_call>call:{_NAME}", _name_then_gemma_object, r"<tool_call\|>"),
}

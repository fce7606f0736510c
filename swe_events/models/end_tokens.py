"""Find the tokens with which a chat template ends the model's turn.

A model's configs often omit some: a base model's, after fine-tuning on chats, or the token that follows a tool call.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

Message = dict[str, Any]

_LAST_WORDS = "probe ending"
_NEXT_WORDS = "probe sequel"
_THOUGHT = "probe thought"
_CALL_ID = "probe0000"
_QUESTION = {"role": "user", "content": "probe question"}
_ANSWER = {"role": "assistant", "content": _LAST_WORDS}
_FUNCTION = {"name": "probe_function", "arguments": {"probe_key": _LAST_WORDS}}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": _FUNCTION}],
}
_NEXT_QUESTION = {"role": "user", "content": _NEXT_WORDS}
_RESULT = {"role": "tool", "content": _NEXT_WORDS, "tool_call_id": _CALL_ID, "name": _FUNCTION["name"]}


def any_of(texts: Collection[str]) -> re.Pattern[str]:
    """A pattern that matches any of `texts`, longest first. With no texts it never matches."""
    return re.compile("|".join(re.escape(text) for text in sorted(texts, key=len, reverse=True) if text) or "(?!)")


def template_ends(render: Callable[[list[Message]], str], added: Collection[str], known: Collection[str]) -> set[str]:
    """The tokens that end an answer or a tool call where none of the `known` end tokens does.

    `render` applies the template with no prompt for a next turn, and `added` has the tokenizer's added tokens.
    """
    token = any_of([text for text in added if text.strip()])

    def written(*messages: Message) -> str:
        try:
            return render([_QUESTION, *messages])
        except Exception:  # A chat template may raise anything, and many take no tool calls.
            return ""

    def after(*messages: Message) -> str:
        """What the template writes after the reply's last words, up to the next message's."""
        return written(*messages).partition(_LAST_WORDS)[2].partition(_NEXT_WORDS)[0]

    def leading(text: str) -> list[str]:
        """The added tokens with which `text` starts."""
        found = token.match(text.lstrip())
        return [found[0], *leading(text.lstrip()[found.end() :])] if found else []

    # Most templates close each turn. The rest, such as GLM's, end it by opening the next.
    closing = leading(after(_ANSWER))
    between = leading(after(_ANSWER, _NEXT_QUESTION))
    # A token that also ends the reasoning ends only a part of the turn.
    inside = written(_ANSWER | {"reasoning_content": _THOUGHT}).partition(_THOUGHT)[2].partition(_LAST_WORDS)[0]
    candidates = [text for text in closing or between if text not in inside]
    is_ended = any(text in known and text in between for text in candidates)
    ends = set() if is_ended else set(candidates[:1])

    call_tail = after(_CALL).rstrip()
    if call_tail and not any_of([*known, *ends]).search(call_tail):
        if closing:
            ends.update(found[0] for found in token.finditer(call_tail) if found.end() == len(call_tail))
        else:
            ends.update(leading(after(_CALL, _RESULT).removeprefix(call_tail))[:1])
    return ends

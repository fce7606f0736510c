"""The types of a conversation as a harness sees it: text messages and tool calls, without tokens.

A harness is an external agent program that calls the model through our proxy.
"""

from dataclasses import dataclass, field
from typing import Any

Tool = dict[str, Any]
"""A tool's description, in OpenAI's function-calling format."""


@dataclass(frozen=True)
class Call:
    """A tool call. Equality ignores `id`."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class ChatMessage:
    """One message of a conversation. An assistant's may also have reasoning and tool calls."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str = ""
    """In a tool's message, the id of the call that it answers."""

    def repeats(self, reply: "ChatMessage") -> bool:
        """Whether this message, from a harness's history, is the same as the model's earlier `reply`.

        Surrounding whitespace and tool-call ids are ignored, since harnesses often change them.
        """
        return (
            self.role == reply.role
            and self.content.strip() == reply.content.strip()
            and self.reasoning.strip() == reply.reasoning.strip()
            and self.calls == reply.calls
        )


@dataclass(frozen=True)
class Chat:
    """A request for the next reply: the messages so far, and the tools on offer."""

    messages: list[ChatMessage]
    tools: list[Tool] = field(default_factory=list)
    thinking: bool | None = None
    """The chat template's `enable_thinking` option. None leaves it unset."""
    options: dict[str, Any] = field(default_factory=dict)
    """The chat template's other variables, such as `reasoning_effort`."""


class Refusal(Exception):
    """A request that the proxy will not serve. `code` and `status` are the ones that OpenAI's clients know."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code = code
        self.status = status

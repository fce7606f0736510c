"""The chat APIs that the proxy serves. Each only translates its wire format: sampling and recording are shared."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

import orjson
from pydantic import BeforeValidator
from starlette.responses import Response

from swe_events.rollout.proxy.chat import Chat, Refusal
from swe_events.rollout.proxy.limits import Reply

CHAT_APIS = {
    "chat/completions": "swe_events.rollout.proxy.apis.chat_completions:API",
    "responses": "swe_events.rollout.proxy.apis.responses:API",
    "messages": "swe_events.rollout.proxy.apis.messages:API",
}
"""Each API, by its path under an episode's base URL."""


@dataclass(frozen=True)
class Stream:
    """How to write a reply as server-sent events. The reply is sent once it is whole, and keep-alives until then."""

    opening: bytes
    keep_alive: Callable[[], bytes]
    reply: Callable[[Reply], Iterable[bytes]]
    error: Callable[[Refusal], bytes]


@dataclass(frozen=True)
class ChatRequest:
    """An agent program's request for the next reply, in a form that is the same for every API."""

    chat: Chat
    respond: Callable[[Reply], Response] | Stream
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Requested sampling options, such as `temperature`. Ignored, with a warning if they differ from the run's."""


@dataclass(frozen=True)
class ChatApi:
    """One wire format: how to read a request, and how to write an error."""

    read_request: Callable[[bytes], ChatRequest]
    """Parses a body. Raises `Refusal`, or pydantic's `ValidationError`, if it cannot be served."""
    error_body: Callable[[Refusal], Any]


def server_event(data: Mapping[str, Any]) -> bytes:
    """A server-sent event, which is named by its `type` if it has one."""
    name = f"event: {data['type']}\n".encode() if "type" in data else b""
    return name + b"data: " + orjson.dumps(data) + b"\n\n"


def function_tool(name: str, description: str | None, parameters: Mapping[str, Any] | None) -> dict[str, Any]:
    """A tool in the form that chat templates take."""
    function = {"name": name, "description": description or "", "parameters": parameters or {"type": "object"}}
    return {"type": "function", "function": function}


def unsupported(option: str) -> Refusal:
    reason = "a request gets one reply, sampled freely so that it can be trained on"
    return Refusal(f"{option} is not supported, since {reason}; leave it out", "unsupported_parameter")


def text_of(content: Any) -> Any:
    """Join a message's list of text parts. Anything but a list is returned as it is."""
    if not isinstance(content, list):
        return content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("the model takes only text")
    return "\n".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(text_of)]
"""A field that is given as text, or as a list of text parts."""

"""The wire format of OpenAI's chat completions: parse a request, and write a reply as JSON or as a stream."""

import secrets
import time
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, Field, field_validator
from starlette.responses import JSONResponse

from swe_events.rollout.proxy.apis import ChatApi, ChatRequest, Stream, server_event, text_of, unsupported
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal, Tool
from swe_events.rollout.proxy.limits import Reply

# Options that get a request refused, unless they are unset or have one of the listed values.
_REFUSED_UNLESS: dict[str, list[Any]] = {
    "n": [1],
    "logit_bias": [{}],
    "logprobs": [False],
    "tool_choice": ["auto", "none"],
    "response_format": [{"type": "text"}],
    "continue_final_message": [False],
    "ignore_eos": [False],
    **{name: [] for name in ("functions", "regex", "ebnf", "structured_outputs")},
    **{f"guided_{kind}": [] for kind in ("json", "regex", "choice", "grammar")},
}


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _from_json(cls, given: Any) -> Any:
        return orjson.loads(given or "{}") if isinstance(given, str) else given


class _Call(BaseModel):
    id: str = ""
    function: _Function


class WireMessage(BaseModel):
    """A message as JSON holds it."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(text_of)] = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def as_chat_message(self) -> ChatMessage:
        return ChatMessage(
            "system" if self.role == "developer" else self.role,
            self.content or "",
            self.reasoning_content or self.reasoning or "",
            tuple(Call(call.function.name, call.function.arguments, call.id) for call in self.tool_calls or ()),
            self.tool_call_id or "",
        )


class _TemplateOptions(BaseModel, extra="allow"):
    enable_thinking: bool | None = None


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class CompletionRequest(BaseModel, extra="allow"):
    """The body of a chat completions request. Undeclared fields are kept, and `option` reads them."""

    model: str = "policy"
    messages: list[WireMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=32)] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: _TemplateOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, str) else given

    @field_validator("tools")
    @classmethod
    def _are_functions(cls, tools: list[Tool] | None) -> list[Tool] | None:
        if not all(isinstance(tool.get("function"), dict) and "name" in tool["function"] for tool in tools or ()):
            raise ValueError('write each as {"type": "function", "function": {"name": ...}}')
        return tools

    def chat(self) -> Chat:
        """The request's conversation. `tool_choice="none"` leaves the tools out."""
        tools = [] if self.option("tool_choice") == "none" else self.tools or []
        messages = [message.as_chat_message() for message in self.messages]
        given = self.chat_template_kwargs or _TemplateOptions()
        effort = self.option("reasoning_effort")
        options = {} if effort is None else {"reasoning_effort": effort}
        return Chat(messages, tools, given.enable_thinking, options | (given.model_extra or {}))

    def option(self, name: str) -> Any:
        """The value of an undeclared field, or None if the request does not set it."""
        return (self.model_extra or {}).get(name)


def read_request(body: bytes) -> ChatRequest:
    """Parse a request's body. Raises `Refusal` if it sets an unsupported option."""
    request = CompletionRequest.model_validate_json(body)
    for name, harmless in _REFUSED_UNLESS.items():
        if request.option(name) not in (None, *harmless):
            raise unsupported(name)
    envelope = _envelope(request, "chat.completion.chunk")
    # An empty chunk, as some clients' idle timers do not count a comment.
    keep_alive = partial(server_event, envelope | {"choices": [{"index": 0, "delta": {}, "finish_reason": None}]})
    chunks = partial(_completion_stream, request, envelope)
    stream = Stream(b"", keep_alive, chunks, lambda refusal: server_event(error_body(refusal)))
    return ChatRequest(
        request.chat(),
        stream if request.stream else lambda reply: JSONResponse(_completion(request, reply)),
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=request.stop or [],
        sampling=request.model_extra or {},
    )


def error_body(refusal: Refusal) -> dict[str, Any]:
    error = {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}
    return {"error": error}


API = ChatApi(read_request, error_body)


def _completion(request: CompletionRequest, reply: Reply) -> dict[str, Any]:
    """The reply as a `chat.completion` object."""
    choice = {
        "index": 0,
        "message": wire_message(reply.message),
        "logprobs": None,
        "finish_reason": _finish_reason(reply),
    }
    return _envelope(request, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def _completion_stream(request: CompletionRequest, envelope: dict[str, Any], reply: Reply) -> Iterator[bytes]:
    message = wire_message(reply.message)
    calls = message.pop("tool_calls", ())
    deltas = [{key: value} for key, value in message.items() if value]
    deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(calls)]
    choices: list[dict[str, Any]] = [{"delta": delta, "finish_reason": None} for delta in deltas]
    choices.append({"delta": {}, "finish_reason": _finish_reason(reply)})
    chunks: list[dict[str, Any]] = [{"choices": [{"index": 0} | choice]} for choice in choices]
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": _usage(reply)})
    for chunk in chunks:
        yield server_event(envelope | chunk)
    yield b"data: [DONE]\n\n"


def _envelope(request: CompletionRequest, kind: str) -> dict[str, Any]:
    name = f"chatcmpl-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": request.model}


def wire_message(message: ChatMessage) -> dict[str, Any]:
    """The message as JSON data."""
    wire: dict[str, Any] = {"role": message.role}
    if message.role == "tool":
        wire["tool_call_id"] = message.call_id
    if message.reasoning:
        wire["reasoning_content"] = message.reasoning
    wire["content"] = message.content or (None if message.calls else "")
    for call in message.calls:
        function = {"name": call.name, "arguments": orjson.dumps(call.arguments).decode()}
        wire.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return wire


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.message.calls and reply.finish_reason == "stop" else reply.finish_reason


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.sampled_tokens,
        "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
    }

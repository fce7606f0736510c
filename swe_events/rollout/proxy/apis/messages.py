"""The wire format of Anthropic's Messages API: parse a request, and write a reply as JSON or as a stream."""

import secrets
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, Field
from starlette.responses import JSONResponse

from swe_events.rollout.proxy.apis import ChatApi, ChatRequest, Stream, Text, function_tool, server_event, unsupported
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.limits import CONTEXT_EXCEEDED, Reply

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
_SIGNATURE = "unsigned"
"""Clients want one on each thinking block, and send it back."""


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Block(BaseModel):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = {}
    tool_use_id: str = ""
    content: Text = ""


class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[_Block], BeforeValidator(_as_blocks)]

    def as_chat_messages(self) -> Iterator[ChatMessage]:
        """A user's message holds the results of tools, each of which is a message of its own to a chat template."""
        text = "\n".join(block.text for block in self._blocks("text"))
        if self.role == "assistant":
            reasoning = "\n".join(block.thinking for block in self._blocks("thinking"))
            calls = tuple(Call(block.name, block.input, block.id) for block in self._blocks("tool_use"))
            yield ChatMessage("assistant", text, reasoning, calls)
            return
        results = self._blocks("tool_result")
        yield from (ChatMessage("tool", block.content, call_id=block.tool_use_id) for block in results)
        if text or not results:
            yield ChatMessage("user", text)

    def _blocks(self, kind: str) -> list[_Block]:
        return [block for block in self.content if block.type == kind]


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    """None for a tool that Anthropic's servers would run, which is left out."""


class _Choice(BaseModel):
    type: str


class MessagesRequest(BaseModel, extra="allow"):
    """The body of a Messages request, or of one to count its tokens."""

    model: str = "policy"
    system: Text | None = None
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] | None = None
    tool_choice: _Choice | None = None
    thinking: _Choice | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=32)] | None = None
    stream: bool | None = None
    output_config: dict[str, Any] | None = None

    def chat(self) -> Chat:
        """The request's conversation. Raises `Refusal` if the reply would be constrained."""
        choice = self.tool_choice.type if self.tool_choice else "auto"
        if choice not in ("auto", "none"):
            raise unsupported("tool_choice")
        if (self.output_config or {}).get("format"):
            raise unsupported("output_config.format")
        if self.messages[-1].role == "assistant":
            raise unsupported("a last message of the assistant")
        messages = [ChatMessage("system", self.system)] if self.system else []
        messages += [part for message in self.messages for part in message.as_chat_messages()]
        offered = [tool for tool in self.tools or () if tool.input_schema is not None and choice == "auto"]
        tools = [function_tool(tool.name, tool.description, tool.input_schema) for tool in offered]
        return Chat(messages, tools, self.thinking.type != "disabled" if self.thinking else None)


def read_request(body: bytes) -> ChatRequest:
    request = MessagesRequest.model_validate_json(body)
    empty: dict[str, Any] = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
    empty |= {"model": request.model, "content": [], "stop_reason": None, "stop_sequence": None}
    opening = server_event({"type": "message_start", "message": empty | {"usage": _usage(None)}})
    ping = partial(server_event, {"type": "ping"})
    stream = Stream(opening, ping, _events, lambda refusal: server_event(error_body(refusal)))

    def respond(reply: Reply) -> JSONResponse:
        return JSONResponse(empty | {"content": _blocks(reply.message), "usage": _usage(reply)} | _ending(reply))

    return ChatRequest(
        request.chat(),
        stream if request.stream else respond,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences or [],
        sampling=request.model_extra or {},
    )


def error_body(refusal: Refusal) -> dict[str, Any]:
    # Clients know this error by its first words.
    message = f"prompt is too long: {refusal}" if refusal.code == CONTEXT_EXCEEDED else str(refusal)
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


API = ChatApi(read_request, error_body)


def _blocks(message: ChatMessage) -> list[dict[str, Any]]:
    blocks: list[dict[str, Any]] = []
    if message.reasoning:
        blocks.append({"type": "thinking", "thinking": message.reasoning, "signature": _SIGNATURE})
    if message.content:
        blocks.append({"type": "text", "text": message.content})
    return blocks + [{"type": "tool_use", "id": c.id, "name": c.name, "input": c.arguments} for c in message.calls]


def _events(reply: Reply) -> Iterator[bytes]:
    for index, block in enumerate(_blocks(reply.message)):
        kind = block["type"]
        if kind == "tool_use":
            empty: dict[str, Any] = block | {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}]
        else:
            empty = block | {kind: ""}
            deltas = [{"type": f"{kind}_delta", kind: block[kind]}]
            deltas += [{"type": "signature_delta", "signature": _SIGNATURE}] if kind == "thinking" else []
        yield server_event({"type": "content_block_start", "index": index, "content_block": empty})
        yield from (server_event({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
        yield server_event({"type": "content_block_stop", "index": index})
    yield server_event({"type": "message_delta", "delta": _ending(reply), "usage": _usage(reply)})
    yield server_event({"type": "message_stop"})


def _ending(reply: Reply) -> dict[str, str | None]:
    if reply.stop_string:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    if reply.finish_reason == "length":
        return {"stop_reason": "max_tokens", "stop_sequence": None}
    return {"stop_reason": "tool_use" if reply.message.calls else "end_turn", "stop_sequence": None}


def _usage(reply: Reply | None) -> dict[str, int]:
    return {"input_tokens": reply.prompt_tokens if reply else 0, "output_tokens": reply.sampled_tokens if reply else 0}

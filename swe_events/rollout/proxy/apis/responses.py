"""The wire format of OpenAI's Responses API: parse a request, and write a reply as JSON or as a stream.

Nothing is stored between requests, so a client sends the whole conversation each time, as Codex does.
"""

import base64
import itertools
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, Field, Json
from starlette.responses import JSONResponse

from swe_events.rollout.proxy.apis import ChatApi, ChatRequest, Stream, Text, function_tool, server_event, unsupported
from swe_events.rollout.proxy.apis.chat_completions import error_body
from swe_events.rollout.proxy.chat import Call, Chat, ChatMessage, Refusal, Tool
from swe_events.rollout.proxy.limits import Reply

_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""The parameters that the model is shown for a custom tool, which takes free text."""
_OUR_REASONING = "plain:"
"""Starts the `encrypted_content` of a reasoning item, which is all that some clients send back."""


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Item(BaseModel):
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Text | None = None
    encrypted_content: str | None = None
    call_id: str = ""
    name: str = ""
    arguments: Json[dict[str, Any]] | Literal[""] = ""
    input: str = ""
    output: Text = ""

    def reasoning(self) -> str:
        if self.content or not (self.encrypted_content or "").startswith(_OUR_REASONING):
            return self.content or ""
        try:
            return base64.b64decode((self.encrypted_content or "").removeprefix(_OUR_REASONING)).decode()
        except ValueError as error:
            raise Refusal("a reasoning item's encrypted_content is damaged") from error


class _Tool(BaseModel):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    tools: list["_Tool"] = []
    """The members of a namespace."""


class ResponsesRequest(BaseModel, extra="allow"):
    """The body of a Responses request. Undeclared fields are kept."""

    model: str = "policy"
    instructions: str | None = None
    input: Annotated[list[_Item], BeforeValidator(_as_items), Field(min_length=1)]
    tools: list[_Tool] | None = None
    tool_choice: Any = None
    reasoning: dict[str, Any] | None = None
    text: dict[str, Any] | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    stream: bool | None = None

    def chat(self) -> Chat:
        """The request's conversation. Raises `Refusal` if it is not whole, or the reply would be constrained."""
        for option in ("previous_response_id", "conversation", "background"):
            if (self.model_extra or {}).get(option):
                raise Refusal(f"{option} is not supported; send the whole conversation", "unsupported_parameter")
        if self.tool_choice not in (None, "auto", "none"):
            raise unsupported("tool_choice")
        if (self.text or {}).get("format") not in (None, {"type": "text"}):
            raise unsupported("text.format")
        effort = (self.reasoning or {}).get("effort")
        return Chat(self._messages(), self._tools(), options={"reasoning_effort": effort} if effort else {})

    def callable_tools(self) -> Iterator[tuple[_Tool, str | None]]:
        """The tools that the client runs, each with its namespace. Those that OpenAI would run are left out."""
        for tool in self.tools or ():
            members = [(member, tool.name) for member in tool.tools] if tool.type == "namespace" else [(tool, None)]
            yield from ((each, namespace) for each, namespace in members if each.type in ("function", "custom"))

    def _tools(self) -> list[Tool]:
        return [
            function_tool(tool.name, tool.description, _ONE_TEXT if tool.type == "custom" else tool.parameters)
            for tool, _ in self.callable_tools()
            if self.tool_choice != "none"
        ]

    def _messages(self) -> list[ChatMessage]:
        """Join each reply's items into one message. Many templates take a system message only as the first."""
        messages = [ChatMessage("system", self.instructions)] if self.instructions else []
        for item in self.input:
            if item.type.endswith("_output"):
                messages.append(ChatMessage("tool", item.output, call_id=item.call_id))
            elif item.type != "message" or item.role == "assistant":
                continues = messages and messages[-1].role == "assistant"
                messages.append(_with_item(messages.pop() if continues else ChatMessage("assistant"), item))
            elif item.role == "user" or any(message.role != "system" for message in messages):
                messages.append(ChatMessage("user", item.content or ""))
            else:
                parts = [*(message.content for message in messages), item.content or ""]
                messages = [ChatMessage("system", "\n\n".join(parts))]
        return messages


def _with_item(reply: ChatMessage, item: _Item) -> ChatMessage:
    if item.type == "reasoning":
        return replace(reply, reasoning=reply.reasoning + item.reasoning())
    if item.type == "message":
        return replace(reply, content=reply.content + (item.content or ""))
    arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments or {}
    return replace(reply, calls=(*reply.calls, Call(item.name, arguments, item.call_id)))


class _Writer:
    """Writes the response to one request."""

    def __init__(self, request: ResponsesRequest) -> None:
        self._tools = {tool.name: (tool, namespace) for tool, namespace in request.callable_tools()}
        self._numbers = itertools.count()
        self._unfinished: dict[str, Any] = {
            **{"id": f"resp_{secrets.token_hex(12)}", "object": "response", "created_at": int(time.time())},
            **{"model": request.model, "status": "in_progress", "output": [], "tools": []},
            **{"tool_choice": "auto", "parallel_tool_calls": True},
        }

    def response(self, reply: Reply) -> dict[str, Any]:
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        }
        response = self._unfinished | {
            "status": "completed",
            "output": list(self._items(reply.message)),
            "usage": usage,
        }
        if reply.finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response

    def stream(self) -> Stream:
        def failed(refusal: Refusal) -> bytes:
            error = {"code": refusal.code, "message": str(refusal)}
            return self._event("failed", response=self._unfinished | {"status": "failed", "error": error})

        opening = self._event("created", response=self._unfinished)
        return Stream(opening, lambda: self._event("in_progress", response=self._unfinished), self._events, failed)

    def _items(self, message: ChatMessage) -> Iterator[dict[str, Any]]:
        def item(prefix: str, kind: str, **fields: Any) -> dict[str, Any]:
            return {"id": f"{prefix}_{secrets.token_hex(12)}", "type": kind, "status": "completed", **fields}

        if message.reasoning:
            content = [{"type": "reasoning_text", "text": message.reasoning}]
            encoded = _OUR_REASONING + base64.b64encode(message.reasoning.encode()).decode()
            yield item("rs", "reasoning", summary=[], content=content, encrypted_content=encoded)
        if message.content or not message.calls:
            text = {"type": "output_text", "text": message.content, "annotations": []}
            yield item("msg", "message", role="assistant", content=[text])
        for call in message.calls:
            tool, namespace = self._tools.get(call.name, (None, None))
            named = {"call_id": call.id, "name": call.name} | ({"namespace": namespace} if namespace else {})
            if tool and tool.type == "custom":
                yield item("ctc", "custom_tool_call", **named, input=str(call.arguments.get("input", "")))
            else:
                yield item("fc", "function_call", **named, arguments=orjson.dumps(call.arguments).decode())

    def _events(self, reply: Reply) -> Iterator[bytes]:
        response = self.response(reply)
        for index, item in enumerate(response["output"]):
            place = {"item_id": item["id"], "output_index": index}
            emptied = {key: type(item[key])() for key in ("content", "arguments", "input") if key in item}
            yield self._event("output_item.added", output_index=index, item=item | emptied | {"status": "in_progress"})
            for part in item.get("content", ()):
                in_part = place | {"content_index": 0}
                yield self._event("content_part.added", **in_part, part=part | {"text": ""})
                yield self._event(f"{part['type']}.delta", **in_part, delta=part["text"], logprobs=[])
                yield self._event(f"{part['type']}.done", **in_part, text=part["text"], logprobs=[])
                yield self._event("content_part.done", **in_part, part=part)
            for key in item.keys() & {"arguments", "input"}:
                yield self._event(f"{item['type']}_{key}.delta", **place, delta=item[key])
                yield self._event(f"{item['type']}_{key}.done", **place, name=item["name"], **{key: item[key]})
            yield self._event("output_item.done", output_index=index, item=item)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: Any) -> bytes:
        return server_event({"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields})


def read_request(body: bytes) -> ChatRequest:
    request = ResponsesRequest.model_validate_json(body)
    writer = _Writer(request)
    return ChatRequest(
        request.chat(),
        writer.stream() if request.stream else lambda reply: JSONResponse(writer.response(reply)),
        max_tokens=request.max_output_tokens,
        sampling=request.model_extra or {},
    )


API = ChatApi(read_request, error_body)

"""A model behind an OpenAI-compatible address. It gives text and no token ids, so it can be evaluated, not trained."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx
from pydantic import BaseModel, Field, ValidationError

from swe_events.config import Config
from swe_events.config.agent_settings import AgentConfig
from swe_events.config.settings import SamplingConfig
from swe_events.engines.errors import EngineRefused
from swe_events.errors import RunError, first_problem, one_line
from swe_events.events import Sampling
from swe_events.retry import Retry
from swe_events.rollout.proxy.apis.chat_completions import WireMessage, wire_message
from swe_events.rollout.proxy.chat import Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.limits import CONTEXT_EXCEEDED, LimitedSession, Reply

_CONCURRENT_REQUESTS = 64
_RETRY_FOR_S = 60
_MAX_STOP_STRINGS = 4
"""OpenAI takes no more. The caller cuts the text at the others."""


class _Choice(BaseModel):
    message: WireMessage | None = None
    text: str = ""
    finish_reason: str | None = None


class _Usage(BaseModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0


class _Answer(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


class ServedModel:
    """A client for one model's `chat/completions` and `completions` routes."""

    def __init__(self, http: httpx.AsyncClient, name: str) -> None:
        self.name = name
        self._http = http
        self._slots = anyio.Semaphore(_CONCURRENT_REQUESTS)

    async def chat(self, chat: Chat, sampling: Sampling, limit: int, stop: Sequence[str]) -> Reply:
        body: dict[str, Any] = {"messages": [wire_message(message) for message in chat.messages]}
        if chat.tools:
            body["tools"] = chat.tools
        options = chat.options | ({} if chat.thinking is None else {"enable_thinking": chat.thinking})
        if options:
            body["chat_template_kwargs"] = options
        return await self._sample("chat/completions", body, sampling, limit, stop)

    async def complete(self, prompt: str, sampling: Sampling, stop: Sequence[str]) -> Reply:
        return await self._sample("completions", {"prompt": prompt}, sampling, sampling.max_new_tokens, stop)

    async def _sample(
        self, route: str, body: dict[str, Any], sampling: Sampling, limit: int, stop: Sequence[str]
    ) -> Reply:
        """Raises `EngineRefused` if the server refuses this request, and `RunError` if it would refuse any."""
        body = body | {"model": self.name, "max_tokens": limit}
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        if sampling.top_k != SamplingConfig().top_k:  # OpenAI has no top-k, and our default cuts next to nothing.
            body["top_k"] = sampling.top_k
        if stop:
            body["stop"] = list(stop[:_MAX_STOP_STRINGS])
        async with self._slots:
            response = await _request(self._http, "POST", route, body)
        try:
            answer = _Answer.model_validate_json(response.content)
        except ValidationError as error:
            raise EngineRefused(f"{response.url} gave an unreadable reply ({first_problem(error)})") from error
        choice = answer.choices[0]
        usage = answer.usage or _Usage()
        message = choice.message.as_chat_message() if choice.message else ChatMessage("assistant", choice.text)
        finish_reason = "length" if choice.finish_reason == "length" else "stop"
        return Reply(message, finish_reason, usage.prompt_tokens, usage.completion_tokens)


class ServedSession(LimitedSession):
    """An episode whose requests go to a `ServedModel`. The server reads the tool calls, and nothing is compacted."""

    def __init__(self, model: ServedModel, settings: AgentConfig, sampling: Sampling) -> None:
        super().__init__(settings, sampling)
        self._model = model

    async def count_tokens(self, chat: Chat) -> int:
        return (await self._reply_aside(chat, 1, ())).prompt_tokens

    @property
    def separates_reasoning(self) -> bool:
        return False

    def opens_a_call(self, content: str) -> bool:
        return False

    async def _take_turn(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        reply = await self._reply_aside(chat, limit, stop)
        self._prompt_tokens = reply.prompt_tokens - sum(turn.sampled_tokens for turn in self.turns)
        self._prompt_tokens = max(0, self._prompt_tokens)
        self._note_turn("reply", chat.messages, reply, segment=0)
        return reply

    async def _reply_aside(self, chat: Chat, limit: int, stop: Sequence[str]) -> Reply:
        try:
            return await self._model.chat(chat, self.sampling, limit, stop)
        except EngineRefused as error:
            if not self.turns:
                raise
            # The server took the earlier turns, so the policy's own replies caused this, most likely by their length.
            raise Refusal(str(error), CONTEXT_EXCEEDED) from error


@asynccontextmanager
async def open_served_model(url: str, name: str | None, config: Config) -> AsyncIterator[ServedModel]:
    """Connect to the server, with `OPENAI_API_KEY` if that is set. Without a `name`, it must serve just one model."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
        raise RunError("write the address as http://host:port/v1, and give any key as OPENAI_API_KEY")
    base_url = url if parts.path.strip("/") else f"{url.rstrip('/')}/v1"
    key = os.environ.get("OPENAI_API_KEY")
    headers = {"authorization": f"Bearer {key}"} if key else {}
    timeout = httpx.Timeout(config.engine.timeout_s, connect=10)
    async with httpx.AsyncClient(base_url=base_url, headers=headers, timeout=timeout) as http:
        try:
            await http.get("models")  # Fail at once on a wrong address. Later errors are retried.
        except httpx.TransportError as error:
            raise RunError(f"{base_url} does not answer ({one_line(error)}); check the address") from error
        yield ServedModel(http, name or await _only_model(http))


class _Listed(BaseModel):
    id: str


class _Models(BaseModel):
    data: list[_Listed]


async def _only_model(http: httpx.AsyncClient) -> str:
    response = await _request(http, "GET", "models")
    try:
        names = [model.id for model in _Models.model_validate_json(response.content).data]
    except ValidationError as error:
        raise RunError(f"{response.url} lists no models; check the address, or name one with --model") from error
    if len(names) != 1:
        raise RunError(f"{http.base_url} serves {len(names)} models; name one with --model: {', '.join(names[:10])}")
    return names[0]


async def _request(http: httpx.AsyncClient, method: str, route: str, body: Any = None) -> httpx.Response:
    async def attempt() -> httpx.Response:
        response = await http.request(method, route, json=body)
        if response.is_server_error or response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            response.raise_for_status()
        return response

    try:
        response = await Retry(httpx.HTTPError, timeout_s=_RETRY_FOR_S).call_async(attempt)
    except httpx.HTTPError as error:
        raise RunError(f"{http.base_url} has failed for {_RETRY_FOR_S} s ({one_line(error)})") from error
    problem = f"{response.url} answered {response.status_code}: {response.text[:300]}"
    if response.status_code in (httpx.codes.BAD_REQUEST, httpx.codes.REQUEST_ENTITY_TOO_LARGE):
        raise EngineRefused(problem)
    if not response.is_success:
        raise RunError(f"{problem}; check the address, the model's name and OPENAI_API_KEY")
    return response

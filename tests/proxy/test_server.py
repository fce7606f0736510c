"""The routes, through the official client, on a real engine."""

from contextlib import asynccontextmanager

import anyio
import httpx
import openai
import pytest

from swe_events.engines.pool import open_engine_pool
from swe_events.events import Sampling
from swe_events.rollout.proxy.server import OVERRIDDEN_HEADER, open_proxy
from swe_events.rollout.proxy.session import Session
from swe_events.rollout.proxy.template import ChatTemplate
from tests.harness import served_engine
from tests.talker import bash_call, make_talker

pytestmark = pytest.mark.anyio

SAMPLING = Sampling(temperature=0.8, top_p=0.95, top_k=64, max_new_tokens=20, seed=0)
TOOLS = [{"type": "function", "function": {"name": "bash", "parameters": {"type": "object"}}}]
ASKED = {"model": "any", "messages": [{"role": "user", "content": "Look around."}], "tools": TOOLS}


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    replies = [["Let me see.\n", *bash_call(command)] for command in ("ls", "pwd", "echo 🙂")]
    return make_talker(tmp_path_factory.mktemp("talker"), replies)


@pytest.fixture
async def episode(make_config, talker):
    """Opens a session, and a client with its endpoint and key."""
    async with (
        served_engine(make_config(), talker) as (engine, _),
        open_engine_pool(make_config(f"engine.urls=['{engine.url}']"), talker) as engine_pool,
        open_proxy("127.0.0.1") as proxy,
    ):
        template = ChatTemplate(engine_pool.tokenizer)

        @asynccontextmanager
        async def open_episode(*overrides):
            session = Session(engine_pool, template, make_config(*overrides), SAMPLING, 0)
            with proxy.serving(session) as endpoint:
                place = {"base_url": endpoint.base_url(proxy.origin), "api_key": endpoint.key}
                direct = openai.DefaultAsyncHttpxClient(trust_env=False)
                async with openai.AsyncOpenAI(**place, max_retries=0, http_client=direct) as client:
                    yield session, client

        yield open_episode


async def test_streamed_and_whole_replies_are_the_same_and_both_extend_the_recording(episode):
    async def whole(client, **request):
        return await client.chat.completions.create(**request)

    async def streamed(client, **request):
        async with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
            return await stream.get_final_completion()

    seen = []
    for ask in (whole, streamed):
        async with episode() as (session, client):
            messages, said = list(ASKED["messages"]), []
            for _ in range(6):
                completion = await ask(client, **ASKED | {"messages": messages})
                [choice], [call] = completion.choices, completion.choices[0].message.tool_calls
                messages += [choice.message.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "ok"}]
                said.append((choice.finish_reason, choice.message.content, call.function.arguments))
        [segment], _ = session.recording.segments()
        assert completion.usage.total_tokens == len(segment.token_ids)
        seen.append((said, segment))
    assert seen[0] == seen[1]
    assert {each[:2] for each in said} == {("tool_calls", "Let me see.")} and len(set(said)) > 1


async def test_key_opens_its_own_episode_only_and_only_while_it_lasts(episode):
    async with episode() as (_, mine), episode() as (other, theirs):
        assert [model.id async for model in mine.models.list()] == ["policy"]
        for key in (mine.api_key, "wrong"):
            with pytest.raises(openai.AuthenticationError):
                await theirs.with_options(api_key=key).chat.completions.create(**ASKED)
        assert not other.turns
    async with httpx.AsyncClient(trust_env=False, headers=mine.auth_headers) as http:
        assert (await http.post(f"{mine.base_url}chat/completions", json=ASKED)).status_code == 401


async def test_options_that_would_change_the_distribution_are_overridden_and_named(episode):
    options = {"temperature": 0, "top_p": 0.1, "seed": 5, "frequency_penalty": 2, "presence_penalty": 0}
    recorded = []
    for extra in ({}, options):
        async with episode() as (session, client):
            response = await client.chat.completions.with_raw_response.create(**ASKED, **extra)
        recorded.append(session.recording.segments()[0])
    assert recorded[0] == recorded[1]
    assert response.headers[OVERRIDDEN_HEADER] == "frequency_penalty, seed, temperature, top_p"


async def test_bad_requests_are_refused_by_name_and_record_nothing(episode):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    cases = {
        "n is not": {"n": 2},
        "logit_bias": {"logit_bias": {"5": 100}},
        "tool_choice": {"tool_choice": "required"},
        "response_format": {"response_format": {"type": "json_object"}},
        "guided_regex": {"extra_body": {"guided_regex": "a+"}},
        "only text": {"messages": picture},
        "messages: ": {"messages": []},
        "max_tokens": {"max_tokens": 0},
        "tools: write each": {"tools": [{"name": "bash"}]},
        "maximum context length": {"messages": [{"role": "user", "content": "a" * 9000}]},
    }
    async with episode() as (session, client):
        for complaint, change in cases.items():
            with pytest.raises(openai.BadRequestError, match=complaint):
                await client.chat.completions.create(**ASKED | change)
        async with httpx.AsyncClient(
            base_url=str(client.base_url), trust_env=False, headers=client.auth_headers
        ) as http:
            for body in (b"", b"\xff", b"[]", b'{"tools": ' + b"[" * 100_000):
                assert (await http.post("chat/completions", content=body)).status_code == 400
        with pytest.raises(openai.NotFoundError, match="only chat/completions"):
            await client.embeddings.create(model="any", input="Hello")
    assert not session.turns


async def test_harness_may_ask_for_fewer_tokens_and_not_for_more_turns_even_at_once(episode):
    outcomes = []

    async def ask():
        try:
            outcomes.append((await client.chat.completions.create(**ASKED, max_tokens=2)).choices[0].finish_reason)
        except openai.PermissionDeniedError as error:
            outcomes.append(error.code)

    async with episode("agent.max_turns=3") as (session, client):
        async with anyio.create_task_group() as requests:
            for _ in range(3):
                requests.start_soon(ask)
        await ask()
    assert outcomes == ["length"] * 3 + ["episode_over"]
    assert (session.finish_reason, session.costs().sampled_tokens) == ("length", 6)

"""The official SDKs against the proxy, with a reasoning model's template and scripted replies."""

import re
from functools import partial

import anthropic
import anyio
import httpx
import openai
import pytest

from swe_events.rollout.proxy import server
from swe_events.rollout.proxy.chat import Chat, ChatMessage
from swe_events.rollout.proxy.compaction import Compactions
from tests import sdk_clients
from tests.harness import eventually
from tests.scripted import assert_trained_as_sampled, scripted_session
from tests.talker import bash_call

pytestmark = pytest.mark.anyio

SCRIPT = [
    f"<think>\nLook first.\n</think>\n\nI will list.\n{''.join(bash_call('ls'))}\n{''.join(bash_call('pwd'))}",
    "<think>\nSeen.\n</think>\n\nDone.",
]
APIS = ["chat", "responses", "messages"]


@pytest.fixture
async def episode(templates, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.05)
    session, engine_pool = scripted_session(templates("qwen3")[0], SCRIPT)
    async with server.open_proxy("127.0.0.1") as proxy:
        with proxy.serving(session) as endpoint:

            async def converse(api, streams, run=lambda command: f"ran {command}", **options):
                url = (endpoint.root_url if api == "messages" else endpoint.base_url)(proxy.origin)
                loop = partial(getattr(sdk_clients, api), run, streams, base_url=url, api_key=endpoint.key, **options)
                return await anyio.to_thread.run_sync(loop)

            converse.post = partial(post, endpoint.base_url(proxy.origin), endpoint.key)
            yield converse, session, engine_pool


async def post(url, key, path, **body):
    async with httpx.AsyncClient(trust_env=False) as http:
        return await http.post(f"{url}/{path}", json=body, headers={"x-api-key": key})


def slow_down(engine_pool, wait):
    generate = engine_pool.generate

    async def slowly(*arguments):
        await wait()
        return await generate(*arguments)

    engine_pool.generate = slowly


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("api", APIS)
async def test_reasoning_and_parallel_calls_come_back_into_one_segment(episode, api, streams):
    converse, session, engine_pool = episode
    assert await converse(api, streams) == "Done."
    assert len(assert_trained_as_sampled(session, engine_pool)) == 1
    assert re.search("Look first.*ran ls.*ran pwd", engine_pool.prompt_text(), re.DOTALL)


@pytest.mark.parametrize("api", APIS)
async def test_keep_alives_hold_a_stream_open_past_the_clients_timeout(episode, api):
    converse, _, engine_pool = episode
    engine_pool.script = SCRIPT[1:]
    slow_down(engine_pool, partial(anyio.sleep, 3))
    assert await converse(api, True, timeout=2) == "Done."


async def test_reply_that_its_client_gave_up_on_is_not_recorded(episode):
    converse, session, engine_pool = episode
    ended = []

    async def for_ever():
        try:
            await anyio.sleep_forever()
        finally:
            ended.append(True)

    slow_down(engine_pool, for_ever)
    with pytest.raises(openai.APITimeoutError):
        await converse("responses", False, timeout=1)
    await eventually(lambda: ended)
    assert not session.turns


@pytest.mark.parametrize("api", APIS)
async def test_refusal_after_a_stream_has_begun_is_an_error_in_it(episode, api):
    converse, session, engine_pool = episode

    async def end_the_episode():
        await anyio.sleep(0.3)
        session.end()
        await anyio.sleep_forever()

    slow_down(engine_pool, end_the_episode)
    with pytest.raises((openai.APIError, anthropic.APIError, RuntimeError), match=r"is over|response\.completed"):
        await converse(api, True)


async def test_custom_tool_takes_free_text_and_encrypted_reasoning_is_enough(episode):
    converse, session, engine_pool = episode
    engine_pool.script[0] = (
        '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "patch", "arguments": {"input": "a\\nb"}}\n</tool_call>'
    )
    request = {"tools": [{"type": "custom", "name": "patch"}], "input": [sdk_clients.QUESTION]}
    reasoning, call = (await converse.post("responses", **request)).json()["output"]
    assert (call["type"], call["input"]) == ("custom_tool_call", "a\nb")
    result = {"type": "custom_tool_call_output", "call_id": call["call_id"], "output": "ok"}
    request["input"] += [reasoning | {"content": None}, call, result]
    await converse.post("responses", **request)
    assert len(assert_trained_as_sampled(session, engine_pool)) == 1


@pytest.mark.parametrize(
    ("path", "body", "complaint"),
    [
        ("responses", {"input": "a", "previous_response_id": "b"}, "send the whole conversation"),
        ("responses", {"input": "a", "tool_choice": "required"}, "tool_choice is not supported"),
        ("responses", {"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "only text"),
        ("messages", {"messages": [sdk_clients.QUESTION], "tool_choice": {"type": "any"}}, "tool_choice is not"),
        ("messages", {"messages": [{"role": "assistant", "content": "It is"}]}, "last message of the assistant"),
        ("messages", {"messages": [{"role": "user", "content": "word " * 9000}]}, "prompt is too long"),
    ],
)
async def test_what_cannot_be_trained_is_refused_by_name(episode, monkeypatch, path, body, complaint):
    response = await episode[0].post(path, **body)
    assert response.status_code == 400 and complaint in response.json()["error"]["message"]


async def test_request_that_a_rule_names_is_answered_and_left_out_of_the_episode(episode):
    converse, session, engine_pool = episode
    session.untrained = [re.compile("^You write titles")]
    engine_pool.script.insert(0, "A title. The end")
    request = {"system": "You write titles.", "messages": [sdk_clients.QUESTION], "stop_sequences": ["."]}
    title = (await converse.post("messages", **request)).json()
    assert (title["content"][0]["text"], title["stop_sequence"], session.turns) == ("A title", ".", [])
    engine_pool.log.clear()
    await converse("chat", False, run=lambda command: "You write titles")
    assert len(session.turns) == 2 and len(assert_trained_as_sampled(session, engine_pool)) == 1


def test_task_behind_a_made_up_reply_is_never_compacted():
    first = [ChatMessage("user", "Context"), ChatMessage("assistant", "Got it."), ChatMessage("user", "The task")]
    compactions = Compactions()
    compactions.view(Chat(first))
    assert compactions.view(Chat([*first, ChatMessage("assistant", "a"), ChatMessage("user", "b")])).opening == first

"""What every chat API of the proxy must do."""

import httpx
import pytest

from swe_events.rollout.proxy.apis import CHAT_APIS
from swe_events.rollout.proxy.server import open_proxy
from tests.manual import register_example
from tests.scripted import assert_trained_as_sampled, scripted_session

pytestmark = pytest.mark.anyio

REPLY_MESSAGE = {
    "chat/completions": lambda body: body["choices"][0]["message"],
    "responses": lambda body: {"role": "assistant", "content": body["output"][0]["content"][0]["text"]},
    "messages": lambda body: {"role": "assistant", "content": body["content"][0]["text"]},
    "api/chat": lambda body: body["message"],
}
"""Where each API's response holds the message that a client sends back in its next request."""
QUESTION = {"role": "user", "content": "Say something."}


@pytest.fixture(params=[*CHAT_APIS, "api/chat"])
def path(request, monkeypatch):
    if request.param not in CHAT_APIS:
        register_example("A chat API", CHAT_APIS, monkeypatch)
    return request.param


@pytest.fixture
async def episode(path, templates):
    session, engine_pool = scripted_session(templates("chatml")[0], ["First.", "Second."])
    async with open_proxy("127.0.0.1") as proxy, httpx.AsyncClient(trust_env=False) as http:
        with proxy.serving(session) as endpoint:

            async def post(body, key=endpoint.key):
                url = f"{endpoint.base_url(proxy.origin)}/{path}"
                if path == "responses" and "messages" in body:
                    body = {"input": body["messages"]}
                return await http.post(url, json=body, headers={"authorization": f"Bearer {key}"})

            yield post, session, engine_pool


async def test_conversation_is_recorded_as_one_segment_of_the_sampled_tokens(path, episode):
    post, session, engine_pool = episode
    messages = [QUESTION]
    for expected in ("First.", "Second."):
        reply = REPLY_MESSAGE[path]((await post({"messages": messages})).json())
        assert reply["content"] == expected
        messages += [reply, QUESTION]
    segments, _ = session.recording.segments()
    assert len(segments) == 1
    assert_trained_as_sampled(session, engine_pool)


@pytest.mark.parametrize("body", [[], {}, {"messages": []}, {"messages": [{"role": "nobody"}]}])
async def test_malformed_request_is_refused_and_samples_nothing(episode, body):
    post, session, _ = episode
    response = await post(body)
    assert response.status_code == 400 and response.json()["error"] and not session.turns


async def test_wrong_key_is_refused(episode):
    post, session, _ = episode
    response = await post({"messages": [QUESTION]}, key="another")
    assert response.status_code == 401 and "key" in response.text and not session.turns

"""Evaluating a model behind an OpenAI-compatible address. tests/contract does so against real SGLang."""

import json
from contextlib import asynccontextmanager

import anyio.to_thread
import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from swe_events import api
from swe_events.service.http import listen, serve_http
from tests.harness import running

pytestmark = [pytest.mark.anyio, pytest.mark.integration]

TESTS = [{"call": "f(1)", "expect": 2}]
REPOSITORY = {"files": {"calc.py": "def f(x):\n    return x - 1\n"}, "verifier": {"module": "calc"}}
TASKS = [
    {"id": "code", "prompt": "def f(x):\n    return", "tests": TESTS},
    {"id": "chat", "prompt": "Write f.", "tests": TESTS},
    {"id": "refused", "prompt": "Too long.", "tests": TESTS},
    {"id": "agent", "prompt": "Fix it.", "tests": TESTS, "repository": REPOSITORY},
]
FIX = {
    "id": "c1",
    "type": "function",
    "function": {"name": "bash", "arguments": '{"command": "sed -i s/-/+/ calc.py"}'},
}


@asynccontextmanager
async def server(seen):
    async def answer(request):
        if request.headers.get("authorization") != "Bearer key":
            return JSONResponse({"error": "bad key"}, 401)
        if request.method == "GET":
            return JSONResponse({"data": [{"id": "only"}]})
        seen.append(body := await request.json())
        last = body.get("messages", [{}])[-1]
        if len(seen) == 1 or last.get("content") == "Too long.":
            return JSONResponse({"error": "no"}, 429 if len(seen) == 1 else 400)
        message = {"role": "assistant", "content": "```python\ndef f(x):\n    return x + 1\n```"}
        if "tools" in body and last["role"] == "user":
            message = {"role": "assistant", "content": None, "tool_calls": [FIX]}
        return JSONResponse({"choices": [{"message": message} if last else {"text": " x + 1\nmore("}]})

    app = Starlette(routes=[Route("/v1/{route:path}", answer, methods=["GET", "POST"])])
    with listen("127.0.0.1", 0, "") as listener:
        async with running(serve_http, app, listener):
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"


async def test_completions_chats_and_an_agent_are_graded_and_a_refusal_is_no_failure_of_the_model(
    tmp_path, monkeypatch
):
    def evaluate():
        return api.evaluate(url=url, tasks=tmp_path / "tasks.json", settings={"eval.samples": 2})

    (tmp_path / "tasks.json").write_text(json.dumps(TASKS))
    async with server(seen := []) as url:
        monkeypatch.setenv("OPENAI_API_KEY", "wrong")
        with pytest.raises(api.RunError, match=r"answered 401.*OPENAI_API_KEY"):
            await anyio.to_thread.run_sync(evaluate)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        result = await anyio.to_thread.run_sync(evaluate)
    assert (result.tasks, result.ungraded, result.pass_rate, result.greedy_pass_rate) == (3, 1, 1, 1)
    assert {(body["model"], body["temperature"]) for body in seen} == {("only", 0), ("only", 1)}
    assert {body["messages"][-1].get("tool_call_id") for body in seen if "tools" in body} == {None, "c1"}
    with pytest.raises(api.RunError, match="does not answer"):
        evaluate()

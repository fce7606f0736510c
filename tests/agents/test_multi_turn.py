"""The shell agent and harnesses, from a real sandbox and engine to the trainer's log-probs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
import torch
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

from swe_events.config import load_config
from swe_events.config.changes import training_settings
from swe_events.errors import RunError, root_cause
from swe_events.evaluation.single_episode import describe_episode
from swe_events.events import Sampling, VersionSpan, wire
from swe_events.events.episodes import ToolCall
from swe_events.events.repository import Repository, Verifier
from swe_events.events.task import Task
from swe_events.rollout.agents.factory import agent_with_own_engine
from swe_events.rollout.agents.multi_turn import commands_of
from swe_events.rollout.workspace.workspace import Workspace
from swe_events.service.http import listen, serve_http
from swe_events.tasks.sandbox import SandboxError
from swe_events.trainer.packing import pack
from tests.builders import STEP_SETTINGS, assignment
from tests.harness import join, running
from tests.learning import first_gradients, load_learner
from tests.talker import bash_call, limits_of, make_talker

pytestmark = pytest.mark.anyio

EXAMPLES = Path(__file__).parents[2] / "examples"
FIX, SUBMIT = "sed -i s/-/+/ calc.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
REPOSITORY = Repository(files={"calc.py": "def f(x):\n    return x - 1\n"}, verifier=Verifier(module="calc"))
BUG = Task(id="bug", prompt="Fix calc.py.", tests=[{"call": "f(1)", "expect": 2}], repository=REPOSITORY)
PLAIN = Task(id="plain", prompt="Write f.", tests=["assert f() == 1"], solution="x", answer=1, harness={"level": 2})
ASK = """
import json, os, sys, time, urllib.request
def ask():
    body = json.dumps({"messages": [{"role": "user", "content": "Hello"}]}).encode()
    key = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    urllib.request.urlopen(urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, key))
def answer(text):
    open(os.environ["SWE_EVENTS_RESULT"], "w").write(text)
"""


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    replies = [bash_call("cat calc.py"), bash_call(FIX), ["Done."]]
    return make_talker(tmp_path_factory.mktemp("talker"), replies)


async def rollout(config, model, task=BUG, size=8, max_new_tokens=8):
    sampling = Sampling(temperature=1.3, top_p=0.99, top_k=64, max_new_tokens=max_new_tokens, seed=1)
    async with agent_with_own_engine(config, model, 0) as agent:
        events = await agent.attempt(assignment(0, task=task, size=size, sampling=sampling))
    return [wire.decode(event.topic, wire.encode(event)) for event in events]


def commands(trajectory):
    return [next(iter(json.loads(call.arguments).values())) for turn in trajectory.turns for call in turn.tool_calls]


def assert_trains_with_a_ratio_of_one(model, events, within=1e-4):
    episodes = join(events)
    assert [each.trajectory.reward for each in episodes] == [FIX in commands(each.trajectory) for each in episodes]
    assert any(commands(each.trajectory) for each in episodes)
    learner = load_learner(model)
    assert [each.find_error(limits_of(learner)) for each in episodes] == [None] * len(episodes)
    # With rewards that alternate, every episode has an advantage and is scored.
    mixed = [each.model_copy(update={"reward": each.index % 2}) for each in events]
    metrics, _ = learner.step(join(mixed), STEP_SETTINGS, {0: 0})
    print(f"largest log-ratio {metrics.max_log_ratio:.1e}")
    assert metrics.max_log_ratio < within and metrics.grad_norm > 0
    return [each.trajectory for each in episodes]


def harness(make_config, tmp_path, code, *overrides):
    (script := tmp_path / "harness.py").write_text(ASK + code)
    return make_config(f"agent.command={json.dumps([sys.executable, '-S', str(script), '{prompt}'])}", *overrides)


async def test_shell_agent_is_rewarded_for_the_commands_it_sampled(make_config, talker):
    trajectories = assert_trains_with_a_ratio_of_one(talker, await rollout(make_config("agent.max_turns=3"), talker))
    assert {(each.finish_reason, each.turns[-1].content) for each in trajectories} == {
        ("stop", "Done."),
        ("length", ""),
    }
    assert {each.reward for each in trajectories} == {0, 1}
    for each in trajectories:
        assert (len(each.segments), each.costs.turns) == (1, len(each.turns))
        assert each.costs.prompt_tokens + each.costs.sampled_tokens == len(each.segments[0].token_ids)
        assert each.costs.tool_seconds > 0 and ("+    return x + 1" in each.completion) == bool(each.reward)
    reader = next(each for each in trajectories if commands(each)[:1] == ["cat calc.py"])
    assert 'bash {"command":"cat calc.py"}\n--- tool\ndef f(x):\n' in describe_episode(BUG.prompt, reader)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
async def test_compacted_episodes_are_trained_once_a_token_with_their_own_advantage(make_config, tmp_path, family):
    model = make_talker(tmp_path / "model", [bash_call(each) for each in (FIX, "ls", "pwd", "seq 9999")], family)
    settings = ["agent.max_turns=4", "agent.context_tokens=560", "agent.summary_tokens=8", "agent.system_prompt=''"]
    events = await rollout(make_config(*settings, "agent.summary_prompt=Sum up."), model)
    trajectories = assert_trains_with_a_ratio_of_one(model, events)
    assert len({len(each.segments) for each in trajectories}) > 1
    assert max(len(segment.token_ids) for each in trajectories for segment in each.segments) <= 560
    for episode in join(events):
        sampled, turns = pack([episode], [0.25], 10**6).sampled, episode.trajectory.turns
        assert sampled.advantages.tolist() == [0.25] * sum(turn.sampled_tokens for turn in turns)
        assert len(episode.trajectory.segments) == 1 + sum(turn.kind == "summary" for turn in turns)


async def test_episode_weighs_the_same_however_it_is_cut_into_segments(make_config, talker):
    def cut(episode):
        """Each turn as a segment of its own, in which the earlier turns are context."""
        [whole], segments, done = episode.trajectory.segments, [], 0
        places = [place for place, sampled in enumerate(whole.loss_mask) if sampled]
        for count in (turn.sampled_tokens for turn in episode.trajectory.turns):
            fields = {"token_ids": whole.token_ids[: places[done] + count], "log_probs": whole.log_probs[done:][:count]}
            fields |= {"loss_mask": [0] * places[done] + [1] * count}
            segments.append(type(whole)(**fields, versions=[{"version": 0, "start": 0, "end": count}]))
            done += count
        return type(episode)(episode.trajectory.model_copy(update={"segments": segments}), episode.keep_sets)

    episodes, gradients = join(await rollout(make_config("agent.max_turns=3"), talker)), []
    for batch in (episodes, [cut(each) if each.trajectory.reward else each for each in episodes]):
        learner = load_learner(talker)
        learner.step(batch, STEP_SETTINGS.model_copy(update={"max_grad_norm": 1e9}), {0: 0})
        gradients.append(torch.cat([each.flatten() for each in first_gradients(learner).values()]))
    assert max(len(each.trajectory.segments) for each in batch) > 1
    assert (gradients[0] - gradients[1]).norm() < 1e-4 * gradients[0].norm()


async def test_shell_agent_is_told_of_a_reply_that_is_cut_off_or_cannot_be_read(make_config, tmp_path):
    model = make_talker(
        tmp_path / "model", [["<tool_call>", "oops"], bash_call(7), ["So", " on", " and", " so", "..."]]
    )
    *_, trajectory = await rollout(make_config("agent.max_turns=20"), model, size=1, max_new_tokens=4)
    told = {each.content[:22] for turn in trajectory.turns[1:] for each in turn.inputs}
    assert told == {"Your reply was cut off", "Your tool call could n", "[not run: command: Inp"}


def test_command_given_as_a_list_of_arguments_meets_the_rules_too():
    arguments = [{"command": ["bash", "-lc", "git log"]}, {"cmd": "ls", "command": 3}]
    turn = SimpleNamespace(tool_calls=[ToolCall(name="shell", arguments=json.dumps(each)) for each in arguments])
    assert commands_of(SimpleNamespace(turns=[turn])) == ["bash -lc 'git log'", "ls"]


async def test_broken_sandbox_is_a_failure_and_no_reward(make_config, talker, monkeypatch):
    async def broken(*_):
        raise SandboxError("the sandbox was killed from outside")

    monkeypatch.setattr(Workspace, "run", broken)
    trajectories = [each.trajectory for each in join(await rollout(make_config(), talker))]
    outcomes = {(bool(commands(each)), each.reward, each.failure and each.failure.reason) for each in trajectories}
    assert outcomes == {(True, None, "sandbox_error"), (False, 0, None)}


async def test_official_client_with_streaming_and_tools_is_trained_with_a_ratio_of_one(talker):
    events = await rollout(load_config(EXAMPLES / "own-harness/config.toml", ["model.device=cpu"]), talker, size=3)
    assert {len(each.segments) for each in assert_trains_with_a_ratio_of_one(talker, events)} == {1}


@pytest.mark.parametrize("streams", ["whole", "stream"])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_official_sdks_train_through_each_api_with_a_ratio_of_one(make_config, tmp_path, api, streams):
    model = make_talker(tmp_path / "model", [bash_call(FIX), bash_call("ls")], after_tools=["Done."])
    command = [sys.executable, str(Path(__file__).parents[1] / "sdk_clients.py"), api, streams]
    events = await rollout(make_config(f"agent.command={json.dumps(command)}"), model, size=2)
    for each in assert_trains_with_a_ratio_of_one(model, events, within=1e-5):
        assert (len(each.segments), [turn.content for turn in each.turns]) == (1, ["", "Done."])


async def test_groups_are_shared_among_harnesses_by_weight(make_config, tmp_path, talker):
    (script := tmp_path / "harness.py").write_text(
        ASK + "assert os.environ['WHERE'] == os.environ['OPENAI_BASE_URL']\nask()"
    )
    command = json.dumps([sys.executable, str(script)])
    own = f"{{name = 'own', weight = 3, command = {command}, env = ['WHERE={{base_url}}']}}"
    config = make_config(f"agent.harnesses=[{{name = 'built-in'}}, {own}]", "agent.max_turns=1")
    assert training_settings(config)["agent.harnesses"][1]["env"] == []
    async with agent_with_own_engine(config, talker, 0) as agent:
        names = [agent.for_task(BUG, group).name for group in range(1000)]
        assert 700 < names.count("own") < 800
        for name in ("own", "built-in"):
            events = await agent.attempt(assignment(names.index(name), task=BUG))
            assert {(each.trajectory.harness, each.trajectory.failure) for each in join(events)} == {(name, None)}


async def test_unmodified_mini_swe_agent_is_trained_with_a_ratio_of_one(tmp_path, monkeypatch):
    subprocess.run(["uv", "venv", "--python", sys.executable, tmp_path / "mini"], check=True)
    install = ["uv", "pip", "install", "--python", tmp_path / "mini/bin/python", "mini-swe-agent==2.4.6"]
    subprocess.run(install, check=True, cwd=tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'mini/bin'}:{os.environ['PATH']}")
    plans = {"Read.\n": "cat calc.py", "Edit.\n": FIX, "Submit.\n": SUBMIT}
    model = make_talker(
        tmp_path / "model", [[plan, *bash_call(command)] for plan, command in plans.items()] + [["Hm."]]
    )
    config = load_config(EXAMPLES / "mini-swe-agent/config.toml", ["model.device=cpu"])
    trajectories = assert_trains_with_a_ratio_of_one(model, await rollout(config, model, size=2))
    for each in trajectories:
        # It leaves a reply without a call out of its history.
        assert len(each.segments) == 1 + sum(not turn.tool_calls for turn in each.turns[:-1])
        assert each.finish_reason == "stop" and (not each.turns[-1].tool_calls or commands(each)[-1] == SUBMIT)


async def test_harness_gets_its_task_without_the_answers_and_hands_back_a_result(make_config, tmp_path, talker):
    code = """
ask()
task = json.load(open(os.environ["SWE_EVENTS_TASK"]))
answer("def f(): return 1 # " + json.dumps([task, sys.argv[1], os.getenv("MODE"), os.getenv("SGLANG_ADMIN_API_KEY")]))
"""
    *_, trajectory = await rollout(harness(make_config, tmp_path, code, "agent.env=['MODE=a b']"), talker, PLAIN, 1)
    told = [{"id": "plain", "prompt": "Write f.", "harness": {"level": 2}}, "Write f.", "a b", None]
    assert (trajectory.reward, json.loads(trajectory.completion.partition("#")[2])) == (1, told)


async def test_harness_reaches_a_tool_server_only_if_it_is_allowed(make_config, tmp_path, talker):
    app = Starlette(routes=[Route("/", lambda _: PlainTextResponse("reached"))])
    with listen("127.0.0.1", 0, "") as listener:
        address, answers = f"127.0.0.1:{listener.getsockname()[1]}", []
        code = f"ask()\nanswer('refused')\nanswer(urllib.request.urlopen('http://{address}').read().decode())"
        async with running(serve_http, app, listener):
            for allowed in ([], [address]):
                events = await rollout(harness(make_config, tmp_path, code, f"agent.allow={allowed}"), talker, PLAIN, 1)
                answers.append(events[-1].completion)
    assert answers == ["refused", "reached"]


@pytest.mark.parametrize(
    ("code", "limit", "finish_reason"),
    [
        ("while True: ask()", "agent.max_turns=3", "length"),
        ("time.sleep(999)", "agent.timeout_s=4", "timeout"),
        ("sys.exit(3)", "agent.max_turns=3", "stop"),
    ],
)
async def test_harness_that_loops_hangs_or_crashes_is_graded(make_config, tmp_path, talker, code, limit, finish_reason):
    config = harness(make_config, tmp_path, f"os.system('{FIX}')\nask()\n{code}", limit)
    *_, trajectory = await rollout(config, talker, size=1)
    assert (trajectory.reward, trajectory.finish_reason) == (1, finish_reason)


async def test_waiting_for_the_model_is_not_held_against_the_harness(make_config, tmp_path, talker, monkeypatch):
    async with agent_with_own_engine(harness(make_config, tmp_path, "ask()", "agent.timeout_s=4"), talker, 0) as agent:
        generate = agent.single_turn.engine_pool.generate

        async def slowly(*arguments):
            await anyio.sleep(4.5)
            return await generate(*arguments)

        monkeypatch.setattr(agent.single_turn.engine_pool, "generate", slowly)
        *_, trajectory = await agent.attempt(assignment(0, task=PLAIN, size=1))
    assert trajectory.finish_reason == "stop" and trajectory.costs.tool_seconds < 4


async def test_harness_that_never_asks_is_dropped_with_its_last_words(make_config, tmp_path, talker):
    [trajectory] = await rollout(harness(make_config, tmp_path, "import absent"), talker, size=1)
    assert trajectory.failure.reason == "harness_error" and "No module named 'absent'" in trajectory.failure.detail


async def test_pool_without_engines_stops_the_worker_instead_of_scoring_the_harness(make_config, tmp_path, talker):
    async with agent_with_own_engine(harness(make_config, tmp_path, "ask()", "engine.timeout_s=1"), talker, 0) as agent:
        with pytest.raises(ExceptionGroup) as raised:
            await agent.rollout(BUG, [assignment(0).sampling], min_version=5)
    assert "no engine served version 5" in str(root_cause(raised.value))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        (["agent.command=['absent-harness']"], "absent-harness, which is no file and not on PATH"),
        (["agent.command=['true']", "agent.env=['ABSENT_VARIABLE']"], "ABSENT_VARIABLE, which is not set"),
        (["agent.context_tokens=9000"], "over the 8192 tokens"),
    ],
)
async def test_agent_that_cannot_work_is_refused_with_the_cause(make_config, talker, settings, complaint):
    with pytest.raises(ExceptionGroup) as raised:
        await rollout(make_config(*settings), talker, size=1)
    assert isinstance(cause := root_cause(raised.value), RunError) and complaint in str(cause)


async def test_stale_tokens_have_no_gradient_and_the_rest_of_their_episode_has_its_own(make_config, talker):
    def aged(episode, is_old):
        """Its first turn is from version 0, and the others from version 1. With `is_old`, the other way round."""
        [segment] = episode.trajectory.segments
        first = episode.trajectory.turns[0].sampled_tokens
        spans = [VersionSpan(version=is_old, start=0, end=first)]
        spans.append(VersionSpan(version=not is_old, start=first, end=len(segment.log_probs)))
        changed = {"segments": [segment.model_copy(update={"versions": spans})]}
        return type(episode)(episode.trajectory.model_copy(update=changed), episode.keep_sets)

    def gradient(is_old, oldest_version):
        learner = load_learner(talker)
        settings = STEP_SETTINGS.model_copy(update={"max_grad_norm": 1e9, "oldest_version": oldest_version})
        metrics, _ = learner.step([aged(each, is_old) for each in episodes], settings, {0: 3, 1: 0})
        return torch.cat([each.flatten() for each in first_gradients(learner).values()]), metrics.stale_share

    episodes = join(await rollout(make_config("agent.max_turns=3"), talker))
    (whole, _), (later, first_share), (first, later_share) = gradient(0, 0), gradient(0, 1), gradient(1, 1)
    assert (first + later - whole).norm() < 1e-4 * whole.norm() < min(first.norm(), later.norm())
    assert first_share + later_share == pytest.approx(1)

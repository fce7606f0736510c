import pytest

from swe_events.config import load_config
from swe_events.events.task import Task
from swe_events.models.tokenizer import Tokenizer
from swe_events.rollout.agents.factory import open_agent
from swe_events.rollout.grading.rewards import open_grader
from tests.builders import SAMPLING
from tests.scripted import ScriptedEnginePool
from tests.talker import bash_call, make_talker

pytestmark = [pytest.mark.anyio, pytest.mark.integration]

TASK = Task(id="t", prompt="def f(x):\n    return", tests=[{"call": "f(1)", "expect": 2}])
seen = []


def given(task, completion):
    return task["returns"]


def remembering(task, completion, *, episode):
    seen.append(episode)
    return {"turns": episode["turns"]}


async def score(returns, *overrides, completion=" x + 1"):
    async with open_grader(load_config(None, [f"tasks.reward={__name__}:given", *overrides])) as grader:
        return await grader(TASK.model_copy(update={"returns": returns}), completion, False)


async def test_parts_are_weighted_and_kept_and_none_does_not_apply():
    returns, weights = {"right": True, "Length": -20, "judge": None}, "tasks.reward_weights={Length=0.01,judge=5}"
    result = await score(returns, weights)
    assert (result.reward, result.parts, result.passed) == (0.8, {"right": 1, "Length": -20}, False)
    assert (await score(returns, weights, "tasks.pass_part=right")).passed


@pytest.mark.parametrize(
    ("completion", "reward", "parts"),
    [(" x + 1", 2.5, {"given": 0.5, "tests": 1}), (" x", 0.5, {"given": 0.5, "tests": 0})],
)
async def test_reward_adds_to_the_tests_whose_verdict_stands(completion, reward, parts):
    result = await score(0.5, "tasks.reward_with_tests=true", "tasks.reward_weights.tests=2", completion=completion)
    assert (result.reward, result.parts, result.passed) == (reward, parts, bool(parts["tests"]))


async def test_cheating_earns_no_part():
    cheat = " x\nimport sys\nsys._getframe().f_back.f_locals"
    result = await score(0.5, "tasks.reward_with_tests=true", completion=cheat)
    assert result.reward == 0 and result.verdict.rule


@pytest.mark.parametrize(
    ("returns", "override", "message"),
    [
        ({"style": 1}, "tasks.reward_weights.stile=2", 'names a part "stile" (found: style)'),
        ({"style": "good"}, "seed=0", "its part \"style\" is 'good', not a number"),
        ({"a b": 1}, "seed=0", "a part called 'a b'"),
        ({}, "seed=0", "it returned 0 parts"),
        ({"a": 1e9, "b": 1e9}, "seed=0", "its parts add up to"),
        ({"tests": 1}, "tasks.reward_with_tests=true", "the tests' own"),
    ],
)
async def test_bad_parts_give_no_reward_and_name_the_cause(returns, override, message):
    result = await score(returns, override)
    assert result.reward is None and message in result.detail


async def test_reward_sees_every_message_of_an_episode_in_full_and_the_tests_verdict(tmp_path):
    repository = {"files": {"calc.py": "def f(x):\n    return x - 1\n"}, "verifier": {"module": "calc"}}
    task = Task(id="bug", prompt="Fix it.", tests=TASK.tests, repository=repository)
    script = ["".join(bash_call("sed -i s/-/+/ calc.py; seq 1200")), "Done."]
    pool = ScriptedEnginePool(Tokenizer(make_talker(tmp_path, [["x"]])), script)
    config = load_config(None, [f"tasks.reward={__name__}:remembering", "tasks.reward_with_tests=true"])
    async with open_grader(config) as grader, open_agent(config, pool, grader) as agent:
        [rollout] = await agent.rollout(task, [SAMPLING.model_copy(update={"max_new_tokens": 200})], 0)
    messages = seen[-1]["messages"]
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "assistant"]
    assert "\n".join(map(str, range(1, 1201))) in messages[3]["content"] and seen[-1]["tests"]["passed"]
    assert rollout.score.parts == {"turns": 2, "tests": 1}

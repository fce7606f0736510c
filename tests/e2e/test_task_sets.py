"""One run on three task sets: functions, repositories, and rows in verl's layout with a reward of two parts."""

import json
import re
from collections import Counter

import httpx
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.e2e.watching import assert_trained_once
from tests.harness import cli, json_lines, wait_until
from tests.talker import bash_call, make_talker

FIX, CODE = "sed -i s/-/+/ calc.py", "```python\ndef f(x):\n    return x + 1\n```"
WEIGHTS = {"functions": 1, "repositories": 1, "verl": 2}
CONFIG = """
steps = 3
model = { name = "model", device = "cpu" }
sampling = { group_size = 4, max_new_tokens = 8 }
trainer = { batch_groups = 4, learning_rate = 1e-4, objective = "scalerl" }
monitor.tensorboard_dir = "board"
tasks.held_out_share = 0.2

[[tasks.sets]]
name = "functions"
file = "functions.jsonl"

[[tasks.sets]]
name = "repositories"
file = "repositories.jsonl"
agent = { max_turns = 1, tools = ["bash"] }

[[tasks.sets]]
name = "verl"
file = "verl.jsonl"
weight = 2
reward = "parts:score"
reward_weights = { short = 0.25 }
"""
REWARD = """
async def score(task, completion, episode):
    return {"right": completion == task["reward_model"]["ground_truth"], "short": episode["sampled_tokens"] < 3}
"""


def write_inputs(folder):
    make_talker(folder / "model", [bash_call(FIX), [CODE], ["Four"]])
    tests = [{"call": "f(1)", "expect": 2}]
    repository = {"files": {"calc.py": "def f(x):\n    return x - 1\n"}, "verifier": {"module": "calc"}}
    truth = {"data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "Four"}}
    rows = {
        "functions": [{"id": n, "prompt": f"Write f, take {n}.", "tests": tests} for n in range(5)],
        "repositories": [
            {"id": n, "prompt": f"Fix bug {n}.", "tests": tests, "repository": repository} for n in range(5)
        ],
        "verl": [{"prompt": [{"role": "user", "content": f"{n} + {4 - n}?"}], **truth} for n in range(5)],
    }
    for name, tasks in rows.items():
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, tasks)))
    (folder / "parts.py").write_text(REWARD)
    (folder / "mix.toml").write_text(CONFIG)


@pytest.mark.heavy
def test_each_set_and_part_has_its_curve_and_the_run_resumes_and_replays(tmp_path, start):
    write_inputs(tmp_path)
    folder = tmp_path / "run"
    cli("run", tmp_path / "mix.toml", "--dir", folder)
    summary = json.loads(cli("run", "--dir", folder, "--steps=6", "--set=trainer.objective=gspo", "--json").stdout)
    assert {name: rate["tasks"] for name, rate in summary["after"]["sets"].items()} == dict.fromkeys(WEIGHTS, 1)

    monitor = start("monitor", folder, "--set=monitor.tensorboard_dir=board-again", cwd=tmp_path)
    url = next(line for line in monitor.stdout if "Dashboard at" in line).split()[-1]
    wait_until(lambda: "swe_events_set_held_out_pass_ratio{" in httpx.get(f"{url}/metrics").text)
    scraped = httpx.get(f"{url}/metrics").text
    assert_trained_once(folder, 6, batch=16)
    cli("replay", folder, "--verify")
    steps = [step["metrics"] for step in json_lines(cli("tail", folder, "steps", "--from-start", "--json").stdout)]
    episodes = json_lines(cli("tail", folder, "trajectories", "--from-start", "--json").stdout)

    groups = sum(
        (Counter({name: 4 * share for name, share in step["share_by_set"].items()}) for step in steps), Counter()
    )
    assert groups == pytest.approx({name: 6 * weight for name, weight in WEIGHTS.items()}, abs=1)
    for episode in episodes:
        parts, is_repository = episode["reward_parts"], episode["task_set"] == "repositories"
        assert len(episode["turns"]) == is_repository and bool(parts) == (episode["task_set"] == "verl")
        assert not parts or episode["reward"] == parts["right"] + 0.25 * parts["short"]
    assert {episode["task_set"] for episode in episodes if episode["reward"] >= 1} == WEIGHTS.keys()

    board = EventAccumulator(str(tmp_path / "board" / "run")).Reload()
    for family, field, label in (("set_reward", "reward_by_set", "set"), ("reward_part", "reward_parts", "part")):
        for name in WEIGHTS if label == "set" else ("right", "short"):
            expected = {number: step[field][name] for number, step in enumerate(steps, 1) if name in step[field]}
            assert {each.step: each.value for each in board.Scalars(f"{family}/{name}")} == pytest.approx(expected)
            [value] = re.findall(rf'swe_events_{family}{{(?=.*{label}="{name}").*}} (\S+)', scraped)
            assert float(value) == expected[max(expected)]
    assert all([each.step for each in board.Scalars(f"set_held_out/{name}")] == [0, 3, 6] for name in WEIGHTS)

"""A whole run whose agent works in Podman."""

import json
import signal
from pathlib import Path

import psutil

from tests.e2e.watching import assert_trained_once, child, read_to_step
from tests.harness import cli, wait_until
from tests.podman import leftovers
from tests.talker import bash_call, make_talker

FIX = "sed -i s/-/+/ calc.py"
STEPS = 3


def write_tasks(path, **repository):
    repository |= {"files": {"calc.py": "def f(x):\n    return x - 1\n"}, "verifier": {"module": "calc"}}
    task = {"prompt": "Fix calc.py.", "tests": [{"call": "f(1)", "expect": 2}], "repository": repository}
    path.write_text(json.dumps(task | {"id": "bug", "solution": FIX, "split": "train"}))
    return path


def test_agent_trains_through_podman_and_a_killed_worker_leaves_nothing(image, start, tmp_path):
    model = make_talker(tmp_path / "model", [bash_call(command) for command in (FIX, "sleep 1")])
    settings = ["model.device=cpu", "agent.max_turns=1", "sampling.group_size=4", "sampling.max_new_tokens=8"]
    settings += ["trainer.batch_groups=1", "eval.samples=0", "sandbox.containers=podman", "monitor.with_run=false"]
    options = ["--model", model, "--tasks", write_tasks(tmp_path / "tasks.json", image=image), "--steps", STEPS]
    run = start("run", *options, "--dir", tmp_path / "run", *(f"--set={setting}" for setting in settings))
    wait_until(lambda: stopped_with_a_container(child(run, "rollout")), 300, ignoring=(psutil.Error, StopIteration))
    worker = child(run, "rollout")
    abandoned = workspaces_of(worker)
    worker.send_signal(signal.SIGKILL)
    wait_until(lambda: not any(folder.exists() or folder.name in leftovers() for folder in abandoned))
    assert run.poll() is None
    read_to_step(run, STEPS)
    assert run.wait(120) == 0 and leftovers() == []
    assert_trained_once(tmp_path / "run", STEPS, batch=4)


def stopped_with_a_container(worker):
    worker.suspend()
    if any(folder.name in leftovers() for folder in workspaces_of(worker)):
        return True
    worker.resume()
    return False


def workspaces_of(worker):
    """The folders that it has locked."""
    opened = [descriptor.resolve() for descriptor in Path(f"/proc/{worker.pid}/fd").iterdir()]
    return [path for path in opened if path.name.startswith("swe-events-workspace-")]


def test_run_refuses_to_start_if_no_reference_passes(tiny_model, tmp_path):
    tasks = write_tasks(tmp_path / "tasks.json", setup="exit 1")
    result = cli("run", "--model", tiny_model, "--tasks", tasks, "--dir", tmp_path / "run", check=False)
    assert result.returncode and "none of 1 reference solutions passes" in result.stderr

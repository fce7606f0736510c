"""A run whose only worker is killed in the middle of long episodes."""

import json
import subprocess
import time
from datetime import datetime

import psutil

from tests.e2e.watching import assert_trained_once, child
from tests.harness import COMMAND, cli, json_lines
from tests.talker import bash_call, make_talker

GROUP_SIZE = 2


def kill_at_turn(folder, turns, kill_at, *arguments):
    """Checks the run. Returns how many turns were recorded twice, and the seconds from the kill to the next turn."""
    model = make_talker(
        folder / "model", [bash_call(f"echo {word} >> log") for word in "ab"], context=65536, skims=True
    )
    verifier = {"command": "tail -1 log | grep a", "by_exit_code": True}
    task = {"id": "t", "prompt": "Write.", "split": "train", "repository": {"verifier": verifier}}
    (folder / "tasks.json").write_text(json.dumps(task))
    settings = ["model.device=cpu", f"agent.max_turns={turns}", f"sampling.group_size={GROUP_SIZE}", "eval.samples=0"]
    settings += ["trainer.batch_groups=1", "monitor.with_run=false", "engine.max_total_tokens=65536"]
    settings += ["kafka.session_timeout_s=3", "sampling.max_new_tokens=8"]
    run_folder = folder / "run"
    command = [*COMMAND, "run", *arguments, "--dir", run_folder, "--model", model, "--tasks", folder / "tasks.json"]
    command += ["--steps=1", *(f"--set={setting}" for setting in settings)]
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as run:
        try:
            assert any(line.startswith("Logs in") for line in run.stdout)
            resumed_s = _kill_worker(run, run_folder, kill_at)
            assert run.wait(600) == 0, run.stdout.read()
        finally:
            if run.poll() is None:
                run.kill()
    assert_trained_once(run_folder, 1, batch=GROUP_SIZE)
    assert [
        each["matches"] for each in json.loads(cli("replay", run_folder, "--verify", "--json").stdout)["steps"]
    ] == [True]
    taken, trajectories = (
        json_lines(cli("tail", run_folder, topic, "--from-start", "--json").stdout)
        for topic in ("turns", "trajectories")
    )
    for trajectory in trajectories:
        said = [
            json.loads(call["arguments"])["command"][5] for turn in trajectory["turns"] for call in turn["tool_calls"]
        ]
        written = [line[1] for line in trajectory["completion"].splitlines() if line in ("+a", "+b")]
        assert len(trajectory["turns"]) == turns and written == said and len(trajectory["segments"]) == 1
    recorded = [(each["index"], each["turns"]) for each in taken if each["turn"]]
    return len(recorded) - len(set(recorded)), resumed_s


def _kill_worker(run, folder, turn):
    follow = [*COMMAND, "tail", folder, "turns", "--from-start", "--follow", "--json"]
    with subprocess.Popen(follow, stdout=subprocess.PIPE, text=True) as tail:
        try:
            events = map(json.loads, tail.stdout)
            next(event for event in events if event["turns"] >= turn)
            child(run, "rollout").kill()
            killed_at = time.time()
            times = (datetime.fromisoformat(event["time"]).timestamp() for event in events if event["turn"])
            return next(at for at in times if at > killed_at + 0.5) - killed_at
        finally:
            tail.kill()

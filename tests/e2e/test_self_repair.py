"""One run, through a divergence, a damaged store, a lost model folder, changed tasks and processes that hang."""

import json
import shutil
import signal

import pytest

from tests.e2e.watching import assert_all_gone, child
from tests.harness import cli

pytestmark = pytest.mark.heavy


def read_until(run, text):
    lines = []
    for line in run.stdout:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError("".join(lines))


def test_run_names_each_fault_and_recovers(tmp_path, tiny_run, tiny_model, tiny_tasks, start):
    model, tasks, folder = shutil.copytree(tiny_model, tmp_path / "model"), tmp_path / "tasks.jsonl", tmp_path / "run"
    shutil.copy(tiny_tasks, tasks)
    command = [*tiny_run, "--model", model, "--dir", folder, "--set=eval.samples=0", "--set=monitor.with_run=false"]
    command[command.index(tiny_tasks)] = tasks
    command += ["--set=trainer.kl_weight=0.01"]
    assert "training diverged at step 1" in cli(*command, "--set=trainer.learning_rate=1e30", check=False).stderr
    assert [path.name for path in folder.glob("store/manifests/*")] == ["00000000.json"]
    assert "stopped. Training diverged at step 1" in cli("status", folder).stdout
    cli(*command, "--steps=4")

    min(folder.glob("store/deltas/00000003/*")).unlink()
    # No step is left, so no trainer helps.
    assert "Rebuilt the delta of version 3" in cli("run", "--dir", folder).stdout

    for pattern in ("deltas/00000002/*", "checkpoints/*/" + "?" * 32):
        min((folder / "store").glob(pattern)).write_bytes(b"torn")
    model.rename(tmp_path / "elsewhere")
    tasks.write_text(tasks.read_text().partition("\n")[2])
    run = start("run", "--dir", folder, "--steps=10000")
    said = read_until(run, "5/10000")
    assert "Tasks changed, 40 training tasks and 10 held out" in said and "The trainer goes on from step 0" in said
    assert "is truncated" in said and "is now stored whole" in said

    child(run, "trainer").suspend()
    read_until(run, "Blocked. The trainer")
    status = json.loads(cli("status", folder, "--json").stdout)
    assert (status["diagnosis"]["state"], status["diagnosis"]["role"]) == ("blocked", "trainer")
    assert {incident["kind"] for incident in status["incidents"]} >= {"diverged", "damaged", "repaired", "tasks"}
    everyone = run.children(recursive=True)
    child(run, "kafka.Kafka").suspend()
    run.send_signal(signal.SIGINT)
    said = run.communicate(timeout=60)[0]
    assert "for the trainer to finish its step" in said and "The broker does not answer, and was killed" in said
    assert_all_gone(everyone)

    assert "Damaged: the delta of version 2" in cli("store", "check", folder, check=False).stdout
    assert "Rebuilt the delta of version 2" in cli("store", "repair", folder).stdout

"""A small mixture of experts, on a trainer of two ranks that `run` starts."""

import json

import psutil
import pytest

from tests.e2e.watching import assert_all_gone, assert_trained_once, child, read_to_step
from tests.harness import cli, json_lines

pytestmark = pytest.mark.heavy


def test_mixture_learns_on_two_ranks_through_kills(tmp_path, tiny_run, tiny_mixture, start):
    command = [*tiny_run, "--model", tiny_mixture, "--dir", tmp_path, "--set=devices.trainer=['cpu', 'cpu']"]
    run = start(*command, "--steps", 10_000)
    read_to_step(run, 2)
    everyone = run.children(recursive=True)
    listening = [each.laddr.ip for process in everyone if process.is_running() for each in listeners(process)]
    assert set(listening) == {"127.0.0.1"}
    child(run, "torch.distributed.run").children()[-1].kill()
    read_to_step(run, len(list(tmp_path.glob("store/manifests/*"))) + 2)
    everyone += run.children(recursive=True)
    run.kill()
    assert_all_gone(everyone)

    steps = max(30, len(list(tmp_path.glob("store/manifests/*"))) + 3)
    summary = json.loads(cli(*command, "--steps", steps, "--json").stdout)
    assert summary["before"]["pass_rate"] < 0.45 and summary["after"]["pass_rate"] > 0.85
    assert_trained_once(tmp_path, steps)
    first = json_lines(cli("tail", tmp_path, "steps", "--from-start", "--json").stdout)[0]["metrics"]
    assert first["max_log_ratio"] < 1e-4 and first["rerouted_share"] == 0
    assert "other bits" not in (tmp_path / "logs/trainer.jsonl").read_text()


def listeners(process):
    try:
        return [each for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    except psutil.Error:
        return []

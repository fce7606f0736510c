"""Short training runs on real SGLang, and through a real Dynamo frontend."""

import json
import subprocess
from contextlib import AsyncExitStack

import anyio
import pytest

from swe_events.config import load_config
from swe_events.stack.child import free_ports
from tests.contract.servers import CPU_ENVIRONMENT, PYTHON, dynamo_frontend, dynamo_worker, needs_sglang, wait_for
from tests.harness import COMMAND, cli, json_lines

pytestmark = [needs_sglang, pytest.mark.timeout(600)]

REWARD = """
def score(task, completion):
    return float(completion.startswith(" x" if task["id"].startswith("f") else " 2"))
"""


@pytest.fixture
def run_command(tmp_path, tiny_tasks, monkeypatch):
    """Answers ramble on, so that updates land in mid-generation."""
    tasks = [task | {"stop": [], "max_new_tokens": 60} for task in json_lines(tiny_tasks.read_text())]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    (tmp_path / "first_word.py").write_text(REWARD)
    monkeypatch.chdir(tmp_path)
    for name, value in CPU_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    common = ["tasks.reward=first_word:score", "trainer.batch_groups=2", "sampling.group_size=4", "eval.samples=0"]
    common += ["trainer.learning_rate=1e-3", "model.device=cpu", "rollout.concurrent_groups=3"]
    return lambda model, steps, *settings: [
        *("run", "--dir=run", f"--model={model}", "--tasks=tasks.jsonl", f"--steps={steps}"),
        *(f"--set={each}" for each in (*common, *settings)),
    ]


def assert_trained(steps, is_mixture):
    """Returns the engines that ended on the last version, by their own checksums."""
    status = json.loads(cli("status", "run", "--json").stdout)
    assert (status["step"], status["ledger"]["trained"], status["ledger"]["dropped"]) == (steps, steps * 8, {})
    metrics = [step["metrics"] for step in json_lines(cli("tail", "run", "steps", "--from-start", "--json").stdout)]
    assert metrics[0]["max_log_ratio"] < 1e-4 and metrics[0]["mean_keep_set"] > 1
    assert metrics[0]["rerouted_share"] == (0 if is_mixture else None)
    assert max(each["kl_mismatch"] for each in metrics) < 0.05
    trajectories = json_lines(cli("tail", "run", "trajectories", "--from-start", "--json").stdout)
    assert any(len(each["segments"][0]["versions"]) > 1 for each in trajectories)
    return [each for each in status["engines"] if (each["checksum"], each["audited"]) == (status["checksum"], True)]


@pytest.mark.parametrize(
    ("model", "plugin", "trainer"),
    [
        ("tiny_model", False, []),
        ("tiny_model", True, []),
        ("tiny_mixture", False, []),
        ("tiny_mixture", True, ["cpu"] * 2),
    ],
)
def test_run_starts_sglang_and_trains_on_it(request, run_command, tmp_path, model, plugin, trainer):
    settings = [f"sglang.python={PYTHON}", "devices.engines=[['cpu']]", f"devices.trainer={trainer}"]
    settings += [f"controller.sglang_plugin={str(plugin).lower()}"]
    cli(*run_command(request.getfixturevalue(model), 8, *settings))
    assert len(assert_trained(8, model == "tiny_mixture")) == 1
    log = (tmp_path / "run/logs/engine-0.log").read_text()
    assert (log.count("POST /update_weights_from_disk") == 1) == plugin


@pytest.mark.anyio
async def test_training_through_dynamo_survives_the_loss_of_a_worker(run_command, tmp_path, tiny_mixture):
    (front, *ports), config = free_ports(3), load_config()
    urls = [f"http://127.0.0.1:{port}" for port in ports]
    async with AsyncExitStack() as stack:
        frontend = await stack.enter_async_context(dynamo_frontend(front, tmp_path))
        workers = [
            await stack.enter_async_context(dynamo_worker(config, tiny_mixture, each, tmp_path)) for each in ports
        ]
        for worker, url in zip(workers, urls, strict=True):
            await wait_for(worker, f"{url}/health")
        await wait_for(frontend, f"http://127.0.0.1:{front}/v1/models", "policy")
        settings = [
            f"engine.dynamo_frontend=http://127.0.0.1:{front}",
            f"engine.urls={urls}",
            "controller.sglang_plugin=true",
        ]
        run = stack.enter_context(
            subprocess.Popen([*COMMAND, *run_command(tiny_mixture, 12, *settings)], stdout=subprocess.PIPE, text=True)
        )
        stack.callback(run.kill)
        assert await anyio.to_thread.run_sync(lambda: any("4/12" in line for line in run.stdout))
        assert all("Decode batch" in (tmp_path / f"worker-{port}.log").read_text() for port in ports)
        await workers[0].stop(grace_s=0)
        await anyio.to_thread.run_sync(run.communicate)
    assert run.returncode == 0
    assert [engine["engine"] for engine in assert_trained(12, is_mixture=True)] == urls[1:]

"""One real run of the tiny model, and everything a user can then do with it."""

import hashlib
import json
import shutil
import signal
import subprocess

import httpx
import jsonschema
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from schemas.generate import ROOT
from swe_events.config import load_config
from swe_events.runs.child_process import free_ports
from tests.harness import cli, json_lines, wait_until

STEPS = 25


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs") / "my first, run"


@pytest.fixture(scope="module")
def finished(folder, tiny_run):
    return cli(*tiny_run, "--dir", folder, "--steps", STEPS, "--json")


@pytest.fixture(scope="module")
def address(folder, finished):
    """Keeps the stopped run's broker up, so that each command need not start it."""
    with subprocess.Popen([*finished.args[:3], "broker", folder], stdout=subprocess.PIPE, text=True) as broker:
        yield broker.stdout.readline().strip()
        broker.send_signal(signal.SIGINT)


def test_tiny_model_learns(finished):
    summary = json.loads(finished.stdout)
    assert summary["before"]["pass_rate"] < 0.45
    assert summary["after"]["pass_rate"] > 0.85
    assert f"{STEPS}/{STEPS}" in finished.stderr and "Held-out pass rate:" in finished.stderr


def test_status_of_a_stopped_run_adds_up(folder, finished):
    status = json.loads(cli("status", folder, "--json").stdout)
    assert (status["step"], status["version"], status["dead_letters"]) == (STEPS, STEPS, 0)
    assert status["ledger"] == {"produced": STEPS * 32, "trained": STEPS * 32, "dropped": {}, "waiting": 0}
    assert [(each["version"], each["checksum"], each["audited"]) for each in status["engines"]] == [
        (STEPS, status["checksum"], True)
    ]


def test_sampling_overlaps_training_within_the_staleness_bound(folder, address):
    steps = json_lines(cli("tail", folder, "steps", "--from-start", "--json").stdout)
    assert [step["step"] for step in steps] == list(range(1, STEPS + 1))
    assert steps[0]["metrics"]["max_log_ratio"] < 1e-4
    assert max(step["metrics"]["max_staleness"] for step in steps) == 2


def test_tail_decodes_masks(folder, address):
    lines = json_lines(cli("tail", folder, "masks", "--json").stdout)
    assert len(lines) == 10 and all(line["keep_sets"][0] for line in lines)


@pytest.mark.skipif(not shutil.which("kcat"), reason="kcat is not installed")
@pytest.mark.parametrize("topic", ["tasks", "trajectories", "decisions", "steps", "weights", "status"])
def test_kcat_prints_events_that_match_their_schema(folder, address, topic):
    name = f"{load_config(folder).name}.{topic}"
    printed = subprocess.run(
        ["kcat", "-b", address, "-t", name, "-C", "-e", "-q", "-J"], capture_output=True, text=True
    )
    validator = jsonschema.Draft202012Validator(json.loads((ROOT / "schemas" / f"{topic}.schema.json").read_text()))
    records = json_lines(printed.stdout)
    assert records
    for record in records:
        event, headers = json.loads(record["payload"]), dict(zip(*[iter(record["headers"])] * 2, strict=True))
        validator.validate(event)
        assert (headers["ce_specversion"], headers["ce_id"]) == ("1.0", event["id"])


def test_logs_are_json(folder, finished):
    for service in ("feeder", "rollout", "trainer", "controller", "engine"):
        assert {line["service"] for line in json_lines((folder / "logs" / f"{service}.jsonl").read_text())} == {service}


def test_eval_agrees_with_the_run(folder, finished):
    measured = json.loads(cli("eval", folder, "--version", 0, "--json").stdout)
    assert measured == json.loads(finished.stdout)["before"]
    assert measured["low"] < measured["pass_rate"] < measured["high"]


def test_exported_model_loads_and_equals_the_engine_bit_for_bit(folder, finished, address, tmp_path, start, tiny_model):
    cli("weights", "export", folder, "--version", STEPS, "-o", tmp_path / "model")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert AutoTokenizer.from_pretrained(tmp_path / "model").encode("def f") == [3, 5]
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert not torch.equal(model.lm_head.weight, AutoModelForCausalLM.from_pretrained(tiny_model).lm_head.weight)
    exported = {
        name: hashlib.sha256(each.view(torch.int16).numpy()).hexdigest() for name, each in model.state_dict().items()
    }

    [port] = free_ports(1)
    for service in ("engine", "controller"):
        start(service, folder, f"--set=engine.port={port}", f"--set=kafka.bootstrap_servers={address}")
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"authorization": "Bearer test-key"}) as engine:
        wait_until(lambda: engine.get("/model_info").json()["weight_version"] == str(STEPS), ignoring=httpx.HTTPError)
        reply = engine.post("/weights_checker", json={"action": "raw_checksum", "names": list(exported)}).json()
    assert reply["ranks"][0]["checksums"] == exported


def test_export_of_a_missing_version_leaves_nothing(folder, finished, tmp_path):
    result = cli("weights", "export", folder, "--version", 99, "-o", tmp_path / "model", check=False)
    assert result.stderr == f"error: there is no version 99; the newest is {STEPS}\n"
    assert not list(tmp_path.iterdir())


def test_run_replays_and_forks_without_being_written_to(folder, address, tmp_path):
    def stored():
        return {path: path.stat().st_mtime_ns for path in (folder / "store").rglob("*")}

    def logged():
        """Without the diagnosis, which changes as the heartbeats of an earlier test's services grow old."""
        return json.loads(cli("status", folder, "--json").stdout) | {"diagnosis": None}

    before = stored(), logged()
    assert f"All {STEPS} versions match" in cli("replay", folder, "--verify").stdout
    fork = ["run", "--from", f"{folder}@3", "--dir", tmp_path, "--steps", 5, "--set=eval.samples=0", "--set=seed=1"]
    assert "Resuming after step 3" in cli(*fork).stdout
    ours, theirs = (
        [json.loads(each.read_text())["checksum"] for each in sorted(run.glob("store/manifests/*"))]
        for run in (tmp_path, folder)
    )
    assert ours[:4] == theirs[:4] and len(ours) == 6 and ours[4] != theirs[4]
    ledger = json.loads(cli("status", tmp_path, "--json").stdout)["ledger"]
    assert ledger == {"produced": 160, "trained": 160, "dropped": {}, "waiting": 0}
    assert "holds another run" in cli("run", "--from", f"{folder}@4", "--dir", tmp_path, check=False).stderr
    assert (stored(), logged()) == before

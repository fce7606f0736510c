import json
import subprocess

from swe_events.config.loading import to_toml
from swe_events.store import open_store
from swe_events.store.identity import claim_identity
from tests.harness import COMMAND, cli, json_lines
from tests.versions import Versions


def test_two_versions_are_paired_and_the_run_is_left_as_it_was(make_config, tiny_model, tiny_tasks, tmp_path):
    config = make_config(f"tasks.file={tiny_tasks}", "eval.samples=6")
    (tmp_path / "config.toml").write_text(to_toml(config, tmp_path))
    Versions(open_store(config), tiny_model).publish(share=0.5, flip=0x8000)  # Flipped signs ruin version 1.
    stored, predictions = sorted((tmp_path / "store").rglob("*")), tmp_path / "predictions.jsonl"
    options = ["--version=0", "--against=1", f"--tasks={tiny_tasks}", f"--predictions={predictions}", "--json"]
    report = json.loads(cli("eval", tmp_path, *options).stdout)
    assert list(report["pass_at_k"]) == ["1", "2", "4", "6"] and report["tasks"] == 50
    for k, estimate in report["pass_at_k"].items():  # A third of the tiny model's answers pass.
        assert estimate["low"] < 1 - (2 / 3) ** int(k) < estimate["high"]
    gain = report["gain"]["1"]
    assert gain["low"] > 0 and abs(gain["value"] - (report["pass_rate"] - report["against"]["pass_rate"])) < 1e-9
    rows = json_lines(predictions.read_text())
    assert len(rows) == 50 and list(rows[0]) == ["instance_id", "model_name_or_path", "model_patch"]
    assert sorted((tmp_path / "store").rglob("*")) == stored


def test_every_nth_version_and_the_last_are_recorded_once(make_config, tiny_model, tiny_tasks, tmp_path):
    config = make_config(f"tasks.file={tiny_tasks}", "eval.samples=1", "steps=3")
    (tmp_path / "config.toml").write_text(to_toml(config, tmp_path))
    claim_identity(store := open_store(config), None)
    (versions := Versions(store, tiny_model)).publish(2)
    recorded = json.loads(cli("eval", tmp_path, "--version=2", "--record", "--json").stdout)
    [path] = (tmp_path / "store/evals").iterdir()
    written_at = path.stat().st_mtime_ns
    command = [*COMMAND, "eval", tmp_path, "--every=2", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as follower:
        results = [json.loads(follower.stdout.readline()) for _ in range(2)]
        versions.publish()
        results += json_lines(follower.stdout.read())
    assert ([each["version"] for each in results], results[1], follower.returncode) == ([0, 2, 3], recorded, 0)
    assert [json.loads(store.get(key)) for key in store.keys("evals")] == results
    assert path.stat().st_mtime_ns == written_at
    assert "leave out --tasks" in cli("eval", tmp_path, "--record", f"--tasks={tiny_tasks}", check=False).stderr


def test_model_folder_gives_the_pass_rates_of_the_same_weights_in_a_run(make_config, tiny_model, tiny_tasks, tmp_path):
    config = make_config(f"tasks.file={tiny_tasks}")
    (tmp_path / "config.toml").write_text(to_toml(config, tmp_path))
    Versions(open_store(config), tiny_model)
    options = [f"--tasks={tiny_tasks}", "--samples=8", "--json"]
    in_run, alone = (json.loads(cli("eval", subject, *options).stdout) for subject in (tmp_path, tiny_model))
    assert alone["model"] == str(tiny_model) and 0.2 < alone["pass_rate"] < 0.5 and alone["tasks"] == 50
    assert abs(alone["pass_rate"] - in_run["pass_rate"]) < 0.02
    assert "are for a run's weights" in cli("eval", "--model", tiny_model, "--record", check=False).stderr

from pathlib import Path

import pytest
import torch

from schemas.generate import ROOT
from swe_events.config import load_config
from swe_events.errors import RunError
from swe_events.launcher import launches
from swe_events.launcher.devices import check_devices
from swe_events.launcher.supervisor import live_config
from swe_events.runs.folder import RunFolder
from tests.real_configs import config_only

EXAMPLE = ROOT / "examples" / "sglang-moe" / "config.toml"


@pytest.fixture
def qwen(tmp_path):
    return config_only(tmp_path, "Qwen3-30B-A3B", num_hidden_layers=2)


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*/*.toml")), ids=lambda path: path.parent.name)
def test_example_config_validates(path):
    assert load_config(path) != load_config()


def test_engine_that_shares_a_gpu_with_the_trainer_keeps_to_its_kv_cache(qwen):
    shared = ["devices.engines=[[0], [1]]", "devices.trainer=[1]", "agent.context_tokens=40000"]
    first, second = launches.engines(live_config(load_config(None, shared), None), RunFolder(Path("run")), qwen)
    assert [flag for flag in first.command + second.command if "total-tokens" in flag] == ["--max-total-tokens=40000"]
    assert "--max-total-tokens=40000" in second.command


def test_device_map_becomes_commands_on_the_gpus_it_names(qwen, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "10,11,12,13,14,15,16,17")
    config, folder = live_config(load_config(EXAMPLE), None), RunFolder(Path("run"))
    [engine], trainer = launches.engines(config, folder, qwen), launches.trainer(config, folder)
    assert {"--tp-size=2", "--dtype=bfloat16", "--enable-return-routed-experts"} <= set(engine.command)
    assert {"--nproc-per-node=6", "--set=model.device=cuda"} <= set(trainer.command)
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in (engine, trainer)] == ["10,11", "12,13,14,15,16,17"]
    assert not any("test-key" in argument for argument in engine.command)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["devices.trainer=[0]", "devices.engines=[[1], [1]]"], "GPU 1 is listed twice"),
        (["devices.trainer=[0, 'cpu']"], "mixes GPUs with the CPU"),
        (["devices.trainer=[0, 1, 2]", "trainer.replicas=2"], "must divide"),
        (["devices.engines=[[0]]"], "has no trainer, which would take GPU 0"),
        (["devices.trainer=[0]"], "has no engines, which would take GPU 0"),
        (["trainer.mixed_precision=true", "model.dtype=float16"], "use bfloat16"),
        ([f"devices.trainer=[{torch.cuda.device_count()}]", "model.device=cpu"], "this machine has"),
        (["devices.engines=[['cpu']]", "sglang.python=/no/python"], "install SGLang there"),
        (["devices.engines=[['cpu']]", "engine.urls=['http://127.0.0.1:1']"], "unset one"),
        (["devices.trainer=['cpu']", "agent.context_tokens=100_000_000"], "the CPU has .* GB, and would need"),
    ],
)
def test_device_map_that_cannot_work_is_refused_before_any_download(qwen, settings, message):
    with pytest.raises(RunError, match=message):
        check_devices(load_config(None, settings), qwen, print)

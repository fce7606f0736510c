"""`plan` and `selftest`. The benchmark `plans` has the real models at their full depth."""

import json

import pytest
import torch

from swe_events.config import load_config
from swe_events.planning.dry_run import trainer_memory
from swe_events.planning.plan import as_on_gpu, make_plan
from swe_events.selftest import checks
from swe_events.selftest.samples import write_model
from tests.harness import cli
from tests.real_configs import config_only

QWEN3_30B_LAYER = 623_120_640
QWEN3_30B_REST = 2 * 151_936 * 2048 + 2048


@pytest.fixture
def qwen(tmp_path):
    return config_only(tmp_path, "Qwen3-30B-A3B", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("settings", "bytes_per_parameter"),
    [
        ([], 16),
        (["trainer.expert_parallel=4"], 16),
        (["trainer.offload_optimizer=true"], 8),
        (["trainer.kl_weight=0.1"], 18),
        (["trainer.lora_rank=1", "trainer.kl_weight=0.1"], 2.02),
    ],
)
def test_bytes_for_each_parameter_on_a_gpu(qwen, settings, bytes_per_parameter):
    memory = trainer_memory(as_on_gpu(load_config(None, settings)), qwen, 8, 64, on_gpu=True, timeout_s=600)
    assert 8 * memory.state / (2 * QWEN3_30B_LAYER + QWEN3_30B_REST) == pytest.approx(bytes_per_parameter, abs=0.01)


def test_no_rank_gathers_a_whole_layer_of_kimi_k2s_experts(tmp_path):
    kimi = config_only(tmp_path, "Kimi-K2", num_hidden_layers=2, vocab_size=1024)
    config = as_on_gpu(load_config(None, ["trainer.expert_parallel=128", "trainer.optimizer=muon"]))
    assert trainer_memory(config, kimi, 256, 64, on_gpu=True, timeout_s=600).peak < 0.3 * 2 * 384 * 3 * 7168 * 2048


@pytest.mark.parametrize("settings", [[], ["trainer.lora_rank=8", "trainer.activation_checkpointing=true"]])
def test_planned_peak_is_within_a_tenth_of_the_allocators(tmp_path, settings):
    model = write_model("dense", tmp_path, num_hidden_layers=3)
    config = load_config(None, ["model.device=cpu", "trainer.micro_batch_tokens=256", *settings])
    planned = trainer_memory(config, model, 1, 2048, on_gpu=False, timeout_s=600).peak
    assert planned == pytest.approx(checks.measure_peak(config, model, 2048), rel=0.1)


def test_optimiser_is_offloaded_only_if_it_must_be_and_given_keys_are_kept(qwen):
    config = load_config(None, ["trainer.context_parallel=2"])
    roomy, tight, none = (make_plan(config, qwen, 2, size, 4096, with_engine=False) for size in (80, 22, 8))
    assert [(each.fits, each.layout["offload_optimizer"]) for each in (roomy, tight, none)] == [
        (True, False),
        (True, True),
        (False, True),
    ]
    assert (roomy.layout["expert_parallel"], roomy.layout["context_parallel"]) == (2, 2)


@pytest.mark.integration
def test_command_needs_only_the_config_and_counts_the_engine_on_a_single_gpu(qwen):
    sizes = ["--gpus=1", "--gpu-gb=80", "--context=4096", "--set=trainer.lora_rank=8"]
    plan = json.loads(cli("plan", f"--model={qwen}", *sizes, "--json").stdout)
    kv_cache = 32_768 * 2 * 2 * 4 * 128 * 2
    assert plan["engine_gb"] == pytest.approx((2 * (2 * QWEN3_30B_LAYER + QWEN3_30B_REST) + kv_cache) / 1e9)
    assert plan["fits"] and plan["peak_gb"] == pytest.approx(plan["trainer_gb"] + plan["engine_gb"])


@pytest.mark.integration
def test_selftest_passes_on_the_cpu():
    report = json.loads(cli("selftest", "--device=cpu", "--json").stdout)
    assert report["ok"] and len(report["findings"]) == 18


def test_selftest_notices_a_kernel_that_ignores_causality(monkeypatch):
    right = checks.block_forward
    monkeypatch.setattr(checks, "block_forward", lambda *inputs: right(*inputs[:3], False, inputs[4]))
    [error] = checks.check_attention("cpu", "bfloat16")
    assert error.value > error.limit


def test_selftest_notices_a_step_that_does_not_repeat(tmp_path, monkeypatch):
    update = checks.Learner.update

    def noisy(learner, settings):
        for parameter in learner.policy.trained_parameters().values():
            checks.local(parameter.grad).add_(torch.randn(parameter.shape), alpha=1e-4)
        return update(learner, settings)

    monkeypatch.setattr(checks.Learner, "update", noisy)
    differing, _ = checks.check_repeat("cpu", write_model("dense", tmp_path), "AdamW")
    assert differing.value > differing.limit

"""LoRA in the trainer, against stock `transformers` on the merged weights, and against PEFT."""

import gc
import importlib
import subprocess

import pytest
import torch

from swe_events.config import load_config
from swe_events.errors import RunError
from swe_events.rl.objective import group_advantages
from swe_events.store.folder import FolderStore
from swe_events.trainer import lora
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.loading import load_reference
from swe_events.trainer.peft_adapter import write_adapter
from swe_events.weights.chain import write_version
from swe_events.weights.publishing import Publisher
from tests.builders import STEP_SETTINGS, group_events
from tests.harness import join
from tests.learning import ALONE, load_learner, served
from tests.long_episodes import random_batch, stock_backward, with_own_experts
from tests.tiny import load_stock, make_model

LORA = "trainer.lora_rank=4"
FAMILIES = ["llama", "gpt2", "deepseek_v3", "gpt_oss", "qwen3_next"]
SETTINGS = STEP_SETTINGS.model_copy(update={"micro_batch_tokens": 16, "learning_rate": 1e-3})


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), warm_up_steps=0, family=request.param)


@pytest.fixture(scope="module")
def peft(tmp_path_factory):
    """Installed apart, or `transformers` would import it in every process."""
    folder = tmp_path_factory.mktemp("peft")
    packages = ["peft==0.22.0", "accelerate==1.16.0"]
    subprocess.run(["uv", "pip", "install", "--quiet", "--no-deps", "--target", folder, *packages], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("peft")


def with_random_adapters(model, *overrides):
    learner = load_learner(model, ALONE, LORA, *overrides)
    torch.manual_seed(0)
    for master in learner.masters.values():
        master.normal_(std=0.03)
    learner.round_masters()
    return learner


def exported(learner, folder):
    store = FolderStore(folder / "store")
    Publisher(store, "run").publish_first(served(learner), learner.policy.files)
    write_version(store, 0, folder / "merged")
    return load_stock(folder / "merged")


def test_new_adapters_change_no_weight(model):
    assert served(load_learner(model, ALONE, LORA)).checksum(ALONE) == served(load_learner(model)).checksum(ALONE)


@pytest.mark.parametrize("recompute", ["false", "true"])
def test_gradient_is_that_of_the_published_weights_projected_on_the_factors(model, tmp_path, recompute):
    learner = with_random_adapters(model, f"trainer.activation_checkpointing={recompute}")
    stock = exported(learner, tmp_path)
    batch = [with_own_experts(stock, episode) for episode in random_batch(2)]
    ours = {}
    learner._optimiser_step = lambda *_: ours.update({name: each.grad for name, each in learner.masters.items()})
    metrics, _ = learner.step(batch, SETTINGS, {0: 0})

    rewards, groups = zip(*((each.trajectory.reward, each.trajectory.group) for each in batch), strict=True)
    loss = stock_backward(stock, batch, group_advantages(rewards, groups), lambda ratios: ratios.clamp(max=2))
    expected = {}
    for name, parameter in stock.named_parameters():
        if name + lora.LEFT in ours:
            left, right = (learner.masters[name + suffix] for suffix in (lora.LEFT, lora.RIGHT))
            expected[name + lora.LEFT] = 8 * parameter.grad @ right.mT
            expected[name + lora.RIGHT] = 8 * left.mT @ parameter.grad
        else:
            assert not name.endswith(("_proj", "_proj.weight", "c_fc.weight")), name
    assert metrics.loss == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3


def test_graph_keeps_no_merged_matrix(tiny_model):
    policy = load_learner(tiny_model, ALONE, LORA).policy

    def logits(model):
        model.set_attn_implementation("eager")
        return model(torch.tensor([[1, 2, 3]])).logits

    output = policy.run(logits)
    gc.collect()
    merged = [each for each in gc.get_objects() if type(each) is torch.Tensor and hasattr(each, lora._REMAKE)]
    assert output.requires_grad and not merged


def test_base_under_the_adapters_is_the_kl_reference(tiny_model):
    config = load_config(None, [LORA, f"model.name={tiny_model}"])
    own, separate = with_random_adapters(tiny_model), with_random_adapters(tiny_model)
    own.reference = load_reference(config, None, own.policy)
    separate.reference = load_learner(tiny_model).policy
    settings = SETTINGS.model_copy(update={"kl_weight": 0.5})
    first, second = (each.step(join(group_events(0)), settings, {0: 0}).metrics for each in (own, separate))
    assert own.reference.model is own.policy.model
    assert first.reference_kl == second.reference_kl > 1e-4
    assert served(own).checksum(ALONE) == served(separate).checksum(ALONE)


def as_peft_adapter(learner, folder, *overrides):
    merged = exported(learner, folder)
    store = FolderStore(folder / "store")
    saving.upload(store, ALONE, saving.capture(ALONE, 1, learner.state()).seal(ALONE, []))
    assert write_adapter(load_config(None, overrides), store, None, folder / "adapter") == 1
    return merged


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_peft_loads_the_adapter_and_gives_the_same_logits(model, peft, tmp_path):
    exact = "model.dtype=float32"
    merged = as_peft_adapter(with_random_adapters(model, exact), tmp_path, exact)
    tokens = torch.arange(2, 18)[None]
    before = load_stock(model)(tokens).logits
    adapted = peft.PeftModel.from_pretrained(load_stock(model), tmp_path / "adapter")
    torch.testing.assert_close(adapted(tokens).logits, merged(tokens).logits, atol=1e-4, rtol=0)
    assert (before - merged(tokens).logits).abs().max() > 0.01


def test_peft_merges_a_bf16_adapter_into_the_published_bits(tiny_mixture, peft, tmp_path):
    merged = as_peft_adapter(with_random_adapters(tiny_mixture), tmp_path)
    theirs = peft.PeftModel.from_pretrained(load_stock(tiny_mixture), tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(theirs.bfloat16().state_dict(), merged.bfloat16().state_dict(), atol=0, rtol=0)


def test_run_without_adapters_or_without_a_checkpoint_exports_none(tiny_model, tmp_path):
    with pytest.raises(RunError, match="trains all weights"):
        as_peft_adapter(load_learner(tiny_model), tmp_path)
    with pytest.raises(RunError, match=r"only in checkpoints.*\[1\]"):
        write_adapter(load_config(), FolderStore(tmp_path / "store"), 0, tmp_path / "adapter")


@pytest.mark.parametrize("other", ["model.quantization=fp8", "trainer.optimizer=muon"])
def test_settings_that_lora_cannot_honour_are_refused(other):
    with pytest.raises(RunError, match="lora_rank"):
        load_config(None, [LORA, other])

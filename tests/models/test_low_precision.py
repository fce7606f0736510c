"""FP8 and NVFP4, from their codes to an engine that serves what the trainer sees."""

import importlib
import json
import subprocess
from pathlib import Path

import pytest
import torch
from compressed_tensors import BaseCompressor, QuantizationConfig
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from swe_events.bus import join_run
from swe_events.config import load_config
from swe_events.consumers import controller, trainer
from swe_events.errors import RunError
from swe_events.models import fp8
from swe_events.models.nvfp4 import dequantise, global_scale, quantise
from swe_events.models.policy import load_policy
from swe_events.models.stored import map_folder
from swe_events.runs.checkpoint_index import checkpoint_steps, read_checkpoint
from swe_events.runs.child_process import free_ports
from swe_events.store.folder import FolderStore
from swe_events.trainer.checkpoints import saving
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.chain import read_manifest, write_version
from swe_events.weights.publishing import Publisher
from swe_events.weights.tensors import Weights
from tests.builders import STEP_SETTINGS, group_events
from tests.harness import join, running, served_engine, wait_for_event
from tests.learning import ALONE, load_learner, served
from tests.tiny import load_stock, make_model

pytestmark = pytest.mark.anyio

GOLDEN = Path(__file__).parent / "golden/nvfp4.v1"
NVFP4 = "model.quantization=nvfp4"


@pytest.fixture(scope="module")
def torchao(tmp_path_factory):
    """Installed apart, or `transformers` would import it in every process."""
    folder = tmp_path_factory.mktemp("torchao")
    subprocess.run(["uv", "pip", "install", "--no-deps", "--target", folder, "torchao==0.18.0"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return importlib.import_module("torchao.prototype.mx_formats.nvfp4_tensor")


def assert_same_as(torchao, values):
    scale = global_scale(values.abs().max().item())
    ours, theirs = quantise(values, scale), torchao.NVFP4Tensor.to_nvfp4(values, per_tensor_scale=torch.tensor(scale))
    assert torch.equal(ours.codes.flatten(), theirs.qdata.flatten())
    assert torch.equal(ours.scales, theirs.scale.view(torch.uint8).flatten())
    unpacked = dequantise(ours, scale).view_as(values)
    assert torch.equal(unpacked, theirs.dequantize(torch.float32))
    assert torch.equal(unpacked, unpacked.bfloat16().float())


@given(st.integers(0, 1000), st.integers(-20, 10), st.booleans())
def test_codes_scales_and_values_equal_torchaos(torchao, seed, exponent, rounded):
    noise = torch.Generator().manual_seed(seed)
    values = torch.randn(8, 64, generator=noise) * 2.0**exponent * torch.rand(8, 1, generator=noise) ** 8
    assert_same_as(torchao, values.bfloat16().float() if rounded else values)


def test_ties_and_zeros_round_as_in_torchao(torchao):
    ties = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6])
    assert_same_as(torchao, torch.stack([torch.cat([ties, -ties]), torch.zeros(16), -torch.zeros(16)]))


@pytest.mark.parametrize(("largest", "scale"), [(2688, 1), (2689, 2), (1344.1, 1), (0.5, 2**-12)])
def test_global_scale_is_the_smallest_power_of_two_that_fits(largest, scale):
    assert global_scale(largest) == scale


def test_new_largest_weight_changes_only_its_own_block(tiny_model):
    learner = load_learner(tiny_model, ALONE, NVFP4)
    master, before = learner.masters["model.layers.0.mlp.down_proj.weight"], served(learner)
    master.view(-1)[master.abs().argmax()] *= 1.1
    learner.round_masters()
    after = served(learner)
    assert 0 < sum((before[chunk] != after[chunk]).sum() for chunk in before.chunks) <= 9


@pytest.mark.parametrize(("family", "fault"), [("granitemoe", "put_linear"), ("llama", "multiple of 16")])
def test_matrices_that_sglang_cannot_load_packed_are_refused(tmp_path, family, fault):
    model = make_model(tmp_path, warm_up_steps=0, family=family, intermediate_size=40)
    with pytest.raises(RunError, match=fault):
        load_learner(model, ALONE, NVFP4)


def test_without_awareness_the_forward_pass_sees_bf16_and_the_same_bits_are_published(tiny_model):
    aware, unaware, plain = (
        load_learner(tiny_model, ALONE, *each) for each in ([NVFP4], [NVFP4, "trainer.quantization_aware=false"], [])
    )
    batch = join(group_events(0))
    assert served(aware).checksum(ALONE) == served(unaware).checksum(ALONE)
    losses = [learner.step(batch, STEP_SETTINGS, {0: 0}).metrics.loss for learner in (aware, unaware, plain)]
    assert losses[0] != losses[1] == losses[2]


@pytest.mark.parametrize("quantization", ["fp8", "nvfp4"])
@pytest.mark.parametrize("is_mixture", [False, True], ids=["dense", "mixture"])
async def test_engine_serves_what_the_trainer_sees_through_packed_deltas(
    make_kafka_config, tiny_model, tiny_mixture, tmp_path, is_mixture, quantization
):
    chosen = f"model.quantization={quantization}"
    model = tiny_mixture if is_mixture else tiny_model
    settings = ["steps=3", "trainer.batch_groups=1", "trainer.learning_rate=1e-3", "controller.poll_s=0.1"]
    config = make_kafka_config(chosen, f"model.name={model}", f"engine.port={free_ports(1)[0]}", *settings)
    experts = [[[0, 1], [2, 3]]] * 3 if is_mixture else None
    async with (
        join_run(config, "test") as bus,
        served_engine(config, model) as _,
        running(controller.serve, config),
        running(trainer.serve, config),
    ):
        await wait_for_event(bus, "status", version=0, audited=True)
        await bus.publish(*(each for n in range(3) for each in group_events(n, run_id=bus.run_id, experts=experts)))
        assert (await wait_for_event(bus, "status", version=3, audited=True)).error is None
        assert [each.audited for each in await bus.history("status") if each.version].count(True) == 1
    await trainer.serve(config)

    write_version(bus.store, 3, tmp_path / "exported")
    learner = load_learner(model, ALONE, chosen)
    saving.load(saving.in_store(bus.store, read_checkpoint(bus.store, 3)), learner.state())
    learner.round_masters()
    torch.testing.assert_close(
        load_policy(tmp_path / "exported").state_dict(), learner.policy.model.state_dict(), atol=0, rtol=0
    )
    assert checkpoint_steps(bus.store) == [0, 3]
    assert read_manifest(bus.store, 3).checksum != read_manifest(bus.store, 0).checksum


def export(tmp_path, family, quantization):
    model = make_model(tmp_path / "model", warm_up_steps=0, family=family)
    learner = load_learner(model, ALONE, f"model.quantization={quantization}")
    store = FolderStore(tmp_path / "store")
    Publisher(store, "run").publish_first(served(learner), learner.policy.files)
    write_version(store, 0, tmp_path / "export")
    return model, learner


def test_compressed_tensors_reads_nvfp4_experts_as_the_trainer_sees_them(tmp_path):
    """`transformers` 5.27 leaves out the global scale of a stacked expert, so it cannot be the reader here."""
    _, learner = export(tmp_path, "qwen3_moe", "nvfp4")
    described = json.loads((tmp_path / "export/config.json").read_text())["quantization_config"]
    [scheme] = QuantizationConfig.model_validate(described).config_groups.values()
    stored, expert = load_file(tmp_path / "export/model.safetensors"), "model.layers.1.mlp.experts.5.up_proj."
    parts = {name.removeprefix(expert): tensor for name, tensor in stored.items() if name.startswith(expert)}
    theirs = BaseCompressor.get_value_from_registry(described["format"]).decompress(parts, scheme)["weight"]
    assert torch.equal(theirs.float(), learner.policy.model.model.layers[1].mlp.experts.gate_up_proj[5, 64:])


@pytest.mark.parametrize(
    ("family", "quantization"), [("llama", "nvfp4"), ("llama", "fp8"), ("deepseek_v3", "fp8"), ("qwen3_next", "fp8")]
)
def test_transformers_loads_the_export_as_the_weights_that_the_trainer_sees(tmp_path, family, quantization):
    model, learner = export(tmp_path, family, quantization)
    tokens = torch.arange(2, 18)[None]
    expected = load_stock(model, torch.bfloat16)
    unquantised = expected(tokens).logits
    expected.load_state_dict(learner.policy.model.state_dict())
    assert torch.equal(load_stock(tmp_path / "export", torch.bfloat16)(tokens).logits, expected(tokens).logits)
    assert not torch.equal(unquantised, expected(tokens).logits)


@given(st.integers(0, 1000), st.integers(-20, 10))
def test_fp8_is_within_half_a_step_and_exact_in_bf16(seed, exponent):
    values = torch.randn(4, 32, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    largest = values.view(4, 2, 16).abs().amax(-1)
    scales = fp8.block_scales(largest)
    assert ((largest / scales > 224) & (largest / scales <= 448) & (scales.log2() % 1 == 0)).all()
    rounded = fp8.dequantise(fp8.quantise(values, scales), scales)
    assert torch.equal(rounded, rounded.bfloat16().float())
    assert ((rounded - values).abs() <= torch.maximum(values.abs() / 16, scales.repeat_interleave(16, 1) / 1024)).all()


def test_run_that_published_modelopts_layout_goes_on_with_the_same_bits():
    """Release 0.1.0 wrote the golden folder from these masters."""
    stored = map_folder(GOLDEN)
    specs = sorted((spec for spec, _ in stored.values()), key=lambda spec: spec.name)
    policy = ShardedPolicy(GOLDEN, ALONE, load_config(None, [NVFP4]), specs)
    policy.load_master_weights(golden_masters(policy.model))
    assert policy.export(Weights.zeros(policy.specs)).checksum() == Weights(dict(stored.values())).checksum()
    torch.testing.assert_close(load_policy(GOLDEN).state_dict(), policy.model.state_dict(), atol=0, rtol=0)


def golden_masters(model):
    named = enumerate(model.named_parameters())
    return {
        name: (torch.arange(each.numel()) * (7 + n) % 101 / 500 - 0.1).view(each.shape) for n, (name, each) in named
    }


def test_matrices_that_sglang_fuses_share_a_global_scale(tiny_model):
    learner = load_learner(tiny_model, ALONE, NVFP4)
    for name in ("self_attn.k_proj", "mlp.up_proj"):
        learner.masters[f"model.layers.0.{name}.weight"].view(-1)[0] = 2688
    learner.round_masters()
    share = served(learner)
    ones = [c.spec.name.split(".")[4] for c in share.chunks if c.spec.dtype == "F32" and share[c].view("f4")[0] == 1]
    assert sorted(ones) == ["gate_proj", "k_proj", "q_proj", "up_proj", "v_proj"]

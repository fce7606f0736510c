"""SGLang's fused and sharded parameters. The contract suite checks the same against a real server."""

import hashlib
import json
from unittest.mock import create_autospec

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from structlog.testing import capture_logs

from swe_events.config.settings import ControllerConfig
from swe_events.engines.client import EngineClient, RankChecksums, ServerInfo
from swe_events.engines.errors import EngineRefused
from swe_events.engines.interface import StagedModel
from swe_events.engines.sglang import rank_patches
from swe_events.engines.sglang.layout import RankLayout
from swe_events.engines.sglang.rank_patches import RankPatcher
from swe_events.engines.sglang.updater import SglangUpdater
from swe_events.weights.patch import Patches, Write, append_write, begin_patch, end_patch, read_patch
from swe_events.weights.tensors import TensorSpec, Weights

SHAPES = {
    "model.embed_tokens.weight": (40, 4),
    **{f"a.{name}_proj.weight": shape for name, shape in {"q": (8, 4), "k": (2, 4), "v": (2, 4), "o": (4, 8)}.items()},
    "m.gate.weight": (2, 4),
    **{
        f"m.experts.{n}.{name}.weight": (4, 6) if name == "w2" else (6, 4)
        for n in (0, 1)
        for name in ("w1", "w2", "w3")
    },
    # Mamba, with 4 values, one group of 2 states, and 6 heads.
    "backbone.mixer.in_proj.weight": (18, 4),
    "backbone.mixer.conv1d.weight": (8, 1, 3),
    "backbone.mixer.out_proj.weight": (4, 4),
    "backbone.mixer.D": (6,),
    # A gated delta rule, with 2 keys and 4 values.
    "model.language_model.d.in_proj_qkv.weight": (8, 4),
    "model.language_model.d.in_proj_z.weight": (4, 4),
    "model.language_model.d.conv1d.weight": (8, 1, 3),
    "model.language_model.d.out_proj.weight": (4, 4),
    # gpt-oss stacks its experts as [in, out].
    "g.experts.gate_up_proj": (2, 4, 12),
    "g.experts.gate_up_proj_bias": (2, 12),
    "g.experts.down_proj": (2, 6, 4),
    "g.experts.down_proj_bias": (2, 4),
}
CONFIG = {"model_type": "gpt_oss", "num_key_value_heads": 1, "n_groups": 1}
SPECS = {name: TensorSpec(name=name, dtype="BF16", shape=shape) for name, shape in SHAPES.items()}


def second_rank_of_two(w):
    """Written out by hand. There is one key-value head, which both ranks hold."""
    return {
        "lm_head.weight": np.concatenate([w["model.embed_tokens.weight"][32:], np.zeros((24, 4), np.uint16)]),
        "a.qkv_proj.weight": np.concatenate([w["a.q_proj.weight"][4:], w["a.k_proj.weight"], w["a.v_proj.weight"]]),
        "a.o_proj.weight": w["a.o_proj.weight"][:, 4:],
        "m.gate.weight": w["m.gate.weight"],
        "m.experts.w13_weight": np.array(
            [[w[f"m.experts.{n}.{name}.weight"][3:] for name in ("w1", "w3")] for n in (0, 1)]
        ),
        "m.experts.w2_weight": np.array([w[f"m.experts.{n}.w2.weight"][:, 3:] for n in (0, 1)]),
        "model.mixer.in_proj.weight": w["backbone.mixer.in_proj.weight"][[2, 3, 6, 7, 8, 9, 10, 11, 15, 16, 17]],
        "model.mixer.conv1d.weight": w["backbone.mixer.conv1d.weight"][2:],
        "model.mixer.D": w["backbone.mixer.D"][3:],
        "model.d.conv1d.weight": w["model.language_model.d.conv1d.weight"][[1, 3, 6, 7]],
        "model.d.in_proj_qkvz.weight": np.concatenate(
            [
                w["model.language_model.d.in_proj_qkv.weight"][[1, 3, 6, 7]],
                w["model.language_model.d.in_proj_z.weight"][2:],
            ]
        ),
        "g.experts.w13_weight": w["g.experts.gate_up_proj"].swapaxes(1, 2)[:, 6:],
        "g.experts.w13_weight_bias": w["g.experts.gate_up_proj_bias"][:, 6:],
        "g.experts.w2_weight": w["g.experts.down_proj"].swapaxes(1, 2)[:, :, 3:],
        "g.experts.w2_weight_bias": np.zeros((2, 4), np.uint16),
    }


@given(st.integers(0, 1000))
def test_rank_patch_turns_a_ranks_old_parameters_into_its_new(tmp_path_factory, seed):
    rng, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("patches")
    weights = {name: rng.integers(1 << 16, size=shape, dtype=np.uint16) for name, shape in SHAPES.items()}
    held = {name: each.flatten() for name, each in second_rank_of_two(weights).items()}
    for patch in "12":
        with (folder / patch).open("wb") as file:
            begin_patch(file)
            for name, each in weights.items():
                start, count = rng.integers(each.size - 4), rng.integers(1, 5)
                positions = (
                    rng.choice(each.size - start, count, replace=False).astype(np.uint32)
                    if rng.random() < 0.7
                    else None
                )
                values = rng.integers(1 << 16, size=count, dtype=np.uint16)
                each.reshape(-1)[start + (np.arange(count) if positions is None else positions)] = values
                append_write(file, Write(name, "BF16", start, positions, values))
            end_patch(file)
    layouts = [RankLayout(SPECS.values(), CONFIG, rank, ranks=2) for rank in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        if seed % 2:  # As if the parameters had billions of elements.
            patch.setattr(rank_patches, "_WINDOW", 8)
            patch.setattr(rank_patches, "_WRITE_ELEMENTS", 2)
        patcher = RankPatcher([{name: layout.parameter(name) for name in held} for layout in layouts])
        patcher.write([folder / "1", folder / "2"], [folder / "other", folder / "rank"])
    for write in read_patch(folder / "rank"):
        held[write.tensor][write.start + write.positions] = write.values
    assert all(np.array_equal(held[name], each.flatten()) for name, each in second_rank_of_two(weights).items())


@pytest.mark.parametrize("name", ["a.rotary_emb.cos_sin_cache", "b.qkv_proj.weight", "x.experts.w2_weight"])
def test_parameter_that_is_not_made_of_published_weights_has_no_layout(name):
    assert RankLayout(SPECS.values(), CONFIG).parameter(name) is None


@pytest.fixture
def staged(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    rng = np.random.default_rng(0)
    bits = {spec: rng.integers(1 << 16, size=np.prod(spec.shape), dtype=np.uint16) for spec in SPECS.values()}
    unused = {name for name in SPECS if name.endswith("out_proj.weight")}
    return StagedModel(1, tmp_path, Weights(bits), frozenset(unused))


def engine_holding(staged, *other_tensors):
    """A client of an SGLang whose rank reports the parameters above, and these other tensors."""
    held = second_rank_of_two({name: staged.weights.bits[name].reshape(shape) for name, shape in SHAPES.items()})
    checksums = {name: hashlib.sha256(bits.tobytes()).hexdigest() for name, bits in held.items()}
    engine = create_autospec(EngineClient, instance=True, url="http://engine")
    engine.server_info.return_value = ServerInfo(is_local=False, overlaps_steps=False, expert_parallel_size=1)
    engine.checksums.return_value = [RankChecksums(checksums | dict.fromkeys(other_tensors, "0"), 1, 2)]
    engine.run_in_plugin.return_value = engine.checksums.return_value
    return engine


@pytest.mark.anyio
async def test_tensor_without_a_rule_is_named_and_turns_patches_into_reloads(staged, tmp_path):
    engine = engine_holding(staged, "layers.3.folded", "visual.blocks.0.weight", "model.norm.gemma_weight")
    updater = SglangUpdater(engine, ControllerConfig(sglang_plugin=True))
    with capture_logs() as logged:
        await updater.audit(staged)
        await updater.audit(staged)
    assert [entry["tensors"] for entry in logged] == [["layers.*.folded"]]
    await updater.update(staged, Patches(paths=[tmp_path / "patch"], base_version="0"))
    assert (engine.load_folder.await_count, engine.apply_patches.await_count) == (1, 0)


@pytest.mark.anyio
async def test_published_tensor_that_no_parameter_holds_is_refused_by_name(staged):
    updater = SglangUpdater(engine_holding(staged), ControllerConfig())
    with pytest.raises(EngineRefused, match=r"no parameter that we know to hold .*out_proj"):
        await updater.audit(staged._replace(unused=frozenset()))


@pytest.mark.anyio
async def test_engine_that_would_keep_a_stale_router_scale_stays_paused(staged):
    engine = engine_holding(staged, "layers.0.router.norm.weight")
    engine.apply_patches.side_effect = EngineRefused("unknown handler")
    with pytest.raises(EngineRefused, match=r"install swe-events.*never updates layers\.0\.router\.norm\.weight"):
        await SglangUpdater(engine, ControllerConfig()).load(staged)
    engine.resume.assert_not_awaited()

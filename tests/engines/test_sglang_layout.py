"""SGLang's fused and sharded parameters. The contract suite checks the same against a real server."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from swe_events.engines.sglang.layout import RankLayout
from swe_events.engines.sglang.rank_patches import write_rank_patch
from swe_events.weights.patch import Write, append_write, begin_patch, end_patch, read_patch
from swe_events.weights.tensors import TensorSpec

SHAPES = {
    "model.embed_tokens.weight": (40, 4),
    **{f"a.{name}_proj.weight": shape for name, shape in {"q": (8, 4), "k": (2, 4), "v": (2, 4), "o": (4, 8)}.items()},
    "m.gate.weight": (2, 4),
    **{
        f"m.experts.{n}.{name}.weight": (4, 6) if name == "w2" else (6, 4)
        for n in (0, 1)
        for name in ("w1", "w2", "w3")
    },
}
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
    layout = RankLayout(SPECS, key_value_heads=1, rank=1, ranks=2)
    write_rank_patch([folder / "1", folder / "2"], {name: layout.parameter(name) for name in held}, folder / "rank")
    for write in read_patch(folder / "rank"):
        held[write.tensor][write.start + write.positions] = write.values
    assert all(np.array_equal(held[name], each.flatten()) for name, each in second_rank_of_two(weights).items())


@pytest.mark.parametrize("name", ["a.rotary_emb.cos_sin_cache", "b.qkv_proj.weight", "x.experts.w2_weight"])
def test_parameter_that_is_not_made_of_published_weights_has_no_layout(name):
    assert RankLayout(SPECS, 1).parameter(name) is None

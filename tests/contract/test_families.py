"""The current families on two ranks of real SGLang, with those that it cannot sample from on a CPU, and why not."""

import re
from contextlib import suppress

import pytest

from swe_events.config import load_config
from swe_events.engines.errors import EngineUnavailable
from swe_events.engines.generation import GenerationRequest
from swe_events.engines.sglang.layout import is_in_tower
from swe_events.errors import RunError
from swe_events.events import Sampling
from tests.contract.rig import endless_model, open_rig
from tests.contract.servers import FLAGS, SHAPES, needs_sglang, sglang_server
from tests.harness import eventually
from tests.tiny import CURRENT_FAMILIES

pytestmark = [needs_sglang, pytest.mark.anyio, pytest.mark.timeout(600)]

NEVER_STARTS = ["deepseek_v32", "glm_moe_dsa"]
UNCONFIRMED = {"kimi_k25", "glm4_moe", "qwen3_5_moe", "gemma4", "nemotron_h"}
UNCONFIRMED |= {"granitemoehybrid", "kimi_linear"}
# What SGLang's log names when it fails at the first forward pass.
MISSING_KERNEL = {
    "minimax_m2": "rms_sumsq_serial",
    "qwen3_next": "causal_conv1d_fn_cpu",
    "qwen3_5": "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "qwen3_5_moe": "fused_qkvzba_split_reshape_cat_contiguous_cpu",
    "gemma4": "gemma_qkv_rmsnorm_cpu",
    "nemotron_h": "causal_conv1d_fn",
    "granitemoehybrid": "causal_conv1d_fn",
    "kimi_linear": "causal_conv1d_update_cpu",
}
# The tensors that no rule covers, and for whose sake every update is a reload.
UNVERIFIED = {
    "gemma4": {"qkv_proj.weight", "k_norm.weight"},
    "nemotron_h": {"mixer.A"},
    "granitemoehybrid": {"mamba.A"},
}


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(name, marks=pytest.mark.xfail(name in UNCONFIRMED, reason="it has not yet passed on two ranks"))
        for name in CURRENT_FAMILIES
        if name not in NEVER_STARTS
    ],
)
async def test_update_leaves_every_tensor_as_a_full_load_would(tmp_path, checked_requests, family):
    model = endless_model(tmp_path / "model", family, **SHAPES.get(family, {}))
    async with (
        sglang_server(load_config(), model, tmp_path, 2, [*FLAGS.get(family, []), "--skip-server-warmup"]) as url,
        open_rig(url, model, "controller.sglang_plugin=true") as rig,
    ):
        before = await rig.engine.checksums()
        rig.stage(share=0.05)
        rig.stage(share=0.9, flip=0x40)
        checked_requests.clear()
        assert not (await rig.updater.catch_up(rig.copy, audit=False)).audited  # So it was no full load.
        assert ("/update_weights_from_disk" in dict(checked_requests)) == (family in UNVERIFIED)
        found = await rig.audit()
        assert {".".join(name.split(".")[-2:]) for name in found.unverified} == UNVERIFIED.get(family, set())

        after = await rig.engine.checksums()
        derived = [name for name in after[0].by_name if re.search(r"gemma_weight|router\.norm|\.A$", name)]
        assert [name for name in derived if after[0].by_name[name] == before[0].by_name[name]] == []
        await rig.updater.engine.load(rig.copy.model)
        assert text_model(await rig.engine.checksums()) == text_model(after)

        if family in MISSING_KERNEL:  # Once SGLang samples from it, it belongs in `test_contract.SAMPLED`.
            sampling = Sampling(temperature=1, top_p=1, top_k=1024, max_new_tokens=2, seed=0)
            with suppress(EngineUnavailable):
                await rig.engine.generate([GenerationRequest([9, 10, 11], sampling)], [], 2)
            await eventually(lambda: MISSING_KERNEL[family] in scheduler_failure(tmp_path / "sglang.log"))


def text_model(ranks):
    return [{name: checksum for name, checksum in rank.by_name.items() if not is_in_tower(name)} for rank in ranks]


def scheduler_failure(log):
    return log.read_text().partition("Scheduler hit an exception")[2]


@pytest.mark.parametrize("family", NEVER_STARTS)
async def test_sparse_attention_does_not_start_without_a_gpu(tmp_path, family):
    with pytest.raises(RunError):
        async with sglang_server(load_config(), endless_model(tmp_path / "model", family), tmp_path):
            pass
    assert re.search("_dsa_kv_cache_dtype_default.*get_device_capability", (tmp_path / "sglang.log").read_text(), re.S)

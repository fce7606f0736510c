"""Quantised checkpoints load as `from_pretrained` dequantises them, and a run publishes them unquantised."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from transformers import CompressedTensorsConfig, FineGrainedFP8Config, Mxfp4Config

from swe_events.errors import RunError
from swe_events.models.building import load_model
from swe_events.models.hub import check_model
from swe_events.store.folder import FolderStore
from swe_events.weights.chain import write_version
from tests.quantised import write_block_fp8, write_int4, write_mxfp4
from tests.round_trip import (
    CPU,
    assert_same_weights,
    check_engine_follows,
    publish_versions,
    shapes_in,
    state_of,
    tensors_in,
)
from tests.tiny import load_stock, make_model

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

FORMATS = {
    "fp8": ("deepseek_v3", write_block_fp8, lambda: FineGrainedFP8Config(dequantize=True)),
    "int4": ("kimi_k25", write_int4, lambda: CompressedTensorsConfig(dequantize=True)),
    "mxfp4": ("gpt_oss", write_mxfp4, lambda: Mxfp4Config(dequantize=True)),
}


@pytest.mark.parametrize("name", FORMATS)
def test_checkpoint_loads_as_transformers_dequantises_it_and_is_published_in_bf16(name, tmp_path):
    family, write, dequantising = FORMATS[name]
    plain = make_model(tmp_path / "plain", warm_up_steps=0, family=family, **{"v_head_dim": 8} if name == "fp8" else {})
    folder = write(plain, tmp_path / "quantised")
    model = load_model(folder, CPU)
    stock = type(model).from_pretrained(folder, dtype=torch.float32, quantization_config=dequantising())
    assert_same_weights(state_of(model), stock.float())

    store = FolderStore(tmp_path / "store", is_durable=False)
    manifests, states = publish_versions(folder, store)
    check_engine_follows(folder, store, manifests, states, tmp_path / "node")
    write_version(store, 0, tmp_path / "export")
    assert shapes_in(tmp_path / "export") == shapes_in(plain)
    assert "quantization_config" not in (tmp_path / "export/config.json").read_text()
    rounded = {name: each.bfloat16() for name, each in load_stock(tmp_path / "export").named_parameters()}
    assert_same_weights(rounded, stock.bfloat16())


@pytest.mark.parametrize("block", [(24, 24), (40, 40)], ids=["scales-divide-the-size", "scales-do-not"])
def test_fp8_matrix_whose_last_blocks_are_partial_loads_and_so_does_an_mtp_head(tmp_path, block):
    """As DeepSeek-V3 and Kimi K2 have 576 rows in blocks of 128."""
    plain = make_model(tmp_path / "plain", warm_up_steps=0, intermediate_size=90)
    matrix, extra = "model.layers.0.mlp.up_proj.weight", "model.layers.2.eh_proj.weight"
    save_file(tensors_in(plain) | {extra: torch.randn(50, 32)}, plain / "model.safetensors")
    folder = write_block_fp8(plain, tmp_path / "quantised", block)

    def expected(name):
        codes, scales = tensors_in(folder)[name], tensors_in(folder)[f"{name}_scale_inv"]
        rows, columns = (torch.arange(size) // step for size, step in zip(codes.shape, block, strict=True))
        return codes.float() * scales[rows][:, columns]

    assert torch.equal(load_model(folder, CPU).state_dict()[matrix], expected(matrix))
    store = FolderStore(tmp_path / "store", is_durable=False)
    publish_versions(folder, store)
    write_version(store, 2, tmp_path / "export")
    assert torch.equal(tensors_in(tmp_path / "export")[extra], expected(extra).bfloat16())


@pytest.mark.parametrize(
    ("described", "named"),
    [
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotation"),
    ],
)
def test_other_quantisation_is_refused_by_name(other_model, tmp_path, described, named):
    shutil.copytree(other_model, tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": described}))
    for load in (lambda: check_model(str(tmp_path)), lambda: load_model(tmp_path, CPU)):
        with pytest.raises(RunError, match=f"is quantised with .*{named}"):
            load()

"""Quantised copies of a tiny model's folder, in the formats that models are published in."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
"""The magnitudes of a 4-bit float. Its top bit is the sign."""


def write_block_fp8(source, target, block=(4, 4)):
    """As DeepSeek-V3 and Kimi K2: the projections in FP8, with an fp32 scale for each block, whole or not."""

    def quantise(name, weight):
        rows, columns = weight.shape
        padded = torch.nn.functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
        blocks = padded.unflatten(1, (-1, block[1])).unflatten(0, (-1, block[0]))
        scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
        codes = (blocks / scales).view(padded.shape)[:rows, :columns].to(torch.float8_e4m3fn)
        return {name: codes, f"{name}_scale_inv": scales[:, 0, :, 0]}

    described = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return _rewrite(source, target, r"layers\..*(proj|proj_with_mqa|\.w[123])\.weight$", quantise, described)


def write_int4(source, target, group=16):
    """As Kimi K2 Thinking and K2.5: the routed experts in compressed-tensors' packed integers."""

    def quantise(name, weight):
        groups = weight.float().unflatten(1, (-1, group))
        scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16()
        codes = (groups / scales).round().clamp(-8, 7).long().view(len(weight), -1, 8) + 8
        packed = (codes << 4 * torch.arange(8)).sum(-1).to(torch.int32)
        return {f"{name}_packed": packed, f"{name}_scale": scales[..., 0], f"{name}_shape": torch.tensor(weight.shape)}

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    described = {
        **{"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"},
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj.*"],
    }
    return _rewrite(source, target, r"\.experts\.\d+\..*\.weight$", quantise, described)


def write_mxfp4(source, target):
    """As gpt-oss: the stacked experts in 4-bit floats, with a power of two as the scale of each 32."""

    def quantise(name, weight):
        groups = weight.float().mT.unflatten(-1, (-1, 32))
        exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil()
        scaled = groups / exponents.exp2()
        codes = (scaled.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (scaled < 0)
        blocks = codes[..., 0::2] | codes[..., 1::2] << 4
        return {f"{name}_blocks": blocks.byte(), f"{name}_scales": (exponents[..., 0] + 127).byte()}

    return _rewrite(source, target, r"\.experts\.(gate_up|down)_proj$", quantise, {"quant_method": "mxfp4"})


def _rewrite(source, target, pattern, quantise, described):
    shutil.copytree(source, target, dirs_exist_ok=True)
    tensors = {}
    for name, tensor in load_file(source / "model.safetensors").items():
        tensors |= quantise(name, tensor) if re.search(pattern, name) else {name: tensor}
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, target / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = described
    (target / "config.json").write_text(json.dumps(config, indent=2))
    return target

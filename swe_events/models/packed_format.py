"""How NVFP4 weights are stored in a model folder: ModelOpt's layout, which SGLang loads. Imports no torch.

A packed matrix is three tensors: its 4-bit codes, two to a byte, a scale for each block of 16, and one global scale.
"""

import re
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from swe_events.weights.tensors import TensorSpec

BLOCK = 16
BLOCK_SCALES = "_scale"
GLOBAL_SCALE = "_scale_2"
"""The suffixes that, added to a packed matrix's name, give the names of its two scale tensors."""

_FUSED = {r"\.[qkv]_proj\.": ".qkv_proj.", r"\.(gate_proj|up_proj|w1|w3)\.": ".gate_up_proj."}
_PROJECTION = re.compile(r".*\.((q|k|v|qkv|o|gate|up|gate_up|down)_proj|w[123])\.weight")


def quantization_config(model_type: str) -> dict[str, Any]:
    """The `quantization_config` entry of config.json.

    Only weights are quantised, as the trainer could not reproduce an engine's rounded activations.
    """
    ignored = ["lm_head", "*.gate"]
    if model_type in ("deepseek_v3", "kimi_k2"):  # SGLang cannot merge their attention matrices if those are quantised.
        ignored.append("*.self_attn.*")
    return {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": BLOCK, "ignore": ignored}


def is_ignored(name: str, model_type: str) -> bool:
    """Whether this tensor is on the list of those left unquantised."""
    return any(fnmatchcase(name, f"{pattern}.weight") for pattern in quantization_config(model_type)["ignore"])


def is_projection(name: str) -> bool:
    """Whether this is the weight of an attention or MLP projection."""
    return bool(_PROJECTION.fullmatch(name))


def fused_name(name: str) -> str:
    """The name of the matrix that SGLang fuses this one into, or its own name if it is not fused.

    Fused matrices must share one global scale, as SGLang keeps only the largest of their scales.
    """
    for parts, whole in _FUSED.items():
        name = re.sub(parts, whole, name)
    return name


def packed_specs(name: str, shape: tuple[int, ...]) -> list[TensorSpec]:
    """The three tensors that store a matrix of this shape: codes, block scales and global scale."""
    return [
        TensorSpec(name=name, dtype="U8", shape=(*shape[:-1], shape[-1] // 2)),
        TensorSpec(name=name + BLOCK_SCALES, dtype="F8_E4M3", shape=(*shape[:-1], shape[-1] // BLOCK)),
        TensorSpec(name=name + GLOBAL_SCALE, dtype="F32", shape=()),
    ]


def unpacked_shape(codes: TensorSpec) -> tuple[int, ...]:
    """The shape of the matrix that has these 4-bit codes, two to a byte."""
    return (*codes.shape[:-1], 2 * codes.shape[-1])


def packed_tensors(names: Collection[str]) -> Mapping[str, str]:
    """Map each tensor name that is part of a packed matrix to the name of that matrix."""
    matrices = [name for name in names if name + GLOBAL_SCALE in names]
    return {matrix + suffix: matrix for matrix in matrices for suffix in ("", BLOCK_SCALES, GLOBAL_SCALE)}

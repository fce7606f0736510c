"""How quantised weights are stored in a model folder. Imports no torch.

A packed matrix is several tensors: its codes, a scale for each block of them, and in NVFP4 one global scale.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from swe_events.weights.tensors import TensorSpec

NVFP4_BLOCK = 16
"""NVFP4 has a scale for each run of this many weights in a row."""
FP8_BLOCKS = (128, 64, 32, 16)
"""FP8 has a scale for each square of weights. Its side is the first of these that divides all the matrices."""

_FUSED = {r"\.[qkv]_proj\.": ".qkv_proj.", r"\.(gate_proj|up_proj|w1|w3)\.": ".gate_up_proj."}
_PROJECTION = re.compile(r".*\.((q|k|v|qkv|o|gate|up|gate_up|down)_proj|w[123])\.weight")


class Packing(NamedTuple):
    """A layout of packed matrices: the suffixes that, added to a matrix's name, give the names of its tensors."""

    codes: str
    scales: str
    global_scale: str | None = None

    def names(self, matrix: str) -> list[str]:
        return [matrix + suffix for suffix in self if suffix is not None]

    def specs(self, matrix: str, shape: tuple[int, ...], block: int) -> list[TensorSpec]:
        """The tensors that store a matrix of this shape."""
        rows, columns = shape
        if self == FP8:
            parts = [("F8_E4M3", shape), ("F32", (rows // block, columns // block))]
        else:
            parts = [("U8", (rows, columns // 2)), ("F8_E4M3", (rows, columns // block))]
            parts.append(("F32", () if self == MODELOPT_NVFP4 else (1,)))
        named = zip(self.names(matrix), parts, strict=True)
        return [TensorSpec(name=name, dtype=dtype, shape=shape) for name, (dtype, shape) in named]


FP8 = Packing("", "_scale_inv")
"""DeepSeek-V3's layout, which Kimi K2 has too."""
NVFP4 = Packing("_packed", "_scale", "_global_scale")
"""The layout of compressed-tensors. Its global scale is a divisor."""
MODELOPT_NVFP4 = Packing("", "_scale", "_scale_2")
"""ModelOpt's layout. Only runs that began on release 0.1.0 publish it."""


def packed_matrices(names: Collection[str]) -> dict[str, Packing]:
    """The packed matrices among tensors of these names, each with its layout."""
    found: dict[str, Packing] = {}
    for packing in (FP8, NVFP4, MODELOPT_NVFP4):
        last = packing.global_scale or packing.scales
        found |= {name.removesuffix(last): packing for name in names if name.endswith(f".weight{last}")}
    return found


def unpacked_shape(codes: TensorSpec) -> tuple[int, ...]:
    """The shape of the matrix that has these codes. Those that are stored as integers are two to a byte."""
    return codes.shape if codes.dtype.startswith("F8") else (*codes.shape[:-1], 2 * codes.shape[-1])


def quantization_config(packing: Packing, block: int, unquantised: Iterable[TensorSpec]) -> dict[str, Any]:
    """The `quantization_config` entry of config.json."""
    matrices = (spec.name for spec in unquantised if spec.name.endswith(".weight") and len(spec.shape) > 1)
    ignored = sorted({"lm_head", *(name.removesuffix(".weight") for name in matrices)})
    if packing == FP8:
        described = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        return described | {"weight_block_size": [block, block], "modules_to_not_convert": ignored}
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": block}
    weights |= {"symmetric": True, "dynamic": False}
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "ignore": ignored,
    }


def is_projection(name: str) -> bool:
    """Whether this is the weight of an attention or MLP projection."""
    return bool(_PROJECTION.fullmatch(name))


def fused_name(name: str) -> str:
    """The name of the matrix that SGLang fuses this one into, or its own name if it is not fused.

    Fused matrices must share one global scale, as SGLang's kernels take only one.
    """
    for parts, whole in _FUSED.items():
        name = re.sub(parts, whole, name)
    return name

"""The tensors in a model folder's files, as they would be if the checkpoint were not quantised.

A quantised matrix is stored as several tensors, such as its codes and their scales. Here it is one tensor, under the
name that it had before it was quantised, and it is dequantised only when it is read.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from swe_events.errors import RunError
from swe_events.models import fp8, nvfp4
from swe_events.models.hub import check_quantization, read_config, weight_files
from swe_events.models.packed_format import (
    FP8,
    MODELOPT_NVFP4,
    NVFP4,
    NVFP4_BLOCK,
    Packing,
    packed_matrices,
    unpacked_shape,
)
from swe_events.weights.tensor_file import map_tensors
from swe_events.weights.tensors import BadWeights, Bits, TensorSpec

FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TORCH_DTYPES = FLOAT_DTYPES | {
    **{"F64": torch.float64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
    **{"F8_E8M0": torch.float8_e8m0fnu, "BOOL": torch.bool, "U8": torch.uint8},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}
DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}

_ACTIVATION_SCALES = (
    *("activation_scale", ".qscale_act", ".input_scale", ".input_zero_point", ".input_global_scale"),
    *(".k_scale", ".v_scale"),
)
"""How the names end of the scales that a quantised checkpoint has for activations and the KV cache."""

Shape = tuple[int, ...]
Mapped = Mapping[str, tuple[TensorSpec, Bits]]


class _Quantised(NamedTuple):
    """One quantised matrix."""

    name: str
    shape: Shape
    parts: Iterable[str]
    """The names of the tensors that store it."""
    read: Callable[[torch.dtype], Tensor]


class StoredTensors:
    """A model folder's tensors. They are memory-mapped, so only those that are read take memory."""

    def __init__(self, folder: Path) -> None:
        self._mapped = map_folder(folder)
        quantization = read_config(folder).get("quantization_config") if (folder / "config.json").exists() else None
        matrices = list(_quantised_matrices(self._mapped, quantization, folder))
        self._quantised = {matrix.name: matrix for matrix in matrices}
        hidden = {part for matrix in matrices for part in matrix.parts}
        hidden |= {name for name in self._mapped if matrices and name.endswith(_ACTIVATION_SCALES)}
        self._plain = {name: spec for name, (spec, _) in self._mapped.items() if name not in hidden}
        self.shapes = {name: spec.shape for name, spec in self._plain.items()}
        self.shapes |= {matrix.name: matrix.shape for matrix in matrices}
        self.dtypes = {name: spec.dtype for name, spec in self._plain.items()}
        """The safetensors dtypes of the tensors that are not quantised."""

    def read(self, name: str, dtype: torch.dtype = torch.float32) -> Tensor:
        """A tensor's values, flat. A quantised tensor is dequantised to `dtype`, and any other keeps its own."""
        if name in self._quantised:
            return self._quantised[name].read(dtype).detach().reshape(-1)
        return _shaped(self._mapped, name).view(-1)

    def bits(self, name: str, dtype: torch.dtype) -> Bits:
        """Like `read`, but as raw bits, which any dtype has."""
        if name in self._plain:
            return self._mapped[name][1]
        bits: Bits = self.read(name, dtype).view(torch.uint8).numpy().view(f"<u{dtype.itemsize}")
        return bits


def map_folder(folder: Path) -> dict[str, tuple[TensorSpec, Bits]]:
    """Memory-map every tensor in a folder's weight files, by name."""
    files = (map_tensors(path) for path in weight_files(folder))
    return {spec.name: (spec, bits) for tensors in files for spec, bits in tensors.items()}


def as_tensor(bits: Bits, dtype: str) -> Tensor:
    """View raw bits as a tensor of a safetensors dtype, without copying."""
    with warnings.catch_warnings(action="ignore"):  # torch warns of read-only memory, which we only read.
        return torch.from_numpy(bits).view(TORCH_DTYPES[dtype])


def read_packed(mapped: Mapped, matrix: str, packing: Packing) -> Tensor:
    """The values, flat and in fp32, of a matrix in a layout that a run publishes."""
    codes, scales, *global_scale = (_shaped(mapped, name) for name in packing.names(matrix))
    if packing == FP8:
        return fp8.dequantise(codes, scales.repeat_interleave(len(codes) // len(scales), dim=0)).view(-1)
    blocks = nvfp4.Blocks(codes.view(-1, NVFP4_BLOCK // 2), scales.view(torch.uint8).view(-1))
    return nvfp4.dequantise(blocks, global_scale[0].item() ** (-1 if packing == NVFP4 else 1)).view(-1)


def _shaped(mapped: Mapped, name: str) -> Tensor:
    spec, bits = mapped[name]
    return as_tensor(bits, spec.dtype).view(spec.shape)


def _quantised_matrices(mapped: Mapped, quantization: dict[str, Any] | None, folder: Path) -> Iterator[_Quantised]:
    if not quantization or quantization.get("quant_algo") == "W4A16_NVFP4":
        return _modelopt_matrices(mapped)
    check_quantization(quantization, folder)
    if quantization["quant_method"] == "compressed-tensors":
        return _compressed_matrices(mapped, quantization)
    if quantization["quant_method"] == "mxfp4":
        return _mxfp4_matrices(mapped)
    return _fp8_matrices(mapped, quantization.get("weight_block_size"))


def _modelopt_matrices(mapped: Mapped) -> Iterator[_Quantised]:
    def read(name: str, dtype: torch.dtype) -> Tensor:
        return read_packed(mapped, name, MODELOPT_NVFP4).to(dtype)

    for name in (name for name, packing in packed_matrices(mapped).items() if packing == MODELOPT_NVFP4):
        shape = unpacked_shape(mapped[name][0])
        expected = MODELOPT_NVFP4.specs(name, shape, NVFP4_BLOCK)
        if any(spec.name not in mapped or mapped[spec.name][0] != spec for spec in expected):
            raise BadWeights(f"{name} is packed, but not as NVFP4 of the shape {shape}")
        yield _Quantised(name, shape, MODELOPT_NVFP4.names(name), partial(read, name))


def _fp8_matrices(mapped: Mapped, block: list[int] | None) -> Iterator[_Quantised]:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    def read(name: str, scales_name: str, dtype: torch.dtype) -> Tensor:
        codes = _shaped(mapped, name)
        scales = _shaped(mapped, scales_name)
        padded = _in_whole_blocks(codes, scales, block)
        values = _convert(Fp8Dequantize(None), "weight", {"weight": padded, "weight_scale_inv": scales}, dtype)
        return values if padded is codes else values[..., : codes.shape[-2], : codes.shape[-1]]

    for name, (spec, _) in mapped.items():
        module = name.removesuffix(".weight")
        scale_names = (f"{name}_scale_inv", f"{module}.scale", f"{module}.qscale_weight")
        scales_name = next((scales for scales in scale_names if scales in mapped), None)
        if scales_name and spec.dtype not in FLOAT_DTYPES:
            shape = unpacked_shape(spec) if spec.dtype == "I8" else spec.shape  # Some hold their experts in 4 bits.
            yield _Quantised(name, shape, (name, scales_name), partial(read, name, scales_name))


def _in_whole_blocks(codes: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """Pad a matrix whose last blocks are partial, such as DeepSeek's of 576 rows in blocks of 128.

    `transformers` takes the block size to be the matrix's size over the number of scales, which needs whole blocks.
    """
    if not block or not codes.is_floating_point() or scales.dim() < 2:
        return codes
    rows, columns = codes.shape[-2:]
    grid = (math.ceil(rows / block[0]), math.ceil(columns / block[1]))
    if scales.shape[-2:] != grid or not (rows % block[0] or columns % block[1]):
        return codes
    return nn.functional.pad(codes.view(torch.uint8), (0, -columns % block[1], 0, -rows % block[0])).view(codes.dtype)


def _mxfp4_matrices(mapped: Mapped) -> Iterator[_Quantised]:
    from transformers.integrations.mxfp4 import Mxfp4Dequantize

    def read(name: str, dtype: torch.dtype) -> Tensor:
        leaf = name.rpartition(".")[2]
        parts = {leaf + suffix: _shaped(mapped, name + suffix) for suffix in ("_blocks", "_scales")}
        return _convert(Mxfp4Dequantize(None), leaf, parts, dtype)

    for blocks, (spec, _) in mapped.items():
        name = blocks.removesuffix("_blocks")
        if name != blocks and f"{name}_scales" in mapped:
            experts, outputs, groups, size = spec.shape
            shape = (experts, 2 * groups * size, outputs)
            yield _Quantised(name, shape, (blocks, f"{name}_scales"), partial(read, name))


def _compressed_matrices(mapped: Mapped, quantization: dict[str, Any]) -> Iterator[_Quantised]:
    try:
        from transformers.integrations.compressed_tensors import CompressedTensorsDequantize, get_experts_scheme
    except ImportError as error:
        raise RunError("this transformers cannot dequantise compressed-tensors; install 5.27 or later") from error
    from transformers.quantizers.auto import AutoHfQuantizer

    quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
    experts_scheme = get_experts_scheme(quantizer.compressor.quantization_config)
    leaves = [*quantizer.serialized_names["weight"], "weight_g_idx"]

    def read(parts: dict[str, str], is_expert: bool, dtype: torch.dtype) -> Tensor:
        operation = CompressedTensorsDequantize(quantizer, experts_scheme if is_expert else None)
        return _convert(operation, "weight", {leaf: _shaped(mapped, name) for leaf, name in parts.items()}, dtype)

    for module in (name.removesuffix("weight_scale") for name in mapped if name.endswith(".weight_scale")):
        parts = {leaf: module + leaf for leaf in leaves if module + leaf in mapped}
        if "weight_shape" in parts:
            shape = tuple(_shaped(mapped, parts["weight_shape"]).tolist())
        elif "weight_packed" in parts:  # The 4-bit floats, two to a byte, are stored without their shape.
            shape = unpacked_shape(mapped[parts["weight_packed"]][0])
        else:
            shape = mapped[module + "weight"][0].shape
        yield _Quantised(module + "weight", shape, parts.values(), partial(read, parts, ".experts." in module))


def _convert(operation: Any, leaf: str, parts: dict[str, Tensor], dtype: torch.dtype) -> Tensor:
    """Run a dequantiser of `transformers` on one matrix. It takes its dtype from the parameter that it loads into."""
    target = nn.Module()
    target.register_parameter(leaf, nn.Parameter(torch.empty(0, dtype=dtype)))
    converted = operation.convert(
        parts, source_patterns=list(parts), target_patterns=[leaf], full_layer_name=leaf, model=target
    )
    # Older releases, such as the one that SGLang pins, return a list or ignore the dtype.
    values: Tensor = converted[leaf][0] if isinstance(converted[leaf], list) else converted[leaf]
    return values.to(dtype)

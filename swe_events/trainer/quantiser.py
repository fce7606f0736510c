"""FP8 and NVFP4 in the trainer: each rank quantises its rows of the fp32 master weights, and keeps the result.

To publish weights is to write them to the object store for the engines. A tensor's published name is the one that it
has in the model's Hugging Face files. A parameter may hold many published matrices, as stacked experts do.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swe_events.errors import RunError
from swe_events.models import fp8, nvfp4
from swe_events.models.dtensors import first_row, local, sharded_like
from swe_events.models.packed_format import (
    FP8,
    FP8_BLOCKS,
    NVFP4,
    NVFP4_BLOCK,
    fused_name,
    is_projection,
    packed_matrices,
    quantization_config,
)
from swe_events.models.slices import Axis, PublishedTensor, Slice
from swe_events.trainer.distributed import Ranks
from swe_events.weights.tensors import TensorSpec


class Quantiser:
    """Quantises the decoder layers' projections, and holds this rank's codes and their scales."""

    def __init__(
        self,
        placed: Mapping[str, PublishedTensor],
        layers: Sequence[nn.Module],
        quantization: str | None,
        published: Sequence[TensorSpec],
        ranks: Ranks,
    ) -> None:
        """Choose among the model's `placed` tensors. A run that has `published` any keeps its matrices and layout."""
        self._ranks = ranks
        kept = packed_matrices({spec.name for spec in published}) if quantization else {}
        self._packing = next(iter(kept.values()), FP8 if quantization == "fp8" else NVFP4)
        names = kept or (_quantisable(placed, layers) if quantization else [])
        self.matrices = {name: placed[name] for name in sorted(names)}
        self._block = self._choose_block()
        self._names: defaultdict[Tensor, list[str]] = defaultdict(list)
        for name, matrix in self.matrices.items():
            self._names[matrix.slices[0].tensor].append(name)
        is_fp8 = self._packing == FP8
        self._codes = {each: _narrower(each, 1 if is_fp8 else 2, torch.uint8) for each in self._names}
        # Every row has scales, also in FP8, so that they are sharded as the rows are.
        self._scales = {
            each: _narrower(each, self._block, torch.float32 if is_fp8 else torch.uint8) for each in self._names
        }
        self._global_scales = torch.zeros(len(self.matrices), device=ranks.device)
        self.specs: list[TensorSpec] = []
        self.placed: dict[str, PublishedTensor] = {}
        """Where the published codes and scales lie."""
        self._place()

    def described(self, unquantised: Iterable[TensorSpec]) -> dict[str, Any] | None:
        """The `quantization_config` of the published model, if it has one."""
        return quantization_config(self._packing, self._block, unquantised) if self.matrices else None

    def holds(self, parameter: Tensor) -> bool:
        """Whether this parameter is published quantised."""
        return parameter in self._names

    def quantise(self, masters: Mapping[Tensor, Tensor], *, into_parameters: bool) -> None:
        """Quantise `masters`, this rank's fp32 rows of each parameter. All ranks call this together.

        With `into_parameters`, the parameters are set to the dequantised values, for quantisation-aware training.
        """
        if self._packing == FP8:
            for parameter in self._names:
                self._to_fp8(parameter, masters[parameter].to(self._ranks.device, torch.float32), into_parameters)
        elif self.matrices:
            self._to_nvfp4(masters, into_parameters)

    def _to_fp8(self, parameter: Tensor, rows: Tensor, into_parameter: bool) -> None:
        block = self._block
        by_row = rows.unflatten(-1, (-1, block)).abs().amax(-1)
        if rows.dim() == 3:  # An expert is whole on one rank.
            largest = by_row.unflatten(1, (-1, block)).amax(2).repeat_interleave(block, dim=1)
        else:
            own = slice(first_row(parameter), first_row(parameter) + len(rows))
            whole = by_row.new_zeros(len(parameter), by_row.shape[1])
            whole[own] = by_row
            by_block = self._ranks.maximum(whole.unflatten(0, (-1, block)).amax(1))
            largest = by_block.repeat_interleave(block, dim=0)[own]
        scales = self._scales[parameter].copy_(fp8.block_scales(largest))
        codes = self._codes[parameter].view(torch.float8_e4m3fn).copy_(fp8.quantise(rows, scales))
        if into_parameter:
            local(parameter).copy_(fp8.dequantise(codes, scales))

    def _to_nvfp4(self, masters: Mapping[Tensor, Tensor], into_parameters: bool) -> None:
        slices = {name: matrix.slices[0] for name, matrix in self.matrices.items()}
        own = {name: masters[part.tensor].view(-1)[_own_span(part)] for name, part in slices.items()}
        maxima = self._ranks.maximum(torch.tensor(list(map(_abs_max, own.values())), device=self._ranks.device))
        # Matrices that the engine fuses into one share a global scale.
        largest: defaultdict[str, float] = defaultdict(float)
        for name, value in zip(own, maxima.tolist(), strict=True):
            largest[fused_name(name)] = max(largest[fused_name(name)], value)
        scales = [nvfp4.global_scale(largest[fused_name(name)]) for name in slices]
        self._global_scales.copy_(torch.tensor(scales) ** (-1 if self._packing == NVFP4 else 1))
        for (name, part), scale in zip(slices.items(), scales, strict=True):
            if len(own[name]):
                blocks = nvfp4.quantise(own[name].to(self._ranks.device, torch.float32), scale)
                span = _own_span(part)
                first = span.start // NVFP4_BLOCK
                self._codes[part.tensor].view(-1, NVFP4_BLOCK // 2)[first:][: len(blocks.codes)] = blocks.codes
                self._scales[part.tensor].view(-1)[first:][: len(blocks.scales)] = blocks.scales
                if into_parameters:
                    local(part.tensor).view(-1)[span] = nvfp4.dequantise(blocks, scale).view(-1)

    def _choose_block(self) -> int:
        """The number of columns that share a scale. Raises `RunError` if a matrix cannot be cut into blocks."""
        is_fp8 = self._packing == FP8
        sides = {name: matrix.shape if is_fp8 else matrix.shape[1:] for name, matrix in self.matrices.items()}
        for block in FP8_BLOCKS if is_fp8 else [NVFP4_BLOCK]:
            misfits = [name for name, sizes in sides.items() if any(size % block for size in sizes)]
            if not misfits:
                return block
        raise RunError(
            f"{misfits[0]} {self.matrices[misfits[0]].shape} cannot be quantised, as a size is no multiple of {block}; "
            "unset model.quantization, or choose another model"
        )

    def _place(self) -> None:
        """Work out each published tensor's spec, and where it lies in the codes and scales."""
        is_fp8 = self._packing == FP8
        as_fp8, other = (self._codes, self._scales) if is_fp8 else (self._scales, self._codes)
        typed = {each: sharded_like(each, rows.view(torch.float8_e4m3fn)) for each, rows in as_fp8.items()}
        plain = {each: sharded_like(each, rows) for each, rows in other.items()}
        codes, scales = (typed, plain) if is_fp8 else (plain, typed)
        for number, (name, matrix) in enumerate(self.matrices.items()):
            [part] = matrix.slices
            specs = self._packing.specs(name, matrix.shape, self._block)
            rows, blocks = specs[1].shape
            row_step = self._block if is_fp8 else 1
            slices = [
                Slice(codes[part.tensor], part.start // (1 if is_fp8 else 2), 0, (Axis(specs[0].size, 1, 1),)),
                Slice(
                    scales[part.tensor],
                    part.start // self._block,
                    0,
                    (Axis(rows, blocks, row_step * blocks), Axis(blocks, 1, 1)),
                ),
                Slice(self._global_scales, number, 0, (Axis(1, 1, 1),)),
            ]
            self.specs += specs
            self.placed |= {
                spec.name: PublishedTensor(spec.shape, [each]) for spec, each in zip(specs, slices, strict=False)
            }


def _quantisable(placed: Mapping[str, PublishedTensor], layers: Sequence[nn.Module]) -> list[str]:
    """The projections in the layers, except in latent attention, whose matrices SGLang merges after it loads them."""
    in_layers = {parameter for layer in layers for parameter in layer.parameters()}
    latent = {name.partition(".kv_b_proj.")[0] for name in placed if ".kv_b_proj." in name}
    chosen = []
    for name, tensor in placed.items():
        source = tensor.slices[0].tensor
        is_expert = source.dim() == 3 and min(source.shape) > 1
        if source in in_layers and (is_expert or is_projection(name)) and name.rsplit(".", 2)[0] not in latent:
            if not is_projection(name) or len(tensor.shape) != 2 or not tensor.is_one_range:
                raise RunError(
                    f"{name} {tensor.shape} has no quantised form that SGLang loads, which needs plain projections; "
                    "unset model.quantization, or choose another model"
                )
            chosen.append(name)
    if not chosen:
        raise RunError("the model has no projections that can be quantised; unset model.quantization")
    return chosen


def _own_span(part: Slice) -> slice:
    """The part of this rank's flattened shard that a matrix covers."""
    span = part.on_this_rank(0, part.size)
    return slice(span.start, span.stop)


def _narrower(parameter: Tensor, factor: int, dtype: torch.dtype) -> Tensor:
    """Zeros like this rank's rows of the parameter, with one column for every `factor`."""
    rows = local(parameter)
    return rows.new_zeros(*rows.shape[:-1], rows.shape[-1] // factor, dtype=dtype)


def _abs_max(values: Tensor) -> float:
    return max(abs(extreme.item()) for extreme in values.aminmax()) if len(values) else 0.0

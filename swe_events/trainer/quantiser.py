"""NVFP4 in the trainer: each rank quantises its rows of the fp32 master weights, and keeps the result for publishing.

NVFP4 is a 4-bit float format. To publish weights is to write them to the object store for the engines. A tensor's
published name is the one that it has in the model's Hugging Face files.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from swe_events.errors import RunError
from swe_events.models import nvfp4
from swe_events.models.dtensors import gathered, local
from swe_events.models.packed_format import BLOCK, BLOCK_SCALES, GLOBAL_SCALE, fused_name, is_ignored, is_projection
from swe_events.models.slices import PublishedTensor, Slice
from swe_events.trainer.distributed import Ranks


class Quantiser:
    """Quantises the decoder layers' matrices to NVFP4, and holds this rank's 4-bit codes and their scales.

    `in_layers` has the decoder layers' tensors by published name. It is empty if the run is not quantised.
    """

    def __init__(self, in_layers: Mapping[str, PublishedTensor], model_type: str, ranks: Ranks) -> None:
        self._ranks = ranks
        self.matrices = {
            name: each for name, each in in_layers.items() if len(each.shape) > 1 and not is_ignored(name, model_type)
        }
        self._names: defaultdict[Tensor, list[str]] = defaultdict(list)
        for name, matrix in sorted(self.matrices.items()):
            if not is_projection(name) or len(matrix.shape) != 2 or matrix.shape[1] % BLOCK or not matrix.is_one_range:
                raise RunError(
                    f"{name} {matrix.shape} has no NVFP4 form that SGLang loads, which needs plain projections with a "
                    f"multiple of {BLOCK} columns; unset model.quantization, or choose another model"
                )
            self._names[matrix.slices[0].tensor].append(name)
        self._slices = {name: matrix.slices[0] for name, matrix in self.matrices.items()}
        self._codes = {parameter: _bytes_like(parameter, 2) for parameter in self._names}
        self._scales = {parameter: _bytes_like(parameter, BLOCK) for parameter in self._names}
        self._global_scales: dict[str, float] = {}

    def holds(self, parameter: Tensor) -> bool:
        """Whether this parameter is published quantised."""
        return parameter in self._names

    def quantise(self, masters: Mapping[Tensor, Tensor], *, into_parameters: bool) -> None:
        """Quantise `masters`, this rank's fp32 rows of each parameter. All ranks call this together.

        With `into_parameters`, the parameters are set to the dequantised values, for quantisation-aware training.
        """
        own = {name: masters[part.tensor].view(-1)[_own_span(part)] for name, part in self._slices.items()}
        maxima = self._ranks.gather_numbers(*map(_abs_max, own.values())).max(0)
        # Matrices that the engine fuses into one share a global scale.
        largest: defaultdict[str, float] = defaultdict(float)
        for name, value in zip(own, maxima, strict=True):
            largest[fused_name(name)] = max(largest[fused_name(name)], value)
        for name, part in self._slices.items():
            scale = nvfp4.global_scale(largest[fused_name(name)])
            self._global_scales[name] = scale
            blocks = nvfp4.quantise(own[name], scale)
            span = _own_span(part)
            first = span.start // BLOCK
            self._codes[part.tensor].view(-1, BLOCK // 2)[first:][: len(blocks.codes)] = blocks.codes
            self._scales[part.tensor].view(-1)[first:][: len(blocks.scales)] = blocks.scales
            if into_parameters:
                local(part.tensor).view(-1)[span] = nvfp4.dequantise(blocks, scale).view(-1)

    def published(self) -> Iterator[tuple[str, Tensor]]:
        """The matrices' codes and scales, flat, under their published names. All ranks call this together."""
        for parameter, names in self._names.items():
            codes = gathered(parameter, self._codes[parameter]).reshape(-1)
            scales = gathered(parameter, self._scales[parameter]).reshape(-1).view(torch.float8_e4m3fn)
            for name in names:
                part = self._slices[name]
                yield name, codes[part.start // 2 :][: part.size // 2]
                yield name + BLOCK_SCALES, scales[part.start // BLOCK :][: part.size // BLOCK]
                yield name + GLOBAL_SCALE, torch.tensor([self._global_scales[name]])


def _own_span(part: Slice) -> slice:
    """The part of this rank's flattened shard that a matrix covers."""
    span = part.on_this_rank(0, part.size)
    return slice(span.start, span.stop)


def _bytes_like(parameter: Tensor, weights_per_byte: int) -> Tensor:
    rows = local(parameter)
    return rows.new_zeros(*rows.shape[:-1], rows.shape[-1] // weights_per_byte, dtype=torch.uint8)


def _abs_max(values: Tensor) -> float:
    return max(abs(extreme.item()) for extreme in values.aminmax()) if len(values) else 0

"""Finding a model's decoder layers, and the matrices in them."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from swe_events.models.routers import Routers


class LayerMatrix(NamedTuple):
    """Where a matrix, or a stack of experts' matrices, lies. It is kept by name, as FSDP swaps parameters."""

    layer: nn.Module
    module: nn.Module
    name: str

    @property
    def parameter(self) -> nn.Parameter:
        parameter = self.module._parameters[self.name]
        assert parameter is not None
        return parameter

    @property
    def is_transposed(self) -> bool:
        """Whether it is stored as [inputs, outputs]."""
        return isinstance(self.module, Conv1D) or getattr(self.module, "is_transposed", False)


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def count_recurrent_layers(text: Mapping[str, Any]) -> int:
    """How many layers have no attention, according to a text model's config."""
    return sum(kind in ("linear_attention", "conv") for kind in text.get("layer_types") or ())


def layer_matrices(model: PreTrainedModel) -> Iterator[LayerMatrix]:
    """The linear maps in the decoder layers, experts included, except for MoE routers."""
    routers = Routers(model).parameters()
    for layer in decoder_layers(model):
        for module in layer.modules():
            for name, parameter in module.named_parameters(recurse=False):
                if parameter not in routers and _is_matrix(module, name, parameter):
                    yield LayerMatrix(layer, module, name)


def _is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether a parameter is a linear map or a stack of them, and not a table, a convolution, a bias or a decay."""
    if parameter.dim() == 3:
        return not isinstance(module, nn.Conv1d) and min(parameter.shape[1:]) > 1
    return parameter.dim() == 2 and name == "weight" and isinstance(module, nn.Linear | Conv1D)

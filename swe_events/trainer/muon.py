"""The Muon optimiser: Nesterov momentum, with each matrix's update orthogonalised.

See https://kellerjordan.github.io/posts/muon/.
`torch.optim.Muon` is not used: it computes in bf16, very slow on most CPUs, and lacks MoE and FSDP support.
"""

import math

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from swe_events.models.dtensors import first_element, gathered, local
from swe_events.trainer.sharded_policy import ShardedPolicy, decoder_layers

_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_ADAMW_RMS = 0.2
"""The typical RMS of an AdamW update. Muon's update is scaled to it, so both optimisers can use one learning rate."""


def orthogonal_update(matrices: Tensor) -> Tensor:
    """Orthogonalise [..., rows, columns] by Newton-Schulz iteration, and scale it to the size of AdamW's update."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    linear, cubic, quintic = _NEWTON_SCHULZ
    wide = matrices.mT if is_tall else matrices
    wide = wide / torch.linalg.matrix_norm(wide, keepdim=True).clamp(min=1e-12)
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = linear * wide + (cubic * gram + quintic * gram @ gram) @ wide
    update: Tensor = wide * (_ADAMW_RMS * math.sqrt(wide.shape[-1]))
    return update.mT if is_tall else update


class Muon:
    """Optimises the matrices inside the decoder layers, except MoE routers. AdamW optimises the other parameters."""

    def __init__(self, policy: ShardedPolicy) -> None:
        self._owners = {
            parameter: module
            for layer in decoder_layers(policy.model)
            for module in layer.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if _is_matrix(module, name, parameter)
        }
        matrices = self._owners.keys() - policy.routers.parameters()
        self._parameters = {
            name: parameter for name, parameter in policy.model.named_parameters() if parameter in matrices
        }
        self.momenta = {name: torch.zeros_like(local(parameter)) for name, parameter in self._parameters.items()}

    def step(self, masters: dict[str, Tensor], learning_rate: float, weight_decay: float) -> None:
        """Update this rank's rows of the fp32 master weights from their gradients. All ranks call this together."""
        for name, momentum in self.momenta.items():
            master = masters[name]
            gradient = master.grad
            if gradient is not None:
                momentum.lerp_(gradient, 1 - _MOMENTUM)
                nesterov = gradient.lerp(momentum, _MOMENTUM)
                master.mul_(1 - learning_rate * weight_decay)
                master.sub_(self._update(name, nesterov), alpha=learning_rate)

    def _update(self, name: str, rows: Tensor) -> Tensor:
        """This rank's rows of the whole matrix's orthogonalised update."""
        parameter = self._parameters[name]
        if rows.dim() == 3:  # Stacked experts are whole on each rank, so no gather is needed.
            return _gate_and_up_update(self._owners[parameter], rows) if "gate_up" in name else orthogonal_update(rows)
        update = orthogonal_update(gathered(parameter, rows))
        return update.flatten()[first_element(parameter) :][: rows.numel()].view_as(rows)


def _is_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Whether a parameter is a linear map or a stack of them, and not a table, a convolution, a bias or a decay."""
    if parameter.dim() == 3:
        return not isinstance(module, nn.Conv1d) and min(parameter.shape[1:]) > 1
    return parameter.dim() == 2 and name == "weight" and isinstance(module, nn.Linear | Conv1D)


def _gate_and_up_update(experts: nn.Module, fused: Tensor) -> Tensor:
    """Orthogonalise the experts' gate and up projections separately. `transformers` says how the two are fused."""
    is_transposed = getattr(experts, "is_transposed", False)
    by_output = fused.mT if is_transposed else fused
    if getattr(experts, "is_concatenated", True):
        update = orthogonal_update(by_output.unflatten(1, (2, -1)))
    else:
        update = orthogonal_update(by_output.unflatten(1, (-1, 2)).transpose(1, 2)).transpose(1, 2)
    return update.flatten(1, 2).mT if is_transposed else update.flatten(1, 2)

"""The Muon optimiser: Nesterov momentum, with each matrix's update orthogonalised.

See https://kellerjordan.github.io/posts/muon/.
`torch.optim.Muon` is not used: it computes in bf16, very slow on most CPUs, and lacks MoE and FSDP support.
"""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from swe_events.models.dtensors import first_element
from swe_events.models.layers import LayerMatrix, layer_matrices
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.trainer.transfer import Span, fetch, fetch_spans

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

    def __init__(self, policy: ShardedPolicy, masters: Mapping[str, Tensor]) -> None:
        """`masters` has this rank's rows of the fp32 master weights, by name."""
        self._ranks = policy.ranks
        self._masters = masters
        matrices = {matrix.parameter: matrix for matrix in layer_matrices(policy.model)}
        self._matrices = {name: matrices[each] for name, each in policy.model.named_parameters() if each in matrices}
        self.momenta = {name: torch.zeros_like(masters[name]) for name in self._matrices}

    def step(self, learning_rate: float, weight_decay: float) -> None:
        """Update the masters from their gradients. All ranks call this together."""
        for name, update in self._updates():
            master = self._masters[name]
            master.mul_(1 - learning_rate * weight_decay)
            master.sub_(update.to(master.device).reshape_as(master), alpha=learning_rate)

    def _updates(self) -> Iterator[tuple[str, Tensor]]:
        """This rank's rows of each matrix's orthogonalised update."""
        names = [name for name in self._matrices if self._masters[name].grad is not None]
        sharded = [name for name in names if self._masters[name].dim() == 2]
        for name in names:
            if self._masters[name].dim() == 3:  # Stacked experts are whole on each rank.
                update = partial(_gate_and_up_update, self._matrices[name]) if "gate_up" in name else orthogonal_update
                yield name, update(self._nesterov(name))
        at_once = len(self._ranks.own_replica)
        for first in range(0, len(sharded), at_once):
            group = sharded[first : first + at_once]
            yield from zip(group, self._shared_updates(group), strict=True)

    def _nesterov(self, name: str) -> Tensor:
        """Advance a matrix's momentum, and return this rank's rows of its direction, on the model's device."""
        gradient = self._masters[name].grad
        assert gradient is not None
        momentum = self.momenta[name].lerp_(gradient, 1 - _MOMENTUM)
        return gradient.lerp(momentum, _MOMENTUM).to(self._ranks.device)

    def _shared_updates(self, names: list[str]) -> list[Tensor]:
        """Rank n of the replica gathers and orthogonalises matrix n. Then each rank fetches its rows of them all."""
        ranks = self._ranks
        parameters = [self._matrices[name].parameter for name in names]
        rows = [self._nesterov(name).view(-1) for name in names]
        dtypes = [torch.float32] * len(names)
        owners = ranks.own_replica[: len(names)]
        own = [Span(n, 0, parameters[n].numel()) for n, owner in enumerate(owners) if owner == ranks.rank]
        wholes = fetch_spans(ranks, own, parameters, lambda span: rows[span.tensor][span.start : span.stop], dtypes)
        updates = {
            span.tensor: orthogonal_update(whole.view(parameters[span.tensor].shape)).flatten()
            for span, whole in zip(own, wholes, strict=True)
        }
        starts = list(map(first_element, parameters))
        wanted = [(owner, Span(n, starts[n], starts[n] + len(rows[n]))) for n, owner in enumerate(owners)]
        return fetch(ranks, wanted, lambda span: updates[span.tensor][span.start : span.stop], dtypes)


def _gate_and_up_update(experts: LayerMatrix, fused: Tensor) -> Tensor:
    """Orthogonalise the experts' gate and up projections separately. `transformers` says how the two are fused."""
    by_output = fused.mT if experts.is_transposed else fused
    if getattr(experts.module, "is_concatenated", True):
        update = orthogonal_update(by_output.unflatten(1, (2, -1)))
    else:
        update = orthogonal_update(by_output.unflatten(1, (-1, 2)).transpose(1, 2)).transpose(1, 2)
    return update.flatten(1, 2).mT if experts.is_transposed else update.flatten(1, 2)

"""Recording which experts a model chooses, and forcing it to use others.

A forced choice keeps the model's own gate values, so the router still learns.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

Gates = Callable[[Any, Tensor, Tensor], Tensor]
"""From a router, its logits [tokens, experts] and the experts chosen [tokens, k], to their weights [tokens, k]."""


def _qwen_gates(router: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    gates = logits.float().softmax(-1).gather(1, chosen)
    return gates / gates.sum(-1, keepdim=True) if router.norm_topk_prob else gates


def _softmax_among_chosen(_: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    return logits.float().gather(1, chosen).softmax(-1)


def _deepseek_gates(router: Any, logits: Tensor, chosen: Tensor) -> Tensor:
    # Groups and the balancing bias only decide who is chosen, so they play no part here.
    gates = logits.sigmoid().gather(1, chosen)
    if router.norm_topk_prob:
        gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
    return gates * float(router.routed_scaling_factor)


_GATES: dict[str, Gates] = {
    "Qwen3MoeTopKRouter": _qwen_gates,
    "MixtralTopKRouter": _softmax_among_chosen,
    "GraniteMoeTopKRouter": _softmax_among_chosen,
    "DeepseekV3TopkRouter": _deepseek_gates,
}


class Routers:
    def __init__(self, model: PreTrainedModel) -> None:
        self._layer_count = model.config.num_hidden_layers
        self._by_layer = {
            int(name.split(".")[2]): module for name, module in model.named_modules() if type(module).__name__ in _GATES
        }
        self._own: dict[int, Tensor] = {}
        self.layers = list(self._by_layer)
        """Those that have a router. None do in a dense model."""

    @contextmanager
    def routing(self, forced: Tensor | None = None) -> Iterator[None]:
        """forced: [tokens, layers, k]. Keep the backward pass inside, as activation checkpointing routes again."""
        with ExitStack() as hooks:
            for layer, router in self._by_layer.items():
                hooks.enter_context(router.register_forward_hook(partial(self._route, layer, forced)))
            yield

    def parameters(self) -> set[torch.nn.Parameter]:
        return {parameter for router in self._by_layer.values() for parameter in router.parameters()}

    def own_choices(self) -> Tensor:
        """What the routers chose, or would have, in the last pass: [tokens, layers, k], with zeros in dense layers."""
        dense = torch.zeros_like(self._own[self.layers[0]])
        return torch.stack([self._own.get(layer, dense) for layer in range(self._layer_count)], dim=1)

    def _route(
        self, layer: int, forced: Tensor | None, router: Any, _: Any, output: tuple[Tensor, ...]
    ) -> tuple[Tensor, ...]:
        order = 1 if output[0].is_floating_point() else -1  # Granite's came last to first in transformers 5.19.
        logits, gates, self._own[layer] = output[::order]
        if forced is None:
            return output
        chosen = forced[:, layer].long()
        return (logits, _GATES[type(router).__name__](router, logits, chosen).to(gates.dtype), chosen)[::order]

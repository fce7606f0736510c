"""MoE routing replay: record the experts that a model chooses, and force it to use those that the engine chose.

Every top-k router ends in a call of `topk` over its experts' scores. Replay answers that call with the engine's experts
and the router's own scores for them. So the model's own code computes the gate values, and the router still learns.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from swe_events.errors import RunError
from swe_events.models.experts import ExpertShape, expert_shape

_ROUTER_NAMES = ("gate", "router")


class Routers:
    """A model's MoE routers, with hooks to record and override their choices."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.shape = expert_shape(model.config.to_dict())
        self._routers: list[nn.Module] = []
        self._scopes: dict[int, nn.Module] = {}
        """For each layer, the module within which its experts are chosen."""
        self._own: dict[int, Tensor] = {}
        self._calls = Counter[nn.Module]()
        for layer, block, router in _mixtures(model) if self.shape else ():
            if layer in self._scopes:
                raise RunError(f"layer {layer} has several routers, and routing is recorded once for each layer")
            self._routers.append(router)
            # Some blocks call `topk` themselves. A whole layer is no scope, as recomputation skips its hooks.
            self._scopes[layer] = router if isinstance(block, GradientCheckpointingLayer) else block
        self.layers = list(self._scopes)
        """The indices of the layers that have a router. Empty for a dense model."""

    @contextmanager
    def routing(self, forced: Tensor | None = None) -> Iterator[None]:
        """Record the routers' choices within the block, and replace them with `forced`, [tokens, layers, k], if given.

        Tokens past the end of `forced` keep their own. Keep the backward pass inside the block, as activation
        checkpointing runs the routers again.
        """
        self._calls.clear()
        with ExitStack() as hooks:
            for layer, scope in self._scopes.items():
                assert self.shape
                mode = _TopK(self.shape, self._own, layer, None if forced is None else forced[:, layer].long())
                hooks.enter_context(scope.register_forward_pre_hook(lambda module, _: self._calls.update([module])))
                hooks.enter_context(scope.register_forward_pre_hook(mode.start))
                hooks.enter_context(scope.register_forward_hook(mode.stop, always_call=True))
            yield

    def chose_twice(self) -> bool:
        """Whether a router ran more than once in the last `routing` block, as in a model that loops over layers."""
        return max(self._calls.values(), default=0) > 1

    def parameters(self) -> set[nn.Parameter]:
        return {parameter for router in self._routers for parameter in router.parameters()}

    def choosing_layers(self) -> list[int]:
        """The layers whose routers were seen to choose. Others look their experts up by token, and need no replay."""
        return sorted(self._own)

    def own_choices(self) -> Tensor:
        """The routers' choices in the last pass, before any override: [tokens, layers, k], 0 in dense layers."""
        assert self.shape
        if not self._own:
            raise RunError("its router is not a top-k over its experts alone, so its routing cannot be replayed")
        dense = torch.zeros_like(next(iter(self._own.values())))
        return torch.stack([self._own.get(layer, dense) for layer in range(self.shape.layers)], dim=1)

    def rerouted(self, experts: Tensor) -> Tensor:
        """For each token of the last pass, whether any router's own choice is not in `experts`, [tokens, layers, k]."""
        differs = [own.sort().values != experts[:, layer].sort().values for layer, own in self._own.items()]
        return torch.cat(differs, dim=1).any(1)


def _mixtures(model: PreTrainedModel) -> Iterator[tuple[int, nn.Module, nn.Module]]:
    """The layer number, block and router of each mixture: a block has a router, and experts beside it."""
    for name, block in model.named_modules():
        children = dict(block.named_children())
        router = next((children[child] for child in _ROUTER_NAMES if child in children), None)
        numbers = re.findall(r"\.(\d+)\b", name)
        if router is not None and numbers and "experts" in children:
            yield int(numbers[0]), block, router


class _TopK(TorchFunctionMode):
    """Intercepts the calls of `topk` in one layer's router."""

    def __init__(self, shape: ExpertShape, own: dict[int, Tensor], layer: int, forced: Tensor | None) -> None:
        self._shape = shape
        self._own = own
        self._layer = layer
        self._forced = forced
        self._active = ExitStack()
        self._unmasked: tuple[Tensor, Tensor] | None = None

    def start(self, *_: Any) -> None:
        self._active.enter_context(self)

    def stop(self, *_: Any) -> None:
        self._unmasked = None
        self._active.close()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.masked_fill, Tensor.masked_fill):
            self._unmasked = result, args[0]
        if function not in (torch.topk, Tensor.topk):
            return result
        scores, own = args[0], result.indices
        if (scores.shape[-1], own.shape[-1]) != (self._shape.per_layer, self._shape.per_token):
            return result
        self._own[self._layer] = own.reshape(-1, own.shape[-1])
        if self._forced is None:
            return result
        chosen = torch.cat([self._forced, self._own[self._layer][len(self._forced) :]]).view_as(own)
        # A grouped router masks the groups that it did not choose, in which a forced expert may lie.
        if self._unmasked and self._unmasked[0] is scores:
            scores = self._unmasked[1]
        return torch.return_types.topk((scores.gather(-1, chosen), chosen))

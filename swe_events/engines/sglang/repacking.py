"""Updating quantised layers inside SGLang, which repacks their weights for its kernels and cannot undo that.

Our plugin keeps each such layer's weights as they were loaded, in the host's memory. A reload or a patch goes to those.
SGLang's own code then repacks them again, and the result is copied into the tensors that CUDA graphs already point to.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

_QUANTISED_DTYPES = (torch.uint8, torch.float8_e4m3fn)
_ATTRIBUTE = "swe_events_repacked"


class RepackedLayer:
    """A layer's two forms: as it is loaded, and as its kernels read it."""

    def __init__(self, layer: Any) -> None:
        """Call this once the layer's first weights are loaded, before SGLang processes them."""
        self._layer = layer
        self._process = layer.quant_method.process_weights_after_loading
        self.loaded: dict[str, Tensor] = dict(layer.named_parameters(recurse=False))
        self._device = next(iter(self.loaded.values())).device
        self._loaded_state = _state(layer)
        self._served_state: dict[str, Any] = {}

    def process_first(self) -> bool:
        """Process the first weights. Returns whether that changed them. If not, the layer is left as it was loaded."""
        self._process_copies()
        processed = dict(self._layer.named_parameters(recurse=False))
        if all(_is_same(processed.get(name), tensor) for name, tensor in self.loaded.items()):
            self._layer._parameters.update(self.loaded)
            return False
        self._served_state = _state(self._layer)
        for parameter in self.loaded.values():
            on_host = parameter.data.cpu()
            parameter.data = on_host.pin_memory() if parameter.is_cuda else on_host
        return True

    def show_loaded(self) -> None:
        """Give the layer its loaded form, for SGLang's weight loaders to write to."""
        _set_state(self._layer, self._loaded_state)

    def repack(self) -> None:
        """Process the loaded weights into the served tensors, in place, and give the layer its served form."""
        self._process_copies()
        fresh = dict(_tensors(vars(self._layer)))
        for name, served in _tensors(self._served_state):
            served.data.copy_(fresh[name])
        _set_state(self._layer, self._served_state)

    def _process_copies(self) -> None:
        self.show_loaded()
        for name, parameter in self.loaded.items():
            values = parameter.data.to(self._device, copy=True, non_blocking=True)
            copy = Tensor._make_subclass(type(parameter), values, False)
            vars(copy).update(vars(parameter))
            self._layer._parameters[name] = copy
        self._process(self._layer)


def repacked_layers(model: nn.Module) -> dict[str, RepackedLayer]:
    """The model's layers that SGLang repacks, by name."""
    layers: dict[str, RepackedLayer] = getattr(model, _ATTRIBUTE, {})
    return layers


def show_loaded(model: nn.Module) -> None:
    for layer in repacked_layers(model).values():
        layer.show_loaded()


def repack(model: nn.Module) -> None:
    """Process the quantised layers after a load, in SGLang's place. The first call finds out which are repacked."""
    if hasattr(model, _ATTRIBUTE):
        for layer in repacked_layers(model).values():
            layer.repack()
        return
    layers = {}
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if method and any(each.dtype in _QUANTISED_DTYPES for each in module.parameters(recurse=False)):
            layer = RepackedLayer(module)
            if layer.process_first():
                layers[name] = layer
                method.process_weights_after_loading = method.restore_weights_before_loading = lambda _: None
    setattr(model, _ATTRIBUTE, layers)


def loaded_tensors(model: nn.Module, served: dict[str, Tensor]) -> dict[str, Tensor]:
    """The model's `served` tensors, by name, with those of the repacked layers replaced by their loaded form."""
    layers = repacked_layers(model)
    kept = {name: tensor for name, tensor in served.items() if name.rpartition(".")[0] not in layers}
    return kept | {f"{path}.{name}": tensor for path, layer in layers.items() for name, tensor in layer.loaded.items()}


def _state(layer: nn.Module) -> dict[str, Any]:
    """A layer's attributes, in a copy that does not follow the parameters and buffers that it is later given."""
    return vars(layer) | {"_parameters": dict(layer._parameters), "_buffers": dict(layer._buffers)}


def _set_state(layer: nn.Module, state: dict[str, Any]) -> None:
    vars(layer).clear()
    vars(layer).update(state)
    vars(layer).update(_state(layer))


def _tensors(state: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    attributes = state | state["_parameters"] | state["_buffers"]
    return ((name, value) for name, value in attributes.items() if isinstance(value, Tensor))


def _is_same(first: Tensor | None, second: Tensor) -> bool:
    if first is None or (first.dtype, first.shape, first.stride()) != (second.dtype, second.shape, second.stride()):
        return False
    return torch.equal(*(tensor.data.reshape(-1).view(torch.uint8) for tensor in (first, second)))

"""Reads the shape of a mixture of experts (MoE) from a model's config. Imports no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from swe_events.errors import RunError
from swe_events.models.context import text_config

_LAYER_KEYS = ("num_hidden_layers", "num_layers", "n_layers")
_PER_LAYER_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_PER_TOKEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_SWITCHES = ("is_moe", "enable_moe_block")


class ExpertShape(NamedTuple):
    """An MoE model's number of layers, of experts chosen for each token, and of experts in each layer."""

    layers: int
    """The number of layers, including dense layers, which have no experts."""
    per_token: int
    per_layer: int


def expert_shape(config: Mapping[str, Any]) -> ExpertShape | None:
    """The MoE shape of the model, or of its text model if it is multimodal. None if it is dense."""
    text = text_config(config)
    settings = {**text, **(text.get("ffn_config") or {})}
    per_layer = _first(settings, _PER_LAYER_KEYS)
    if per_layer < 2 or any(settings.get(switch) is False for switch in _SWITCHES):
        return None
    layers = _first(settings, _LAYER_KEYS) or len(settings.get("layers_block_type") or ())  # As in Nemotron-H.
    shape = ExpertShape(layers, _first(settings, _PER_TOKEN_KEYS), per_layer)
    if not shape.layers or not shape.per_token:
        missing = _PER_TOKEN_KEYS if shape.layers else _LAYER_KEYS
        raise RunError(f"the model's config.json lacks {missing[0]!r}; add it")
    return shape


def _first(settings: Mapping[str, Any], keys: tuple[str, ...]) -> int:
    """The value of the first of these settings that is set, or 0. A list has the same number for every layer."""
    value = next((settings[key] for key in keys if settings.get(key)), 0)
    return int(max(value) if isinstance(value, list) else value)

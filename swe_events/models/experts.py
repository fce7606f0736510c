"""What a model's config says about its experts. Imports no torch."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from swe_events.errors import RunError

FAMILIES = ("qwen3_moe", "mixtral", "granitemoe", "deepseek_v3")
_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class ExpertShape(NamedTuple):
    layers: int
    """Dense ones included."""
    per_token: int
    per_layer: int


def expert_shape(config: Mapping[str, Any]) -> ExpertShape | None:
    """None for a dense model. A mixture whose routing we cannot replay is refused."""
    sections = [config, *(value for value in config.values() if isinstance(value, dict))]
    if not (count := next((each[key] for each in sections for key in _COUNT_KEYS if each.get(key)), None)):
        return None
    if config.get("model_type") not in FAMILIES:
        raise RunError(
            f"the model is a mixture of experts ({config.get('model_type')}) whose routing cannot be replayed; "
            f"choose a dense model, or one of {', '.join(FAMILIES)}"
        )
    try:
        return ExpertShape(config["num_hidden_layers"], config["num_experts_per_tok"], count)
    except KeyError as error:
        raise RunError(f"the model's config.json lacks {error}; add it") from error

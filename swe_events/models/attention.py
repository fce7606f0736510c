"""Running a `transformers` model with our own attention. The model's own code does everything else."""

from typing import Any, Protocol

from torch import Tensor
from transformers import AttentionInterface, PreTrainedModel

from swe_events.models.head import run_to_head

IMPLEMENTATION = "swe_events"
"""The name to give `set_attn_implementation` before calling `run_layers`."""


class Attention(Protocol):
    """The attention of one forward pass: the trainer's over a prefix tree, or the local engine's over its KV cache."""

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """One layer's output. All tensors: [tokens, heads, head size]. Keys and values may have fewer heads."""


def run_layers(model: PreTrainedModel, tokens: Tensor, positions: Tensor, attention: Attention) -> Tensor:
    """The head's input, [tokens, hidden], for unpadded tokens. `attention` decides which tokens each one sees."""
    inputs = {"input_ids": tokens[None], "position_ids": positions[None]}
    hidden, _ = run_to_head(model, **inputs, use_cache=False, attend=attention)
    return hidden


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attention,
    scaling: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """The function that `transformers` calls in each layer. `self_check.py` makes sure that it ignores no argument.

    query, key, value: [1, heads, tokens, head size]. Returns [1, tokens, heads, value size].
    """
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling or key.shape[-1] ** -0.5)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)

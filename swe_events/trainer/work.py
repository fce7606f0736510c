"""How much arithmetic a model's layers do on some tokens. It is what ranks and micro-batches are balanced by."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import nn
from transformers import PreTrainedConfig

from swe_events.models.experts import expert_shape
from swe_events.models.layers import count_recurrent_layers
from swe_events.models.prefix_tree import Floats, PrefixTree


class WorkModel(NamedTuple):
    """The multiplications in a forward pass: by the weights for each token, and in attention for each query and key."""

    per_token: float
    per_pair: float

    @classmethod
    def of(cls, config: PreTrainedConfig, layers: Sequence[nn.Module]) -> Self:
        experts = expert_shape(config.to_dict())
        expert_share = experts.per_token / experts.per_layer if experts else 1
        parameters = [parameter for layer in layers for parameter in layer.parameters()]
        # Experts are stacked in tensors of three axes, and a token uses only some of them.
        per_token = sum(parameter.numel() * (expert_share if parameter.ndim == 3 else 1) for parameter in parameters)
        text = config.to_dict()
        recurrent = count_recurrent_layers(text)
        heads_width = (text.get("num_attention_heads") or 0) * (text.get("head_dim") or 0)
        width = heads_width or config.hidden_size
        return cls(per_token or 1, 2 * (len(layers) - recurrent) * width)

    def of_tree(self, tree: PrefixTree) -> float:
        return self.per_token * len(tree) + self.per_pair * tree.attended_pairs()

    def token_weights(self, positions: Floats, usual_position: float) -> Floats:
        """The work of a token at each position, as a multiple of that at the usual position, and at least 1."""
        usual = self.per_token + self.per_pair * usual_position
        return np.maximum(1, (self.per_token + self.per_pair * positions) / usual)

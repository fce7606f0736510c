"""Context parallelism, as in DeepSpeed-Ulysses (https://arxiv.org/abs/2309.14509).

The ranks of a group train on the same micro-batches. Outside attention, each rank computes its share of the tokens.
Within attention, it computes its share of the heads for all tokens. So activations, keys and values are all divided.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig

from swe_events.errors import RunError
from swe_events.models.attention import Attention
from swe_events.models.self_check import Choice


@dataclass(frozen=True)
class ContextGroup:
    """This rank's place among the ranks that share its micro-batches. By default it shares them with none."""

    rank: int = 0
    size: int = 1
    process_group: dist.ProcessGroup | None = None

    def check_fits(self, config: PreTrainedConfig, choice: Choice) -> None:
        """Raise `RunError` unless this model's attention can be divided over the group."""
        if self.size == 1:
            return
        if choice.reason:
            raise RunError(
                f"trainer.context_parallel needs tree attention, and the model has {choice.reason}; "
                "set it to 1, and lower trainer.micro_batch_tokens to save memory"
            )
        heads = config.get_text_config().num_attention_heads
        if heads % self.size:
            raise RunError(
                f"trainer.context_parallel = {self.size} does not divide the model's {heads} attention heads; "
                "choose a number that does"
            )

    def own_rows(self, tokens: int) -> range:
        """The rows of a micro-batch that this rank computes. All ranks have as many, so some may be past the end."""
        share = -(-tokens // self.size)
        return range(self.rank * share, (self.rank + 1) * share)

    def sum(self, tensor: Tensor) -> Tensor:
        """Replace the tensor by its sum over the group, and return it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.process_group)
        return tensor

    def distribute(self, attention: Attention, tokens: int) -> Attention:
        """Wrap the attention of a micro-batch of `tokens` rows, so that it takes and returns only `own_rows`."""
        if self.size == 1:
            return attention

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            # With fewer key heads than ranks, several ranks each get a copy of one.
            copies = self.size // math.gcd(self.size, key.shape[1])
            inputs = query, key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
            query, key, value = (self._to_own_heads(tensor)[:tokens] for tensor in inputs)
            output = attention(layer, query, key, value, scale)
            return self._to_own_rows(pad(output, (0, 0, 0, 0, 0, -tokens % self.size)))

        return attend

    def _to_own_heads(self, tensor: Tensor) -> Tensor:
        """From [own rows, all heads, size] to [all rows, own heads, size]."""
        by_rank = tensor.unflatten(1, (self.size, -1)).transpose(0, 1)
        received: Tensor = _AllToAll.apply(by_rank, self.process_group)
        return received.flatten(0, 1)

    def _to_own_rows(self, tensor: Tensor) -> Tensor:
        """From [all rows, own heads, size] to [own rows, all heads, size]."""
        received: Tensor = _AllToAll.apply(tensor.unflatten(0, (self.size, -1)), self.process_group)
        return received.transpose(0, 1).flatten(1, 2)


class _AllToAll(torch.autograd.Function):
    """Send `tensor[n]` to rank n, and stack what the ranks sent here. The gradient goes back the same way."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
        context.group = group
        return _exchange(tensor, group)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradients[0], context.group), None


def _exchange(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    received = tensor.new_empty(tensor.shape)
    dist.all_to_all_single(received, tensor.contiguous(), group=group)
    return received

"""The output (LM) head: logits over the whole vocabulary, or only for the ids in each token's keep-set.

A token's keep-set is the ids that top-p and top-k left to sample it from.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, linear
from transformers import PreTrainedModel
from transformers.utils.generic import ModelOutput

_TRANSFORM = "swe_events_head_transform"
_TINY_LOGIT = 2.0**-20
_HUGE_LOGIT = 2.0**40
_CHUNK_ELEMENTS = {"cpu": 1 << 17, "cuda": 1 << 26}
"""How many elements `_KeptProducts` gathers at a time. On a CPU, a chunk should fit in the CPU cache."""


class HeadTransform(NamedTuple):
    """A model's logit scaling and soft-capping: divide by `divisor`, then limit to (-cap, cap) with tanh."""

    divisor: float = 1
    cap: float | None = None


def run_to_head(model: PreTrainedModel, **inputs: Any) -> tuple[Tensor, ModelOutput]:
    """Run the model on one sequence, but not its head. Returns the head's input, [tokens, hidden], and the output."""
    head = model.get_output_embeddings()
    hidden = []

    def skip_head(states: Tensor) -> Tensor:
        hidden.append(states.flatten(0, -2))
        return states.new_zeros(*states.shape[:-2], 0, len(head.weight))

    head.forward = skip_head
    try:
        output = model(**inputs)
    finally:
        del head.forward
    return torch.cat(hidden) if len(hidden) > 1 else hidden[0], output


def measure_head(model: PreTrainedModel) -> None:
    """Measure the model's `HeadTransform`, and store it on the model.

    Model families name these settings differently, so this passes a tiny and a huge logit through the model's own code.
    """

    def replace_logits(_head: nn.Module, _inputs: object, logits: Tensor) -> Tensor:
        probe = torch.zeros_like(logits, dtype=torch.float64)
        probe[..., 0] = _TINY_LOGIT
        probe[..., 1] = _HUGE_LOGIT
        return probe

    with model.get_output_embeddings().register_forward_hook(replace_logits):
        output = model(input_ids=torch.tensor([[1]], device=model.device), use_cache=False)
        tiny, huge = output.logits[0, 0, :2].tolist()
    divisor = float(f"{_TINY_LOGIT / tiny:.6g}")  # Round off the measurement's error, to get the config's value.
    is_capped = huge < _HUGE_LOGIT / divisor / 2
    setattr(model, _TRANSFORM, HeadTransform(divisor, huge if is_capped else None))


def head_logits(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """Logits over the whole vocabulary, in fp32. hidden: [tokens, hidden]. Returns [tokens, vocabulary]."""
    head = model.get_output_embeddings()
    with torch.autocast(hidden.device.type, enabled=False):  # No autocast: bf16 is too coarse for large logits.
        logits = linear(hidden.to(head.weight.dtype) / _transform(model).divisor, head.weight)
    return _bias_and_cap(model, logits.float(), head.bias)


def head_logits_at(model: PreTrainedModel, hidden: Tensor, sizes: Tensor, ids: Tensor) -> Tensor:
    """The logit of each id in `ids`, the tokens' keep-sets concatenated. sizes: [tokens], each keep-set's length."""
    head = model.get_output_embeddings()
    scaled = hidden.to(head.weight.dtype) / _transform(model).divisor
    logits: Tensor = _KeptProducts.apply(scaled, head.weight, sizes, ids)
    return _bias_and_cap(model, logits, None if head.bias is None else head.bias.index_select(0, ids))


def _transform(model: PreTrainedModel) -> HeadTransform:
    return getattr(model, _TRANSFORM, HeadTransform())


def _bias_and_cap(model: PreTrainedModel, logits: Tensor, bias: Tensor | None) -> Tensor:
    divisor, cap = _transform(model)
    if bias is not None:
        logits = logits + bias / divisor
    return (logits / cap).tanh() * cap if cap else logits


class _KeptProducts(torch.autograd.Function):
    """For each id in a token's keep-set, the dot product of the id's head weights and the token's hidden state.

    It has its own backward pass because autograd would save both vectors of every product.
    """

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: Tensor, sizes: Tensor, ids: Tensor) -> Tensor:
        tokens = torch.repeat_interleave(sizes, output_size=len(ids))
        context.save_for_backward(hidden, weight, sizes, tokens, ids)
        chunk_size = max(1, _CHUNK_ELEMENTS[hidden.device.type] // hidden.shape[1])
        products = hidden.new_empty(len(ids), dtype=torch.float32)
        chunks = zip(tokens.split(chunk_size), ids.split(chunk_size), products.split(chunk_size), strict=True)
        for rows, kept, out in chunks:
            torch.sum(hidden.index_select(0, rows).float().mul_(weight.index_select(0, kept)), 1, out=out)
        return products

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, sizes, tokens, ids = context.saved_tensors
        gradient = gradients[0].to(hidden.dtype)
        hidden_gradient = _weighted_sums(weight, ids, gradient, sizes)
        if not context.needs_input_grad[1]:
            return hidden_gradient, None, None, None
        by_id = ids.argsort(stable=True)
        counts = ids.new_zeros(len(weight)).index_add_(0, ids, torch.ones_like(ids))  # `bincount` would wait for a GPU.
        weight_gradient = _weighted_sums(hidden, tokens[by_id], gradient[by_id], counts)
        return hidden_gradient, weight_gradient, None, None


def _weighted_sums(matrix: Tensor, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    """Weighted sums of rows of `matrix`. Sum i is over the next `counts[i]` entries of `rows` and `weights`."""
    return embedding_bag(rows, matrix.detach(), counts.cumsum(0) - counts, mode="sum", per_sample_weights=weights)

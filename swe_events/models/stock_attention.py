"""A model's own attention function, called on a few queries at a time, for a model that runs on its own cache.

Called once, it would keep a score or a mask entry for every query and key of every layer until the backward pass. Here
each block of queries is computed again in the backward pass, so only one block's scores are ever in memory.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

IN_BLOCKS = {"sdpa": "swe_events_sdpa", "eager": "swe_events_eager"}
"""The name to give `set_attn_implementation`, for each of the implementations in `transformers`."""

_BLOCK_SCORES = {"cpu": 1 << 23, "cuda": 1 << 28}


def _in_blocks(
    attend: Callable[..., tuple[Tensor, Any]],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """query, key, value: [1, heads, tokens, head size]. Returns [1, tokens, heads, value size]."""
    _, heads, tokens, _ = query.shape
    # There are at least two blocks, so that the self-check's few tokens are split as a long context is.
    rows = max(1, min(_BLOCK_SCORES[query.device.type] // (heads * key.shape[2]), -(-tokens // 2)))
    if torch.is_grad_enabled():
        attend = partial(checkpoint, attend, use_reentrant=False)
    blocks = zip(query.split(rows, 2), attention_mask.split(rows, 2), strict=True)
    return torch.cat([attend(module, block, key, value, mask, **options)[0] for block, mask in blocks], 1), None


def _eager_attention(module: Any, *inputs: Any, **options: Any) -> Any:
    """Each model's file has its own eager attention, with its sinks, caps and biases."""
    return sys.modules[type(module).__module__].eager_attention_forward(module, *inputs, **options)


def _explicit_sdpa_mask(**options: Any) -> Tensor | None:
    """The kernel's own causal mask would be wrong for all blocks but the first."""
    options["allow_is_causal_skip"] = False
    return sdpa_mask(**options)


AttentionInterface.register(IN_BLOCKS["sdpa"], partial(_in_blocks, sdpa_attention_forward))
AttentionMaskInterface.register(IN_BLOCKS["sdpa"], _explicit_sdpa_mask)
AttentionInterface.register(IN_BLOCKS["eager"], partial(_in_blocks, _eager_attention))
AttentionMaskInterface.register(IN_BLOCKS["eager"], eager_mask)

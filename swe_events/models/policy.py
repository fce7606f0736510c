"""Loading a causal language model for tree attention, and checking that its logits still match the stock model's.

Tree attention (`tree_attention.py`) computes a prefix that several sequences share only once. The stock model is the
same model with the attention that `transformers` gives it.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import PreTrainedModel

from swe_events.errors import RunError, one_line
from swe_events.models.attention import IMPLEMENTATION, run_layers
from swe_events.models.building import load_model
from swe_events.models.head import head_logits, measure_head
from swe_events.models.precision import fuse_activations
from swe_events.models.prefix_tree import ChunkedTree, PrefixTree, TokenSequence
from swe_events.models.routers import Routers
from swe_events.models.tree_attention import TreeAttention


def load_policy(folder: Path, device: str = "cpu", *, trust_remote_code: bool = False) -> PreTrainedModel:
    """Load a model for tree attention. Its parameters are fp32, whatever dtype the folder stores them in."""
    model = load_model(folder, choose_device(device), trust_remote_code=trust_remote_code)
    switch_to_tree_attention(model)
    return model


def choose_device(device: str) -> torch.device:
    """The named device. `auto` is CUDA if it is available, and otherwise the CPU."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(device)


def context_length(model: PreTrainedModel) -> int:
    """The longest context supported. It is capped at any sliding window, which tree attention does not implement."""
    limits = [getattr(model.config, key, None) for key in ("max_position_embeddings", "sliding_window")]
    return int(min((limit for limit in limits if limit), default=2048))


@torch.no_grad()
def switch_to_tree_attention(model: PreTrainedModel) -> None:
    """Switch the model to tree attention, and raise `RunError` unless its logits match the stock model's.

    The check rejects models that tree attention would silently compute wrongly, such as those with recurrent layers.
    Also measures the output head's logit scaling and capping, and fuses GELU activations.
    """
    sequences = np.array([[1, 2, 3], [1, 4, 2]])
    tree = ChunkedTree(PrefixTree([TokenSequence(tokens) for tokens in sequences]), sequences.size)
    [chunk] = tree.chunks
    rows = [row for number in range(len(sequences)) for row in tree.locate(number, np.arange(3))[1].tolist()]
    routers = Routers(model)
    inputs = torch.tensor(sequences, device=model.device)
    with routers.routing():
        measure_head(model)
    with routers.routing():
        stock = model(inputs, use_cache=False, output_hidden_states=True)
    expected = stock.logits.flatten(0, 1).float()
    largest = expected.abs().max().item()  # Scale the tolerance by this, as rounding errors grow with the logits.
    tolerance = max(1e-3, 5e-4 * largest) if model.dtype == torch.float32 else 0.05 * largest
    from_head = head_logits(model, stock.hidden_states[-1].flatten(0, 1))
    if not torch.allclose(from_head, expected, rtol=1e-3, atol=tolerance):
        raise RunError(
            f"{type(model).__name__} is not supported: its logits are not finite, or its head does more than "
            "multiply, scale and cap; choose another model"
        )
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        forced = None
        if routers.layers:  # Force the stock model's expert choices, as rounding could flip a near tie.
            stock_rows = [rows.index(row) for row in range(chunk.size)]
            forced = routers.own_choices()[stock_rows]
        tokens = torch.tensor(tree.tokens(chunk), device=model.device)
        positions = torch.tensor(chunk.positions(), device=model.device)
        with routers.routing(forced):
            logits = head_logits(model, run_layers(model, tokens, positions, TreeAttention(chunk, {})))
        torch.testing.assert_close(logits[rows], expected, rtol=1e-3, atol=tolerance)
    except Exception as error:
        raise RunError(
            f"{type(model).__name__} is not supported: with shared prefixes its output differs "
            f"({one_line(error, 80)}); choose a model with plain attention, such as Llama, Qwen or Mistral"
        ) from error
    fuse_activations(model)

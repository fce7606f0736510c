"""Loading a causal language model for tree attention, and proving that it still computes the same."""

from collections.abc import Mapping
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedModel

from swe_events.errors import RunError, one_line
from swe_events.models.prefix_tree import ROOT, PrefixTree
from swe_events.models.tree_attention import IMPLEMENTATION, forward_trees
from swe_events.weights.tensors import TensorSpec, Weights

TORCH_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def load_policy(folder: Path, device: str = "cpu") -> PreTrainedModel:
    """Computes in fp32, whatever precision the weights are served in."""
    transformers.logging.disable_progress_bar()
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        model: PreTrainedModel = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for parameter in model.parameters():
            # An fp32 checkpoint arrives as a map of its file, which may change or go.
            parameter.data = parameter.data.to(device, copy=True)
        torch.nn.Module.to(model, device)
    except Exception as error:
        raise RunError(f"cannot load the model in {folder} on {device} ({one_line(error)})") from error
    _switch_to_tree_attention(model.eval())
    return model


def context_length(model: PreTrainedModel) -> int:
    """Tree attention has no sliding window, so a context may not outgrow one."""
    limits = [getattr(model.config, key, None) for key in ("max_position_embeddings", "sliding_window")]
    return int(min((limit for limit in limits if limit), default=2048))


def head_logits(model: PreTrainedModel, hidden: Tensor, rows: Tensor | None = None) -> Tensor:
    """[tokens, vocabulary], or only these rows of the vocabulary."""
    head = model.get_output_embeddings()
    weight, bias = head.weight, head.bias
    if rows is not None:
        weight, bias = weight.index_select(0, rows), None if bias is None else bias.index_select(0, rows)
    return torch.nn.functional.linear(hidden, weight, bias)


def as_weights(tensors: Mapping[str, Tensor]) -> Weights:
    """The tensors' bits, sharing their memory if they are on the CPU."""
    names = {dtype: name for name, dtype in TORCH_DTYPES.items()}
    bits = {}
    for name, tensor in tensors.items():
        spec = TensorSpec(name=name, dtype=names[tensor.dtype], shape=tuple(tensor.shape))
        bits[spec] = tensor.detach().cpu().flatten().view(torch.uint8).numpy().view(spec.bits_dtype)
    return Weights(bits)


@torch.no_grad()
def _switch_to_tree_attention(model: PreTrainedModel) -> None:
    """Recurrent layers, logit scaling and the like would break invariant 2 silently, so compare with stock."""
    sequences = [[1, 2, 3], [1, 4, 2]]
    expected = model(torch.tensor(sequences, device=model.device), use_cache=False).logits
    tree = PrefixTree()
    paths = [tree.extend(ROOT, sequence) for sequence in sequences]
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        logits = head_logits(model, forward_trees(model, [tree.take_new()]))
        torch.testing.assert_close(logits[torch.tensor(paths)], expected, rtol=1e-3, atol=1e-3)
    except Exception as error:
        raise RunError(
            f"{type(model).__name__} is not supported: with shared prefixes its output differs "
            f"({one_line(error, 80)}); choose a model with plain attention, such as Llama, Qwen or Mistral"
        ) from error

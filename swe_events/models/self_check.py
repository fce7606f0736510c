"""Choosing how to compute a model, by comparing each method with the stock model.

The comparison runs on a shrunken copy of the config, so it takes seconds at any size of model, and its few tokens reach
past every window and sparse top-k. The stock model is the one that `transformers` gives, with its eager attention.
"""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from swe_events.errors import RunError, one_line
from swe_events.models.attention import IMPLEMENTATION
from swe_events.models.context import context_length
from swe_events.models.head import head_logits, measure_head
from swe_events.models.methods import CACHE_ALIGNMENT, ChunkPass, Method
from swe_events.models.prefix_tree import Indices, TokenSequence
from swe_events.models.routers import Routers
from swe_events.models.shrinking import shrink
from swe_events.models.stock_attention import IN_BLOCKS
from swe_events.models.stock_cache import run_piece

_TOLERANCE = 1e-3
"""Of logits and gradients, as a share of the largest. Rounding gives about 1e-6, and a missed feature over 1e-2."""
_PROBE = "swe_events_probe"
_FEATURES = {
    "s_aux": "attention sinks",
    "indices": "sparse attention",
    "softcap": "capped attention scores",
    "sliding_window": "a sliding window",
}
"""What it means if a model passes these arguments to its attention."""
_HARMLESS = {"scaling", "position_ids", "cache_position", "is_causal", "return_dict", "output_router_logits"}


class Choice(NamedTuple):
    """How to compute a model."""

    method: Method
    attention: str
    """The attention implementation to set on the model."""
    reason: str = ""
    """What rules out the faster methods."""


def choose_method(config: PreTrainedConfig, device: torch.device) -> Choice:
    """The fastest method that gives the stock model's results. Raises `RunError`, naming the feature, if none does."""
    model = shrink(_without_unreachable_window(config)).model.to(device)
    default_attention = model.config._attn_implementation
    model.set_attn_implementation("eager")
    comparison = Comparison(model, _branching_sequences())
    comparison.check_head_and_causality()

    reason = _beyond_tree_attention(model)
    if not reason:
        model.set_attn_implementation(IMPLEMENTATION)
        if not comparison.problem(Method.TREE):
            return Choice(Method.TREE, IMPLEMENTATION)
        reason = "layers that mix tokens outside attention"
    problem = ""
    # The default is faster than eager attention, but may ignore a feature, as PyTorch's fused kernel does a cap.
    attentions = list(dict.fromkeys([default_attention, "eager"]))
    for method in (Method.CACHE, Method.WHOLE):
        for attention in [IN_BLOCKS[name] for name in attentions] + attentions:
            model.set_attn_implementation(attention)
            problem = comparison.problem(method, gradients=True)
            if not problem:
                return Choice(method, attention, reason)
        reason = f"a cache that cannot be trained through: {problem}"
    raise RunError(problem)


class Comparison:
    """The stock model's results on some sequences, to compare each method's with. Construct it on the stock model."""

    def __init__(self, model: PreTrainedModel, sequences: list[Indices], tolerance: float = _TOLERANCE) -> None:
        if model.get_output_embeddings() is None:
            raise RunError("it has no single output head")
        self._model = model
        self._tolerance = tolerance
        self._routers = Routers(model)
        if self._routers.shape and not self._routers.layers:
            raise RunError("its config has experts, but no layer has a router beside them")
        self._sequences: list[TokenSequence] = []
        self._logits: list[Tensor] = []
        with torch.no_grad():
            measure_head(model)
        for tokens in sequences:
            with self._routers.routing():
                self._logits.append(self._stock_logits(tokens))
            # The methods are given the stock model's experts, as rounding could flip a near tie.
            experts = self._routers.own_choices().cpu().numpy().astype(np.uint16) if self._routers.layers else None
            if experts is not None and (len(experts) != len(tokens) or self._routers.chose_twice()):
                raise RunError("its routers do not choose experts once for each token")
            self._sequences.append(TokenSequence(tokens, experts))
        if not all(logits.isfinite().all() for logits in self._logits):
            raise RunError("its logits are not finite")

    @torch.no_grad()
    def check_head_and_causality(self) -> None:
        """Raise `RunError` if no method can compute the model."""
        tokens = self._sequences[0].tokens
        hidden, _ = run_piece(self._model, self._tensor(tokens), None)
        if self._differ(head_logits(self._model, hidden), self._logits[0]):
            raise RunError("its head does more than multiply, scale and cap")
        start = self._stock_logits(tokens[: len(tokens) // 2 + 1])
        if self._differ(start, self._logits[0][: len(start)]):
            is_encoder = getattr(self._model.config, "is_decoder", None) is False
            cause = " (its config.json does not set is_decoder)" if is_encoder else ""
            raise RunError(f"it is not causal, as a token's logits depend on the tokens after it{cause}")

    def problem(self, method: Method, *, gradients: bool = False) -> str:
        """How the method's results differ from the stock model's. Empty if they do not."""
        try:
            if any(map(self._differ, self._walk(method, gradients), self._logits)):
                return "its logits differ"
            if gradients:
                ours = self._take_gradient()
                torch.autograd.backward([_loss(logits) for logits in self._logits], retain_graph=True)
                return "its gradients differ" if self._differ(ours, self._take_gradient()) else ""
        except Exception as error:
            return one_line(error, 120)
        finally:
            self._model.zero_grad()
        return ""

    def _walk(self, method: Method, gradients: bool) -> list[Tensor]:
        """Each sequence's logits by this method. With `gradients`, also leave those of `_loss` on the parameters."""
        tree = method.chunked(self._sequences, 2 * CACHE_ALIGNMENT)
        places = [tree.locate(n, np.arange(len(sequence.tokens))) for n, sequence in enumerate(self._sequences)]
        passes: dict[int, ChunkPass] = {}

        def logits_of(number: int) -> Tensor:
            chunk = tree.chunks[number]
            experts = tree.experts(chunk)
            inputs = self._tensor(tree.tokens(chunk)), self._tensor(chunk.positions())
            with self._routers.routing(None if experts is None else self._tensor(experts)):
                return head_logits(self._model, passes[number](self._model, *inputs))

        logits = []
        with torch.no_grad():
            for chunk in tree.chunks:
                passes[chunk.number] = method.start(chunk, passes)
                logits.append(logits_of(chunk.number))
        for number in reversed(passes) if gradients else ():
            rows = np.concatenate([rows[chunks == number] for chunks, rows in places])
            (_loss(logits_of(number)[self._tensor(rows)]) + passes[number].owed).backward()
        return [torch.stack([logits[chunk][row] for chunk, row in zip(*place, strict=True)]) for place in places]

    def _stock_logits(self, tokens: Indices) -> Tensor:
        logits: Tensor = self._model(input_ids=self._tensor(tokens)[None], use_cache=False).logits[0]
        return logits.float()

    def _take_gradient(self) -> Tensor:
        gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in self._model.parameters()]
        self._model.zero_grad()
        return torch.nn.utils.parameters_to_vector(gradients)

    def _differ(self, ours: Tensor, stock: Tensor) -> bool:
        return ours.shape != stock.shape or not (ours - stock).abs().max() <= self._tolerance * stock.abs().max()

    def _tensor(self, array: Any) -> Tensor:
        return torch.tensor(array, device=self._model.device)


def _loss(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)[:, 5].sum()


def _branching_sequences() -> list[Indices]:
    """A sequence, one that leaves it early, and one that leaves it late and adds a single token, as decoding does."""
    first, other = np.random.default_rng(0).integers(3, 15, (2, 2 * CACHE_ALIGNMENT + 9))
    late = 2 * CACHE_ALIGNMENT
    return [first, np.append(first[:CACHE_ALIGNMENT], other[:5]), np.append(first[:late], 15)]


def _without_unreachable_window(config: PreTrainedConfig) -> PreTrainedConfig:
    """The config, without a window that is as long as the context. Shrinking would bring that into reach."""
    window = getattr(config, "sliding_window", None)
    if window and window >= context_length(config.to_dict()) and not getattr(config, "layer_types", None):
        config = copy.deepcopy(config)
        config.sliding_window = None
    return config


class _Unsupported(Exception):
    """Raised from within a model, to say which of its features tree attention lacks."""


@torch.no_grad()
def _beyond_tree_attention(model: PreTrainedModel) -> str:
    """The feature of the model's attention that tree attention lacks, if any.

    Unlike a comparison of logits, this also finds a feature that only shows at a length that was not shrunken.
    """
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if {"linear_attention", "conv", "hybrid", "hybrid_sliding"} & set(layer_types):
        return "recurrent layers"
    calls: list[None] = []
    try:
        model.set_attn_implementation(_PROBE)
        model(input_ids=torch.arange(3, 7, device=model.device)[None], use_cache=False, calls=calls)
    except _Unsupported as feature:
        return str(feature)
    except Exception:
        return "attention that cannot be replaced"
    return "" if calls else "attention that cannot be replaced"


def _probe_attention(
    _module: Any, query: Tensor, _key: Tensor, value: Tensor, attention_mask: Any, *, calls: list[None], **options: Any
) -> tuple[Tensor, None]:
    used = {name for name, option in options.items() if isinstance(option, Tensor) or option} - _HARMLESS
    if used:
        known = [feature for name, feature in _FEATURES.items() if name in used]
        raise _Unsupported(" and ".join(known) or f"attention that takes {min(used)}")
    if attention_mask is not None:
        raise _Unsupported("local or masked attention")
    calls.append(None)
    return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[-1]), None


def _probe_mask(*, local_size: int | None = None, **_: Any) -> Tensor | None:
    return torch.zeros(1, 1, 1, 1) if local_size else None


AttentionInterface.register(_PROBE, _probe_attention)
AttentionMaskInterface.register(_PROBE, _probe_mask)

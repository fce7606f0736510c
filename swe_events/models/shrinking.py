"""Shrinking a model's config, to get a model with the same mechanisms that runs in milliseconds.

Settings are recognised by their names. One that is not recognised keeps its value, so the copy is larger, never wrong.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from swe_events.errors import RunError, one_line
from swe_events.models.building import model_from_config

Settings = dict[str, Any]
Limits = Mapping[str, float]
"""The largest value of the settings whose names match each pattern."""

SHRUNKEN_LENGTH = 8
"""The size of windows and sparse top-k, in tokens, in a shrunken config."""

_VOCABULARY = 256
_NO_LIMIT = (0, float("inf"))
_MAX_PARAMETERS = 100_000_000
_DEPTHS = (2, 4, 6, 8, 12, 16, 24)
_MAX_DIVISORS_TRIED = 3
_MAX_DEPTHS_TRIED = 3

_WIDTHS = re.compile(
    r"(attention_)?hidden_size|d_model|n_embd|emb_dim|embedding_(dim|size)|word_embed_proj_dim|lru_width"
    r"|mamba_d_ssm|ple_embed_dim|adapter_(input_size|in_dim)"
)
_TEXT_WIDTHS = re.compile(r"(out|text|projection)_hidden_size|\w*out_dim")
_GROUPS = re.compile(r"(swa_)?num_(key_value|kv)_heads|kv_n_heads|num_query_groups|n_mamba_heads|(mamba_n|n|o)_?groups")
_HEADS = re.compile(r"(?!index)\w*(heads|n_head|heads_per_layer)")
_DEPTH = re.compile(r"\w*(layers?|blocks)|depth")
_LAYER_NUMBERS = re.compile(r"\w*(layers|layer_ids|idxs|indices)")
_SIZE_LIMITS = {
    r"\w*(intermediate_size|ffn_dim|ffn_hidden_size)\w*|dff|d_inner|n_inner|dim_ff|feed_forward_size": 64,
    r"\w+_rank|hc_lowrank|hidden_size_per_layer_input|mamba_d_state|\w*state_size|zero_expert_num": 16,
    r"(moe_)?num_experts|num_local_experts|n_routed_experts": 32,
    r"num_experts_per_tok(en)?|top_k_experts|moe_topk|moe_k": 4,
    r"num_kv_shared_layers|split_ngram_parts": 2,
    r"(mamba_)?chunk_size": 16,
}
_LENGTH_LIMITS = {
    r"\w*window(_size|_len)?|attention_chunk_size|local_attention|index_topk|indexer_budget": SHRUNKEN_LENGTH,
    r"floor_scale|log_scaling_n_floor|rel_extent|heavily_compressed_attention": SHRUNKEN_LENGTH,
    r"index_(block_size|compression|num_local_tokens|num_sink_tokens)": 4,
    r"index_topk_blocks": 2,
    r"attn_logit_softcapping": 1.0,  # No length, but scores only reach the real cap with trained weights.
}


class Shrunken(NamedTuple):
    """A shrunken config, and its model in fp32 with seeded random weights."""

    config: PreTrainedConfig
    model: PreTrainedModel


def shrink(config: PreTrainedConfig, *, keep_lengths: bool = False) -> Shrunken:
    """A small copy of a model that has every kind of layer that the model has.

    Windows, sparse top-k and other lengths are cut to `SHRUNKEN_LENGTH`, unless `keep_lengths`. Raises `RunError` if
    `transformers` cannot run any of the copies that were tried.
    """
    problems = []
    with torch.random.fork_rng([]):
        for candidate in _candidates(config, _SIZE_LIMITS if keep_lengths else _SIZE_LIMITS | _LENGTH_LIMITS):
            try:
                shrunken = type(config).from_dict(candidate)
                return Shrunken(shrunken, _runnable_model(shrunken))
            except Exception as error:
                problems.append(one_line(error, 160))
    raise RunError(f"transformers cannot run a shrunken copy of it ({problems[0]})")


def _candidates(config: PreTrainedConfig, limits: Limits) -> Iterator[Settings]:
    """Ever larger copies of the config, as a model may have rules about its sizes that the smallest one breaks."""
    for attempt in range(_MAX_DIVISORS_TRIED):
        narrow = _narrowed(config.to_dict(), limits, attempt, config.get_text_config().to_dict())
        yield from islice(_deep_enough(config, narrow), _MAX_DEPTHS_TRIED)


def _deep_enough(config: PreTrainedConfig, settings: Settings) -> Iterator[Settings]:
    """Ever deeper copies of the settings, each of which has every kind of layer."""
    kinds = _kinds(config, settings)
    for depth in _DEPTHS:
        shallow = _cut_to_depth(settings, depth)
        if kinds and shallow != settings and _kinds(config, shallow) >= kinds:
            yield shallow
    yield settings


@torch.no_grad()
def _runnable_model(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        size = model_from_config(config).num_parameters()
    if size > _MAX_PARAMETERS:
        raise ValueError(f"it has {size:,} parameters")
    torch.default_generator.manual_seed(0)
    model = model_from_config(config)
    randomise(model)
    model(input_ids=torch.arange(3, 3 + 2 * SHRUNKEN_LENGTH)[None], use_cache=False)
    return model


@torch.no_grad()
def randomise(model: PreTrainedModel) -> None:
    """Make every weight matter. A model's own initial weights are small or zero, which hides sinks and gates."""
    for parameter in model.parameters():
        if parameter.dim() > 1 and parameter.is_floating_point():
            parameter.normal_(std=max(parameter.shape[-1], 64) ** -0.5)
        elif parameter.is_floating_point():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    for module in model.modules():
        # Gemma 4 leaves it to a trained norm to scale attention's scores. Unscaled, they amplify rounding errors.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            weight = module.get_parameter("q_norm.weight")
            weight.mul_(len(weight) ** -0.5)
        # Mamba-2's decoding step ignores a limit on its time step, which few of a random model's steps would reach.
        if tuple(getattr(module, "time_step_limit", _NO_LIMIT)) != _NO_LIMIT:
            vars(module)["time_step_limit"] = (0.5, 0.5)


def _narrowed(settings: Settings, limits: Limits, attempt: int, outer: Settings) -> Settings:
    """Divide the width and all numbers of heads by one number, which keeps each head's size and its rotary layout.

    `outer` has the settings of the text model, for a part that has no width of its own or must match the text model's.
    """
    divisor = _divisor(settings, attempt) or _divisor(outer, attempt) or 1

    def narrow(key: str, value: Any) -> Any:
        if isinstance(value, dict):
            return _narrowed(value, limits, attempt, outer)
        if isinstance(value, list):
            return [narrow(key, entry) for entry in value]
        if type(value) not in (int, float) or value <= 0:
            return value
        if re.fullmatch(r"\w*token_(id|index)", key) and value >= _VOCABULARY:
            return _VOCABULARY - 1 - value % (_VOCABULARY // 4)
        if "vocab" in key:
            return _VOCABULARY
        if _TEXT_WIDTHS.fullmatch(key) and value == outer.get("hidden_size"):
            return value // (_divisor(outer, attempt) or 1)
        if any(pattern.fullmatch(key) for pattern in (_WIDTHS, _GROUPS, _HEADS)):
            return max(1, value // divisor)
        return min([value, *(limit for pattern, limit in limits.items() if re.fullmatch(pattern, key))])

    return {key: narrow(str(key), value) for key, value in settings.items()}


def _divisor(settings: Settings, attempt: int) -> int | None:
    """A number that divides the width and the heads: the largest at first, then ever smaller. None with no width."""
    numbers = {key: value for key, value in settings.items() if type(value) is int and isinstance(key, str)}
    widths = [value for key, value in numbers.items() if _WIDTHS.fullmatch(key)]
    heads = [value for key, value in numbers.items() if _HEADS.fullmatch(key) and not _GROUPS.fullmatch(key)]
    if not widths:
        return None
    # Matrix kernels want rows of a multiple of 8.
    multiples = [count for count in heads if count > 1] + [width // 8 for width in widths]
    divisors = [n for n in range(max(widths) // 32, 1, -1) if all(multiple % n == 0 for multiple in multiples)]
    return divisors[attempt] if attempt < len(divisors) else 1


def _cut_to_depth(settings: Settings, depth: int) -> Settings:
    """Keep the first `depth` layers of each of the model's towers."""
    depths = {value for key, value in settings.items() if type(value) is int and _DEPTH.fullmatch(str(key))}
    depths.add(len(settings.get("layers_block_type") or ()))
    shallow: Settings = {}
    for key, value in settings.items():
        if key == "per_layer_config" and value:
            value = {number: layer for number, layer in value.items() if int(number) < depth}
        elif isinstance(value, dict):
            value = _cut_to_depth(value, depth)
        elif isinstance(value, list) and len(value) in depths and len(value) > depth:
            value = value[:depth]
        elif isinstance(value, list) and _LAYER_NUMBERS.fullmatch(key):
            value = [number for number in value if type(number) is not int or number < depth]
        elif type(value) is int and _DEPTH.fullmatch(str(key)):
            value = min(value, depth)
        shallow[key] = value
    return shallow


def _kinds(config: PreTrainedConfig, settings: Settings) -> set[tuple[Any, ...]]:
    """The distinct modules of the model with these settings, and its layer types. Empty if it cannot be built."""
    with suppress(Exception), torch.device("meta"):
        model = model_from_config(type(config).from_dict(settings))
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
        return {_kind(module) for module in model.modules()} | {(layer_type,) for layer_type in layer_types}
    return set()


def _kind(module: nn.Module) -> tuple[Any, ...]:
    """A module's class and its switches, such as whether it has a window or shares another layer's keys."""
    switches = {name: value for name, value in vars(module).items() if isinstance(value, bool | str | None)}
    return (type(module), *sorted(switches.items()))

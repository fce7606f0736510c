"""Estimate roughly how much memory each device needs, from the model's config. docs/deployment.md has the formula."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from swe_events.config import Config
from swe_events.config.section import Slot
from swe_events.models.building import empty_model, loading
from swe_events.models.layers import decoder_layers

_PROCESS_BYTES = 1_500_000_000
_ACTIVATIONS_PER_LAYER = 34
"""Hidden-size vectors saved for backward, per token and layer, assuming a gated MLP of about 4x the hidden size."""


class MemoryEstimate(NamedTuple):
    """The memory that one engine, or the trainer, needs on its devices."""

    role: str
    slots: Sequence[Slot]
    """The device of each rank: a GPU's number, or "cpu"."""
    size: int
    """Bytes on each of the slots."""


def estimate_memory(config: Config, model_folder: Path) -> list[MemoryEstimate]:
    """Estimate the memory of each engine in the `devices` config section, and of the trainer if it is listed there."""
    with loading(model_folder):
        model = empty_model(model_folder, trust_remote_code=config.model.trust_remote_code)
    needs = [
        MemoryEstimate(f"engine {number}", slots, _engine_bytes(config, model, slots))
        for number, slots in enumerate(config.devices.engines)
    ]
    if config.devices.trainer:
        needs.append(MemoryEstimate("the trainer", config.devices.trainer, _rank_bytes(config, model)))
    return needs


def _engine_bytes(config: Config, model: PreTrainedModel, slots: Sequence[Slot]) -> int:
    """Bytes per engine rank: its share of the weights and of a KV cache for `engine.max_total_tokens`.

    On a GPU, SGLang fills the remaining memory with more KV cache.
    """
    element_bytes = 4 if "cpu" in slots else getattr(torch, config.model.dtype).itemsize
    elements = model.num_parameters() + _kv_elements(model) * config.engine.max_total_tokens
    return int(_PROCESS_BYTES + element_bytes * elements // len(slots))


def _rank_bytes(config: Config, model: PreTrainedModel) -> int:
    """Bytes per trainer rank: its FSDP shard of the training state, gathered layers and activations."""
    trainer = config.trainer
    layers = decoder_layers(model)
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers]
    element_bytes = getattr(torch, config.model.dtype).itemsize if trainer.mixed_precision else 4
    shards = trainer.ranks_per_replica or len(config.devices.trainer) // trainer.replicas
    # Five fp32 values per parameter: the weight rounded as the engines hold it, the master weight, the gradient, and
    # Adam's two moments. A KL penalty adds a sixth, for the reference model.
    sharded = 4 * (5 + bool(trainer.kl_weight)) * model.num_parameters() // shards
    if "cpu" in config.devices.trainer:  # Add the state's copy for a checkpoint. A GPU rank keeps it off the GPU.
        sharded += 4 * 3 * model.num_parameters() // shards
    # FSDP holds the embeddings and up to two layers unsharded at once, each with an fp32 gradient.
    gathered = (element_bytes + 4) * (model.num_parameters() - sum(sizes) + 2 * max(sizes, default=0))
    activations = _activation_bytes(config, model, element_bytes)
    # Each token's logits (top-k or the whole vocabulary) with their ids and gradients.
    kept_ids = config.sampling.top_k if trainer.replay_keep_sets else model.config.get_text_config().vocab_size
    logits = 40 * kept_ids * trainer.micro_batch_tokens
    return int(_PROCESS_BYTES + sharded + gathered + activations + logits)


def _activation_bytes(config: Config, model: PreTrainedModel, element_bytes: int) -> int:
    """Bytes that a rank keeps for the backward pass over one context, which may span many micro-batches."""
    trainer = config.trainer
    shape = model.config.get_text_config()
    context = max(trainer.micro_batch_tokens, config.agent.context_tokens or 0)
    if trainer.activation_checkpointing:  # Every layer's input, and one layer's activations for one micro-batch.
        vectors = shape.num_hidden_layers * context + _ACTIVATIONS_PER_LAYER * trainer.micro_batch_tokens
    else:
        vectors = shape.num_hidden_layers * context * _ACTIVATIONS_PER_LAYER
    keys_and_values = (element_bytes + 4) * _kv_elements(model) * context  # With their fp32 gradients.
    return int(element_bytes * shape.hidden_size * vectors + keys_and_values) // trainer.context_parallel


def _kv_elements(model: PreTrainedModel) -> int:
    """The elements in one token's keys and values, over all layers."""
    shape = model.config.get_text_config()
    head_size = getattr(shape, "head_dim", None) or shape.hidden_size // shape.num_attention_heads
    kv_heads = getattr(shape, "num_key_value_heads", shape.num_attention_heads)
    return int(2 * shape.num_hidden_layers * kv_heads * head_size)

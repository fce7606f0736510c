"""Choosing a layout for the trainer on some GPUs, and saying whether it fits."""

import math
from pathlib import Path

import torch
from pydantic import BaseModel
from transformers import PreTrainedModel

from swe_events.config import Config
from swe_events.config.loading import Settings, to_settings, with_settings
from swe_events.models.building import empty_model, loading
from swe_events.models.experts import expert_shape
from swe_events.models.layers import count_recurrent_layers, decoder_layers
from swe_events.models.methods import Method
from swe_events.models.policy import choose_for
from swe_events.planning.dry_run import TrainerMemory, trainer_memory
from swe_events.trainer.distributed import count_replicas
from swe_events.trainer.sharding import divisible_experts

GB = 1e9
_PROCESS_BYTES = 2.5e9
"""Besides its tensors, a process on a GPU has a CUDA context, NCCL's buffers and kernels' workspaces."""
_FRAGMENTATION = 0.05
_TIMEOUT_S = 600
_TOKENS_PER_RANK = {Method.TREE: 8192, Method.CACHE: 2048, Method.WHOLE: 2048}
"""In a micro-batch. A quarter of it is tried if nothing else fits."""
_QUANTISED_BYTES = {"fp8": 1, "nvfp4": 9 / 16}


class Plan(BaseModel):
    """The memory of one GPU, and the settings that give it."""

    fits: bool
    """Whether the peak and the reserve are within the GPU's memory."""
    peak_gb: float
    """The trainer's tensors at their peak, and the engine's if it shares the GPU."""
    reserve_gb: float
    """An allowance for what is not a tensor, and for fragmentation."""
    trainer_gb: float
    state_gb: float
    """The part of `trainer_gb` that is weights, gradients and the optimiser."""
    engine_gb: float
    """A whole engine's weights and KV cache."""
    engine_included: bool
    layout: dict[str, int | bool]
    """Keys of the `trainer` section."""


def make_plan(config: Config, folder: Path, gpus: int, gpu_gb: float, context: int, *, with_engine: bool) -> Plan:
    """The fastest layout that fits, or else the smallest. Keys that the config sets are kept.

    Experts are divided as far as they go. Then the optimiser is offloaded only if it must be, and a context is shared
    by as few ranks as will do.
    """
    with loading(folder):
        model = empty_model(folder, trust_remote_code=config.model.trust_remote_code)
    method = choose_for(model, torch.device("cpu")).method
    on_gpu = config.model.device != "cpu"
    given = {key: getattr(config.trainer, key) for key in config.trainer.model_fields_set}
    shards = gpus // count_replicas(config.trainer, gpus)
    experts = expert_shape(model.config.to_dict()) if divisible_experts(model) else None
    heads = model.config.get_text_config().num_attention_heads if method is Method.TREE else 1
    group_sizes = [size for size in range(1, gpus + 1) if math.gcd(gpus, heads) % size == 0]
    engine = engine_bytes(config, model, context, on_gpu=on_gpu)
    shared = engine / gpus if with_engine else 0
    memories: dict[str, TrainerMemory] = {}

    def plan_for(group_size: int, offload: bool, tokens: int) -> Plan:
        group_size = given.get("context_parallel", group_size)
        chosen = {
            "expert_parallel": math.gcd(shards, experts.per_layer) if experts else 1,
            "context_parallel": group_size,
            "offload_optimizer": offload,
            "micro_batch_tokens": min(context, tokens * group_size),
            "activation_checkpointing": True,
        }
        layout = {key: given.get(key, value) for key, value in chosen.items()}
        laid_out = with_settings(config, {f"trainer.{key}": value for key, value in layout.items()})
        if repr(layout) not in memories:
            simulated = as_on_gpu(laid_out) if on_gpu else laid_out
            memories[repr(layout)] = trainer_memory(
                simulated, folder, gpus, context, on_gpu=on_gpu, timeout_s=_TIMEOUT_S
            )
        memory = memories[repr(layout)]
        peak = memory.peak + shared
        reserve = reserve_bytes(peak, processes=1 + with_engine)
        sizes = {"peak": peak, "reserve": reserve, "trainer": memory.peak, "state": memory.state, "engine": engine}
        gigabytes = {f"{name}_gb": round(size / GB, 6) for name, size in sizes.items()}
        return Plan(fits=peak + reserve <= gpu_gb * GB, engine_included=with_engine, layout=layout, **gigabytes)

    tokens = _TOKENS_PER_RANK[method]
    widest = plan_for(group_sizes[-1], False, tokens)
    offload = on_gpu and not config.trainer.lora_rank and not widest.fits
    # Guess the smallest group: offloading halves the state, and the rest grows as a rank's share of the context.
    spare_gb = gpu_gb - widest.peak_gb - widest.reserve_gb + offload * widest.state_gb / 2
    growth = 1 + max(0, spare_gb) / (1 + _FRAGMENTATION) / (widest.trainer_gb - widest.state_gb)
    guess = next(size for size in group_sizes if size * growth >= group_sizes[-1])
    for group_size, own_tokens in ((guess, tokens), (group_sizes[-1], tokens), (group_sizes[-1], tokens // 4)):
        plan = plan_for(group_size, offload, own_tokens)
        if plan.fits:
            break
    return plan


def as_on_gpu(config: Config) -> Config:
    """The config, with the settings that it leaves to the device set as they are on CUDA."""
    in_bf16 = config.model.dtype == "bfloat16" and config.model.compute_dtype != "float32"
    defaults: Settings = {"trainer.activation_checkpointing": True, "trainer.mixed_precision": in_bf16}
    unset = {key: value for key, value in defaults.items() if to_settings(config)[key] is None}
    return with_settings(config, unset | {"model.compute_dtype": "bfloat16" if in_bf16 else "float32"})


def reserve_bytes(tensor_bytes: float, processes: int = 1) -> float:
    """What to keep free beside a device's tensors."""
    return _FRAGMENTATION * tensor_bytes + processes * _PROCESS_BYTES


def engine_bytes(config: Config, model: PreTrainedModel, context: int, *, on_gpu: bool) -> int:
    """An engine's weights, and its KV cache for one context or for `engine.max_total_tokens`, whichever is more."""
    width = getattr(torch, config.model.dtype).itemsize if on_gpu else 4
    weights = width * model.num_parameters()
    if config.model.quantization and on_gpu:
        weights -= (width - _QUANTISED_BYTES[config.model.quantization]) * _in_layers(model)
    return int(weights + width * _kv_elements(model) * max(context, config.engine.max_total_tokens))


def _in_layers(model: PreTrainedModel) -> int:
    return sum(parameter.numel() for layer in decoder_layers(model) for parameter in layer.parameters())


def _kv_elements(model: PreTrainedModel) -> int:
    """The elements in one token's keys and values, over all layers. Windows are taken to keep every token."""
    text = model.config.get_text_config().to_dict()
    heads = text.get("num_attention_heads") or 0
    layers = len(decoder_layers(model)) - count_recurrent_layers(text)
    if text.get("kv_lora_rank"):  # Latent attention.
        return int(layers * (text["kv_lora_rank"] + text["qk_rope_head_dim"]))
    head_size = text.get("head_dim") or text.get("hidden_size", 0) // max(heads, 1)
    return int(2 * layers * (text.get("num_key_value_heads") or heads) * head_size)

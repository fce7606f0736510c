"""Tiny random models, and episodes that the local engine samples from them."""

from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from swe_events.config import Config
from swe_events.engines.local.decoder import Decoder
from swe_events.engines.local.protocol import DecodeRequest, GenerateBody, SamplingParams
from swe_events.events import ExpertChoices, KeepSets, Segment, VersionSpan
from swe_events.models.policy import load_policy
from swe_events.models.precision import choose_compute_dtype, store_matrices_in_bfloat16
from swe_events.models.shrinking import randomise
from swe_events.models.tokenizer import Tokenizer
from swe_events.trainer.episode import Episode

KEPT = 8
_VOCABULARY = 256
_PROMPT_TOKENS = 150
_SAMPLED_TOKENS = 24
_SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": _VOCABULARY}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}

MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "dense": ("qwen3", {"head_dim": 32}),
    "experts": ("qwen3_moe", _EXPERTS | {"num_experts": 8, "head_dim": 32}),
    "latent attention": (
        "deepseek_v3",
        _EXPERTS
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
        | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32},
    ),
    "sliding window": ("gemma3_text", {"head_dim": 32, "sliding_window": 16, "sliding_window_pattern": 2}),
}
"""One model for each mechanism that has kernels of its own: its type, and its settings."""


def write_model(name: str, folder: Path, **changes: Any) -> Path:
    """Write one of `MODELS` as a model folder."""
    model_type, settings = MODELS[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **_SIZES | settings | changes))
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(number): number for number in range(_VOCABULARY)}, "0")
    PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), eos_token="1").save_pretrained(folder)
    return folder


def sample_group(folder: Path, config: Config, size: int) -> list[Episode]:
    """Episodes that share a prompt, from the local engine on the config's device and in its precision."""
    model = load_policy(folder, config.model.device)
    dtype = choose_compute_dtype(config.model, model.device)
    if dtype == "bfloat16":
        store_matrices_in_bfloat16(model)
    decoder = Decoder(model, Tokenizer(folder), config.engine, dtype)
    prompt = np.random.default_rng(0).integers(2, _VOCABULARY, _PROMPT_TOKENS).tolist()
    sampling = SamplingParams(max_new_tokens=_SAMPLED_TOKENS, top_k=KEPT, ignore_eos=True)
    body = GenerateBody(return_sampling_mask=True, return_routed_experts=True)
    requests = [DecodeRequest(prompt, sampling, body, seed=seed) for seed in range(size)]
    decoder.submit(requests)
    while decoder.has_work:
        decoder.step("0")
    return list(map(_as_episode, requests))


def _as_episode(request: DecodeRequest) -> Episode:
    segment = Segment(
        token_ids=request.prompt + request.output_ids,
        loss_mask=np.repeat([0, 1], [_PROMPT_TOKENS, _SAMPLED_TOKENS]).tolist(),
        log_probs=[token.kept_log_probs[token.rank] for token in request.output],
        versions=[VersionSpan(version=0, start=0, end=_SAMPLED_TOKENS)],
    )
    episode = Episode.of_segments([segment], KeepSets.from_lists([list(token.kept_ids) for token in request.output]))
    experts = ExpertChoices(np.array(request.experts)) if request.experts else None
    return Episode(episode.trajectory, episode.keep_sets, experts)

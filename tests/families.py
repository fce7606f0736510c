"""Tiny shapes of the model families that people train today, and how their published files differ from what
`save_pretrained` writes.

Each has every kind of layer that the real model has. Windows and sparse top-k are 4, which the tiny tasks exceed.
"""

import json
from dataclasses import dataclass, field

from safetensors.torch import load_file, save_file

WINDOW = 4
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}
DEEPSEEK_YARN = YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
OLMO_ROPE = {
    "rope_theta": 500000.0,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    | {"attention_factor": 1.1386294361119891, "beta_fast": 32.0, "beta_slow": 1.0},
}
UNTIED = {"tie_word_embeddings": False}
SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6}
LATENT |= {"num_key_value_heads": 4}
# With few heads, the indexer's ReLU leaves many scores tied at 0, and the top-k then depends on the kernel.
INDEXER = {"index_topk": WINDOW, "index_n_heads": 16, "index_head_dim": 8}
SIGMOID_ROUTER = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_shared_experts": 1},
    **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5, "norm_topk_prob": True},
}
DEEPSEEK_LAYERS = {
    **SIGMOID_ROUTER,
    **UNTIED,
    **{"num_hidden_layers": 3, "first_k_dense_replace": 1},
    **{"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}
KIMI_K2 = DEEPSEEK_LAYERS | LATENT | {"rope_parameters": DEEPSEEK_YARN}
DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2, "head_dim": 16},
    **{"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_EXPERTS |= UNTIED | {"shared_expert_intermediate_size": 32}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
QWEN3_5 = DELTA_NET | {"rope_parameters": QWEN_ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
VISION = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 2}
# The published config has these names for the same sizes, and SGLang reads them.
KIMI_VISION_KEYS = {
    **{"vt_hidden_size": 16, "vt_intermediate_size": 32, "vt_num_hidden_layers": 1, "vt_num_attention_heads": 2},
    **{"init_pos_emb_height": 4, "init_pos_emb_width": 4, "mm_hidden_size": 16, "text_hidden_size": 32},
}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}


@dataclass(frozen=True)
class Family:
    text: dict
    """The text model's config, over `tiny.SIZES`."""
    wrapper: dict | None = None
    """The rest of the config, if the text model lies inside a multimodal one."""
    built_as: str | None = None
    """The model type in `transformers`, if the published one is another."""
    published: dict = field(default_factory=dict)
    """Keys that the published config.json has for the text model, and `transformers` does not write."""
    unpublished: tuple[str, ...] = ()
    """Keys that `transformers` writes in their place."""
    architecture: str | None = None
    """The published name of the model's class, if `transformers` spells it otherwise."""
    renamed: dict = field(default_factory=dict)
    """The published prefix of tensor names, for each prefix that `transformers` writes differently."""
    stacks_experts: bool = False
    """Whether the published files keep a layer's experts stacked, where `transformers` would write them apart."""


CURRENT_FAMILIES = {
    "kimi_k2": Family(KIMI_K2, built_as="deepseek_v3", published={"model_type": "kimi_k2"}),
    "kimi_k25": Family(
        KIMI_K2,
        wrapper={
            "vision_config": VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "pos_emb_height": 4, "pos_emb_width": 4}
            | KIMI_VISION_KEYS,
            "projection_hidden_size": 16,
        },
        published={"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]},
        renamed={
            "language_model.model.blocks.": "language_model.model.layers.",
            "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
            "model.mm_projector.": "mm_projector.",
        },
        architecture="KimiK25ForConditionalGeneration",
    ),
    "deepseek_v32": Family(KIMI_K2 | INDEXER | {"n_group": 4, "topk_group": 2}),
    "glm4_moe": Family(DEEPSEEK_LAYERS | {"head_dim": 8, "attention_bias": True, "use_qk_norm": True}),
    "glm_moe_dsa": Family(DEEPSEEK_LAYERS | LATENT | INDEXER | {"indexer_types": ["full", "full", "shared"]}),
    "minimax_m2": Family(
        UNTIED | {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 8, "rotary_dim": 4},
        published={"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True},
    ),
    "qwen3_next": Family(DELTA_NET | QWEN_EXPERTS, published={"full_attention_interval": 2}),
    "qwen3_5": Family(QWEN3_5, wrapper={"vision_config": QWEN_VISION}, published={"full_attention_interval": 2}),
    "qwen3_5_moe": Family(
        QWEN3_5 | QWEN_EXPERTS,
        wrapper={"vision_config": QWEN_VISION},
        published={"full_attention_interval": 2},
        stacks_experts=True,
    ),
    "gpt_oss": Family(
        SLIDING
        | UNTIED
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 8}
        | {"rope_parameters": YARN | {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}}
    ),
    "gemma3_text": Family(SLIDING | {"head_dim": 8, "query_pre_attn_scalar": 16}),
    "gemma4": Family(
        {
            **{"num_hidden_layers": 4, "layer_types": SLIDING["layer_types"] * 2, "sliding_window": WINDOW},
            **{"head_dim": 8, "global_head_dim": 16, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
            **{"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
            **{"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
            "final_logit_softcapping": 10.0,
        },
        wrapper={
            "vision_config": VISION
            | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
            | {"position_embedding_size": 16}
        },
        published={"global_head_dim": 16, "num_global_key_value_heads": 1},
        unpublished=("per_layer_config",),
    ),
    "olmo3": Family(
        SLIDING | UNTIED | OLMO_ROPE,
        published=OLMO_ROPE,
        unpublished=("rope_parameters",),
    ),
    "nemotron_h": Family(
        SIGMOID_ROUTER
        | UNTIED
        | {"num_hidden_layers": 4, "hybrid_override_pattern": "ME*-", "head_dim": 8}
        | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "chunk_size": WINDOW}
        | {"moe_shared_expert_intermediate_size": 32},
        published={"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
        unpublished=("layers_block_type", "mtp_layers_block_type"),
    ),
    "granitemoehybrid": Family(
        {
            **{"layer_types": ["linear_attention", "full_attention"], "position_embedding_type": "nope"},
            **{"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": WINDOW},
            **{"num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 32},
            **{"logits_scaling": 2.0, "attention_multiplier": 0.25},
            **{"embedding_multiplier": 2.0, "residual_multiplier": 0.5},
        },
        published={"layer_types": ["mamba", "attention"]},
    ),
    "kimi_linear": Family(
        LATENT
        | UNTIED
        | {"q_lora_rank": None, "first_k_dense_replace": 1}
        | {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"moe_layer_freq": 1, "moe_router_activation_func": "sigmoid", "use_grouped_topk": True, "mla_use_nope": True}
        | {
            "linear_attn_config": {"kda_layers": [1], "full_attn_layers": [2]}
            | {"head_dim": 8, "num_heads": 2, "short_conv_kernel_size": 4}
        },
        renamed={"model.layers.0.block_sparse_moe.": "model.layers.0.mlp."},
    ),
}


def rewrite_as_published(folder, family):
    """Turn what `save_pretrained` wrote into the family's published layout."""
    config = json.loads((folder / "config.json").read_text())
    if family.architecture:
        config["architectures"] = [family.architecture]
    text = config.get("text_config", config)
    text |= family.published
    for key in family.unpublished:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for written, published in family.renamed.items():
            name = name.replace(written, published)
        tensors[name] = tensor.float() if name.endswith("e_score_correction_bias") else tensor
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})

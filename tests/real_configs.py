"""The published shapes of some real models, as their config.json files give them."""

import json

_QWEN3 = {"vocab_size": 151936, "head_dim": 128, "num_attention_heads": 32, "tie_word_embeddings": False}
REAL_CONFIGS = {
    "Qwen3-8B": _QWEN3
    | {"model_type": "qwen3", "hidden_size": 4096, "num_hidden_layers": 36, "num_key_value_heads": 8}
    | {"intermediate_size": 12288, "max_position_embeddings": 40960},
    "Qwen3-30B-A3B": _QWEN3
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "num_hidden_layers": 48, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "max_position_embeddings": 262144},
    "Kimi-K2": {"model_type": "kimi_k2", "vocab_size": 163840, "hidden_size": 7168, "num_hidden_layers": 61}
    | {"num_attention_heads": 64, "num_key_value_heads": 64, "intermediate_size": 18432, "first_k_dense_replace": 1}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"n_routed_experts": 384, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1}
    | {"n_group": 1, "topk_group": 1, "max_position_embeddings": 131072, "tie_word_embeddings": False},
}


def config_only(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(REAL_CONFIGS[name] | changes))
    return folder

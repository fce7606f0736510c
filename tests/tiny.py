"""A model small enough to train in seconds, and tasks it can learn: `f` returns its argument, `g` returns 2."""

import copy
import json
import random
from pathlib import Path

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DeepseekV3Config,
    PreTrainedTokenizerFast,
)

from tests.families import CURRENT_FAMILIES, rewrite_as_published

ANSWERS = [" x", " 1", " 2", " 3"]
# " f" and "g" also spell " fg", which the tokenizer would merge.
WORDS = ["<unk>", "<eos>", "\n", "def", " fg", " f", " g", "g", "(x):\n    return", "#", *"abcde", *ANSWERS]

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
YARN = {"rope_theta": 10000.0, "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MIXTURES = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 64, "norm_topk_prob": True, "tie_word_embeddings": False},
    "mixtral": {"num_local_experts": 8, "tie_word_embeddings": False},
    "granitemoe": {"num_local_experts": 8, "logits_scaling": 2.0, "attention_multiplier": 0.25},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "moe_intermediate_size": 64, "n_shared_experts": 1, "n_group": 4, "topk_group": 2},
        **{"q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 6},
        **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "num_key_value_heads": 4},
        **{"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512} | YARN,
    },
}


def prompt(function, comment):
    return f"#{comment}\ndef {function}(x):\n    return"


def make_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    pattern = r"\(x\):\n    return|def| fg| [fgx123]|[\s\S]"
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", eos_token="<eos>")


def _random_model(family, options):
    shape = SIZES | {"num_hidden_layers": 2, "tie_word_embeddings": True, "eos_token_id": 1, "bos_token_id": None}
    shape |= {"max_position_embeddings": 2048, "vocab_size": len(WORDS), "initializer_range": 0.1}
    if family not in CURRENT_FAMILIES:
        shape |= MIXTURES[family] | {"num_experts_per_tok": 2} if family in MIXTURES else {}
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | options))
    current = copy.deepcopy(CURRENT_FAMILIES[family])  # A config edits the dicts that it is given.
    shape |= {"pad_token_id": None} | current.text | options
    if family == "gemma4":
        shape |= {"vocab_size_per_layer_input": shape["vocab_size"], "pad_token_id": 0}
    if current.wrapper is None:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(current.built_as or family, **shape))
    tied = shape["tie_word_embeddings"]
    config = AutoConfig.for_model(family, text_config=shape, tie_word_embeddings=tied, **current.wrapper)
    return AutoModelForImageTextToText.from_config(config)


def load_stock(folder, dtype=torch.float32):
    """The model in a folder as `transformers` alone loads it, with its vision tower if it has one."""
    config = json.loads(Path(folder, "config.json").read_text())
    if config["model_type"] == "kimi_k2":  # Its own code is DeepSeek-V3's, and `transformers` lacks the name.
        del config["model_type"]
        return AutoModelForCausalLM.from_pretrained(folder, config=DeepseekV3Config(**config), dtype=dtype)
    auto = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=dtype)


def make_model(folder, seed=0, warm_up_steps=120, family="llama", **options):
    """Warmed up to answer with one right and two wrong expressions, so that a third of its answers pass.

    `options` go to the text model's config.
    """
    torch.manual_seed(seed)
    rng, tokenizer = random.Random(seed), make_tokenizer()
    model = _random_model(family, options)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.05)
    # A sparse indexer gets no gradient, and its choices jump as its inputs move, so it needs smaller steps.
    optimiser = torch.optim.Adam(model.parameters(), lr=4e-3 if hasattr(model.config, "index_topk") else 1e-2)
    for _ in range(warm_up_steps):
        texts = [
            prompt(function, "".join(rng.choices("abcde", k=2))) + answer + "\n"
            for function in "fg"
            for answer in (" x" if function == "f" else " 2", " 1", " 3") * 2
        ]
        ids = torch.tensor([tokenizer.encode(text) for text in texts])
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    current = CURRENT_FAMILIES.get(family)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not (current and current.stacks_experts))
    if current:
        rewrite_as_published(Path(folder), current)
    if family.startswith("qwen3_5"):  # `transformers` forces Qwen's byte-level rules on it, which spare added tokens.
        tokenizer.add_tokens(WORDS[2:])
    tokenizer.save_pretrained(folder)
    return folder


def write_tasks(path):
    tasks = [
        {
            "id": f"{function}-{first}{second}",
            "prompt": prompt(function, first + second),
            "tests": [{"call": f"{function}(7)", "expect": expected}],
            "max_new_tokens": 4,
            "split": "held_out" if first == second else "train",
        }
        for function, expected in (("f", 7), ("g", 2))
        for first in "abcde"
        for second in "abcde"
    ]
    path.write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return path

"""Every causal-LM type in the installed `transformers`, tiny, through the engine, the trainer, a delta and an export.

Writes the table in docs/model-types.md. Results are kept in a file, so a run that was cut off goes on from there.
"""

import argparse
import json
import re
import tempfile
import time
import traceback
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from swe_events.errors import RunError, one_line
from swe_events.logs import silence_logs
from swe_events.models.attention import IMPLEMENTATION
from swe_events.models.context import context_length
from swe_events.models.head import head_logits, measure_head
from swe_events.models.methods import Method
from swe_events.models.prefix_tree import TokenSequence
from swe_events.models.routers import Routers
from swe_events.models.shrinking import shrink
from tests.any_model import Differences, compare_with_stock, load_stock, save_shrunken

TOLERANCE = 1e-4
LONG_CONTEXT = 4400
"""Past 4,096, the usual size of a window."""
TABLE = Path(__file__).parents[1] / "docs/model-types.md"

ROPE = {"rope_type": "default", "rope_theta": 10000.0}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
SHALLOW_GEMMA = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
SHALLOW_GEMMA |= {"num_kv_shared_layers": 2, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]}
COMPLETIONS: dict[str, dict] = {
    "bamba": {"attn_layer_indices": [1, 9, 18]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_v2": {"num_experts_per_tok": 6, "n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy"},
    "dots1": {"num_experts_per_tok": 6, "n_routed_experts": 128, "n_shared_experts": 2},
    "emu3": {"vocabulary_map": {"<image>": 20, "<|extra_200|>": 21}},
    "gemma3n_text": SHALLOW_GEMMA,
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "minicpm3": {"tie_word_embeddings": False},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"tie_word_embeddings": False},
}
"""What to add to a default config that cannot run as it is, or turns a mechanism off.

Some would also give a random model that always samples one token, or that amplifies rounding beyond the tolerance.
"""


def default_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {}))
    if getattr(config, "is_decoder", None) is False:  # How an encoder such as BERT is made a causal LM.
        config.is_decoder = True
    return config


def examine(model_type: str, scratch: Path) -> dict:
    try:
        folder = save_shrunken(default_config(model_type), scratch / "model")
        load_stock(folder)
    except Exception as error:
        return {"verdict": "not built", "note": one_line(error)}
    try:
        choice, differences = compare_with_stock(folder, scratch)
        measured = differences._asdict()
        if choice.method is Method.TREE:
            measured["long"] = at_real_lengths(model_type)
    except RunError as error:
        return {"verdict": "refused", "note": str(error).replace(str(folder), "its folder")}
    except Exception as error:
        return {"verdict": "failed", "note": one_line(error), "trace": traceback.format_exc()}
    verdict = "works" if all(difference <= TOLERANCE for difference in measured.values()) else "wrong"
    return {"verdict": verdict, "method": choice.method.value, "note": choice.reason, "differences": measured}


@torch.no_grad()
def at_real_lengths(model_type: str) -> float:
    """Tree attention's error in log-probs with no length shrunken. It would show a window that the check overlooks."""
    config, model = shrink(default_config(model_type), keep_lengths=True)
    tokens = np.random.default_rng(0).integers(3, 100, min(LONG_CONTEXT, context_length(config.to_dict())))
    routers = Routers(model)
    with routers.routing():
        measure_head(model)
        expected = model(input_ids=torch.tensor(tokens)[None], use_cache=False).logits[0]
    [chunk] = Method.TREE.chunked([TokenSequence(tokens)], len(tokens)).chunks
    model.set_attn_implementation(IMPLEMENTATION)
    with routers.routing(routers.own_choices() if routers.layers else None):
        hidden = Method.TREE.start(chunk, {})(model, torch.tensor(tokens), torch.arange(len(tokens)))
    return (head_logits(model, hidden).log_softmax(-1) - expected.log_softmax(-1)).abs().max().item()


def table(results: dict[str, dict]) -> str:
    """The page of the manual. Types with the same outcome share a row."""
    rows = defaultdict(list)
    for model_type, result in sorted(results.items()):
        note = re.sub(r"^\w+ is not supported: |; choose another model$", "", result["note"])
        rows[result["verdict"], result.get("method", ""), note].append(f"`{model_type}`")
    verdicts = Counter(result["verdict"] for result in results.values())
    built = len(results) - verdicts["not built"]
    working = [result["differences"] for result in results.values() if result["verdict"] == "works"]
    largest = {key: max(each.get(key, 0) for each in working) for key in (*Differences._fields, "long")}
    lines = [
        "# Model types",
        "",
        "<!-- Written by `python -m benchmarks.census`. -->",
        "",
        f"`transformers` {transformers.__version__} has {len(results)} causal-LM types, and {built} can be built tiny. "
        f"Of those, **{verdicts['works']} work ({verdicts['works'] / built:.0%})**, {verdicts['refused']} are refused, "
        f"{verdicts['failed']} fail after loading, and {verdicts['wrong']} give wrong results. "
        "[Models](models.md#the-census) explains the methods, and what is compared.",
        "",
        "Among those that work, the largest differences from the stock model are "
        "{engine:.0e} for the engine, {trainer:.0e} for the trainer, {gradient:.0e} for gradients, "
        "{export:.0e} for exports, and {long:.0e} on long contexts.".format(**largest),
        "",
        "| Result | Method | Because of | Types |",
        "|---|---|---|---|",
    ]
    for (verdict, method, note), types in sorted(rows.items(), key=lambda row: (row[0][0] != "works", -len(row[1]))):
        lines.append(f"| {verdict} | {method} | {note.replace('|', '/')} | {', '.join(types)} |")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="examine only these, even if they have a result")
    parser.add_argument("--results", type=Path, default=Path("runs/census.json"))
    arguments = parser.parse_args()
    silence_logs()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for model_type in arguments.types or [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]:
        started = time.process_time()
        with tempfile.TemporaryDirectory() as scratch:
            result = results[model_type] = examine(model_type, Path(scratch))
        arguments.results.write_text(json.dumps(results, indent=1))
        print(model_type, f"{time.process_time() - started:.0f} s", result["verdict"], result["note"], flush=True)
    if results.keys() == MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        TABLE.write_text(table(results))


if __name__ == "__main__":
    main()

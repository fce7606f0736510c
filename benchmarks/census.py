"""Every causal-LM type in the installed `transformers`, tiny, through the engine, the trainer, a delta and an export.

Writes the table in docs/model-types.md. Results are kept in a file, so a run that was cut off goes on from there.
"""

import argparse
import json
import tempfile
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import transformers
from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from swe_events.errors import RunError, one_line
from swe_events.logs import silence_logs
from swe_events.models.context import context_length
from swe_events.models.methods import Method
from tests.any_model import SETTINGS, compare_with_stock, save_shrunken

TOLERANCE = 1e-4
LONG_PROMPT = 8300
"""Past the longest window or position scale that any default config has."""
TABLE = Path(__file__).parents[1] / "docs/model-types.md"

ROPE = {"rope_type": "default", "rope_theta": 10000.0}
INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 256}
INDEXER |= {"indexer_budget": 2048, "indexer_compress_ratio": 4}
COMPLETIONS: dict[str, dict] = {
    "bamba": {"attn_layer_indices": [1, 9, 18]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": ROPE, "sliding_attention": ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 2048}},
    "deepseek_v2": {"num_experts_per_tok": 6, "n_group": 8, "topk_group": 3, "topk_method": "group_limited_greedy"},
    "dots1": {"num_experts_per_tok": 6, "n_routed_experts": 128, "n_shared_experts": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 64, "moe_topk": 8},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
}
"""What to add to a default config that `transformers` cannot run as it is, or that turns a mechanism off."""


def default_config(model_type: str) -> PreTrainedConfig:
    config = AutoConfig.for_model(model_type, **COMPLETIONS.get(model_type, {}))
    if getattr(config, "is_decoder", None) is False:  # How an encoder such as BERT is made a causal LM.
        config.is_decoder = True
    return config


def examine(model_type: str, scratch: Path, *, long: bool) -> dict:
    try:
        folder = save_shrunken(default_config(model_type), scratch / "model")
    except Exception as error:
        return {"verdict": "not built", "note": one_line(error)}
    try:
        choice, differences = compare_with_stock(folder, scratch)
        result = {"method": choice.method.value, "note": choice.reason, "difference": max(differences)}
        result["differences"] = differences._asdict()
        if long and choice.method is Method.TREE:
            result["long_difference"] = at_real_lengths(model_type, scratch / "long")
    except RunError as error:
        return {"verdict": "refused", "note": str(error).replace(str(folder), "its folder")}
    except Exception as error:
        return {"verdict": "failed", "note": one_line(error), "trace": traceback.format_exc()}
    is_right = result["difference"] <= TOLERANCE and result.get("long_difference", 0) <= TOLERANCE
    return result | {"verdict": "works" if is_right else "wrong"}


def at_real_lengths(model_type: str, scratch: Path) -> float:
    """The difference on a long prompt, with no length shrunken. It would show a window that shrinking overlooks."""
    folder = save_shrunken(default_config(model_type), scratch / "model", keep_lengths=True)
    length = min(LONG_PROMPT, context_length(json.loads((folder / "config.json").read_text())) - 40)
    settings = SETTINGS.model_copy(update={"micro_batch_tokens": 2048})
    return max(compare_with_stock(folder, scratch, length, settings, attention=None)[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", help="examine only these, even if they have a result")
    parser.add_argument("--results", type=Path, default=Path("runs/census.json"))
    parser.add_argument("--short", action="store_true", help="leave out the long prompt")
    arguments = parser.parse_args()
    silence_logs()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    for model_type in arguments.types or [name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if name not in results]:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            result = results[model_type] = examine(model_type, Path(scratch), long=not arguments.short)
        arguments.results.write_text(json.dumps(results, indent=1))
        shown = {key: value for key, value in result.items() if key not in ("trace", "differences")}
        print(model_type, f"{time.monotonic() - started:.0f} s", *shown.values(), flush=True)
    print(Counter(result["verdict"] for result in results.values()))


if __name__ == "__main__":
    main()

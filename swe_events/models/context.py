"""How many tokens a model takes, according to its config. Imports no torch."""

from collections.abc import Mapping
from typing import Any

UNLIMITED_CONTEXT = 1 << 20
"""The context length of a model whose config sets none: a recurrent one, or one with ALiBi."""

_LENGTH_KEYS = (
    "max_position_embeddings",
    "n_positions",  # GPT-2, GPT-J, CodeGen
    "max_seq_len",  # MPT, DBRX
    "max_target_positions",  # Whisper's decoder
    "model_max_length",  # Kimi Linear
    "context_length",  # RWKV
    "seq_length",  # ChatGLM
)


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the text model inside a multimodal wrapper, or else `config` itself."""
    for key in ("text_config", "thinker_config", "llm_config", "language_config", "decoder"):
        if isinstance(config.get(key), Mapping):
            return text_config(config[key])
    return config


def context_length(config: Mapping[str, Any]) -> int:
    """The longest sequence that the model takes. A sliding window does not shorten it."""
    text = text_config(config)
    lengths = [text.get(key) for key in _LENGTH_KEYS]
    rope = text.get("rope_parameters") or text.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type")) == "longrope":
        # Past this length LongRoPE encodes the earlier tokens differently too, so no two passes would agree on them.
        lengths.insert(0, {**text, **rope}.get("original_max_position_embeddings"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), UNLIMITED_CONTEXT)

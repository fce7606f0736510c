"""What `Tokenizer` reads from a model's folder."""

import json

import pytest

from swe_events.models.context import UNLIMITED_CONTEXT
from swe_events.models.tokenizer import Tokenizer
from tests.byte_tokenizer import write_byte_tokenizer


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"model_type": "mistral", "max_position_embeddings": 32768, "sliding_window": 4096}, 32768),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "sliding_window": 1024}}, 131072),
        ({"model_type": "qwen3_5", "text_config": {"max_position_embeddings": 777}}, 777),
        ({"model_type": "gpt2", "n_positions": 512}, 512),
        ({"model_type": "mpt", "max_seq_len": 8192}, 8192),
        ({"model_type": "kimi_linear", "model_max_length": 4096}, 4096),
        ({"model_type": "mamba2"}, UNLIMITED_CONTEXT),
        ({"model_type": "xlnet"}, UNLIMITED_CONTEXT),
        ({"model_type": "unheard_of", "vocab_size": 300, "seq_length": 99}, 99),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_context_length_is_the_text_models_whatever_its_config_calls_it(tmp_path, config, expected):
    write_byte_tokenizer(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert Tokenizer(tmp_path).context_length == expected

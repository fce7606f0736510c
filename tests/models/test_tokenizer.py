"""What `Tokenizer` reads from a model's folder."""

import base64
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


ASKED = [{"role": "user", "content": "Hi"}]
MARKERS = ["<|a|>", "<|b|>", "<|c|>"]


def turns(written):
    return "{% for m in messages %}" + written + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (None, []),
        (turns("<|a|>{{ m.content }}<|b|>\n") + "<|a|>", ["<|b|>"]),
        (turns("{{ m.content }}<|a|>") + "{{ eos_token }}", ["<|a|>"]),
        (turns("{{ '<|a|>' if m.role == 'user' else '<|b|>' }}{{ m.content }}"), ["<|a|>"]),
        (turns("{{ m.content }}<|a|>{{ eos_token }}"), []),
        (turns("{{ eos_token }}{{ m.content }}<|a|>"), ["<|a|>"]),
        (turns("{{ m.reasoning_content }}<|a|>{{ m.content }}<|a|><|b|>"), ["<|b|>"]),
        (turns("{{ m.content }}{{ m.tool_calls }}{{ '<|c|>' if m.tool_calls else eos_token }}"), ["<|c|>"]),
    ],
    ids=[
        "no template",
        "closed",
        "eos after all",
        "next role",
        "eos follows",
        "eos opens",
        "end of a part",
        "end of a call",
    ],
)
def test_token_with_which_the_template_ends_a_turn_is_an_end_token(tmp_path, template, expected):
    tokenizer = Tokenizer(write_byte_tokenizer(tmp_path, template, special=MARKERS))
    assert list(tokenizer.end_tokens.values()) == ["</s>", *expected]


@pytest.mark.parametrize(
    ("generation_config", "expected"), [({"eos_token_id": [258, 259]}, ["<|a|>", "<|b|>"]), ({}, ["<|c|>"])]
)
def test_end_tokens_are_the_generation_configs_or_else_the_text_models(tmp_path, generation_config, expected):
    write_byte_tokenizer(tmp_path, special=MARKERS)
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"vocab_size": 261, "eos_token_id": 260}}))
    (tmp_path / "generation_config.json").write_text(json.dumps(generation_config))
    assert list(Tokenizer(tmp_path).end_tokens.values()) == [*expected, "</s>"]


def test_templates_in_files_of_their_own_are_used(tmp_path):
    write_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(turns("plain {{ m.content }}"))
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(turns("tools {{ m.content }}"))
    tokenizer = Tokenizer(tmp_path)
    assert [tokenizer.render_chat(ASKED, tools) for tools in (None, [{"name": "f"}])] == ["plain Hi", "tools Hi"]


@pytest.mark.parametrize("written", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_processors_template_is_used_whether_it_takes_text_or_parts(tmp_path, written):
    write_byte_tokenizer(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": turns(f"({written})")}))
    assert Tokenizer(tmp_path).render_chat(ASKED) == "(Hi)"


RANKS = [base64.b64encode(piece).decode() for piece in [*(bytes([byte]) for byte in range(256)), b"Hi"]]


def test_tekken_file_is_read(tmp_path):
    special = [
        {"rank": rank, "token_str": text, "is_control": True} for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    vocab = [{"rank": rank, "token_bytes": piece, "token_str": None} for rank, piece in enumerate(RANKS)]
    sizes = {"num_vocab_tokens": 257, "default_vocab_size": 260, "default_num_special_tokens": 3}
    tekken = {"config": sizes | {"pattern": r"\w+|\W", "version": "v7"}, "vocab": vocab, "special_tokens": special}
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "vocab_size": 260}))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("Hi!</s>", add_special_tokens=False) == [3 + 256, 3 + ord("!"), 2]
    assert tokenizer.end_tokens == {2: "</s>"}


def test_tiktoken_file_is_read(tmp_path):
    (tmp_path / "tiktoken.model").write_text("".join(f"{piece} {rank}\n" for rank, piece in enumerate(RANKS)))
    added = {257: {"content": "[EOS]", "special": True}, 259: {"content": "<|im_end|>", "special": True}}
    options = {"tokenizer_class": "TokenizersBackend", "eos_token": "[EOS]", "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(options))
    (tmp_path / "chat_template.jinja").write_text(turns("{{ m.content }}<|im_end|>"))
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_linear", "eos_token_id": 257, "vocab_size": 260})
    )
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode("Hi!<|im_end|>", add_special_tokens=False) == [256, ord("!"), 259]
    assert tokenizer.end_tokens == {257: "[EOS]", 259: "<|im_end|>"}

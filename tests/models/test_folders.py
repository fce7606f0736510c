"""Which files of a model folder are read, downloaded and published, and when its remote code runs."""

import base64
import json
import shutil

import huggingface_hub
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import save_file

from swe_events.config import load_config
from swe_events.config.changes import training_settings
from swe_events.errors import RunError
from swe_events.models.auto_classes import check_trust
from swe_events.models.building import load_model
from swe_events.models.hub import check_model, companion_files, fetch_model, read_config
from swe_events.models.policy import load_policy
from swe_events.models.tokenizer import Tokenizer
from swe_events.store.folder import FolderStore
from swe_events.streams.archive_format import portable_settings
from swe_events.weights.chain import write_version
from tests.learning import ALONE
from tests.round_trip import CPU, assert_same_weights, publish_versions, state_of, tensors_in
from tests.tiny import load_stock, make_model

TRUST = "model.trust_remote_code=true"
STRAY_WEIGHTS = [
    *("consolidated.safetensors", "adapter_model.safetensors", "model.fp16.safetensors"),
    *("model-00001-of-00009.safetensors", "original/model.safetensors", "z.safetensors"),
]

TOKENIZER_CODE = """
from pathlib import Path

from transformers import PreTrainedTokenizer

from .byte_ranks import read_encoding


class OwnTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model", "pattern_file": "split-pattern.txt"}

    def __init__(self, vocab_file, pattern_file, **options):
        self.encoding = read_encoding(Path(vocab_file), Path(pattern_file).read_text())
        super().__init__(**options)

    def get_vocab(self):
        return {}

    def encode(self, text, **options):
        return self.encoding.encode(text)
"""
RANKS_CODE = """
import base64

import tiktoken


def read_encoding(path, pattern):
    ranks = {base64.b64decode(token): int(rank) for token, rank in map(str.split, path.read_text().splitlines())}
    return tiktoken.Encoding("own", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
"""
MODEL_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM


class OwnConfig(LlamaConfig):
    model_type = "own"


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture(autouse=True)
def no_questions(monkeypatch, tmp_path):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked on the terminal"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))


@pytest.fixture
def cluttered(other_model, tmp_path):
    """A sharded model, among files that hold other values under the same names."""
    folder = tmp_path / "cluttered"
    load_stock(other_model, torch.bfloat16).save_pretrained(folder, max_shard_size="20KB")
    (folder / "original").mkdir()
    for name in STRAY_WEIGHTS:
        save_file({key: each + 1 for key, each in tensors_in(other_model).items()}, folder / name)
    return folder


def edit_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def test_weights_are_those_that_from_pretrained_reads(cluttered, other_model):
    assert_same_weights(state_of(load_model(cluttered, CPU)), load_stock(other_model))
    shutil.copy(cluttered / "z.safetensors", cluttered / "model.safetensors")  # It comes before the index.
    assert_same_weights(state_of(load_model(cluttered, CPU)), load_stock(cluttered))
    edit_json(cluttered / "config.json", transformers_weights="model.safetensors.index.json")
    assert_same_weights(state_of(load_model(cluttered, CPU)), load_stock(other_model))
    assert b"transformers_weights" not in companion_files(cluttered, "bfloat16")["config.json"]


def test_folder_that_from_pretrained_cannot_load_is_refused(cluttered):
    shard = next(cluttered.glob("model-00002-*"))
    shard.unlink()
    with pytest.raises(RunError, match=f"lacks {shard.name}, which its index lists"):
        check_model(str(cluttered))
    edit_json(cluttered / "model.safetensors.index.json", weight_map={"lm_head.weight": "../model.safetensors"})
    with pytest.raises(RunError, match="inside the model's folder"):
        check_model(str(cluttered))
    (cluttered / "model.safetensors.index.json").unlink()
    with pytest.raises(RunError, match=r"lacks model\.safetensors or model\.safetensors\.index\.json"):
        check_model(str(cluttered))


def test_only_the_weights_that_the_index_lists_are_downloaded(cluttered, tmp_path, monkeypatch):
    (cluttered / "additional_chat_templates").mkdir()
    (cluttered / "additional_chat_templates/tool_use.jinja").touch()
    cache = tmp_path / "cache"

    def download(_name, *, allow_patterns, ignore_patterns=None, revision=None):
        names = [path.relative_to(cluttered).as_posix() for path in cluttered.rglob("*.*")]
        for name in filter_repo_objects(names, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(cluttered / name, cache / name)

    def download_one(name, file, **_):
        download(name, allow_patterns=[file])
        return cache / file

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_one)
    assert fetch_model("someone/model") == cache
    offered, fetched = (
        {path.relative_to(each).as_posix() for path in each.rglob("*.*")} for each in (cluttered, cache)
    )
    assert offered - fetched == set(STRAY_WEIGHTS)


def test_tokenizer_and_processor_files_travel_with_the_run_and_others_do_not(other_model, tmp_path):
    folder = shutil.copytree(other_model, tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    wanted = ["tiktoken.model", "tekken.json", "qwen.tiktoken", "tokenizer.model.v3", "chat_template.jinja"]
    wanted += ["additional_chat_templates/tool_use.jinja", "preprocessor_config.json", "processor_config.json"]
    unwanted = ["credentials.json", "train.py", "adapter_config.json", "params.json", "config (copy).json", "notes.txt"]
    for name in wanted + unwanted:
        (folder / name).write_text("{}")
    store = FolderStore(tmp_path / "store", is_durable=False)
    publish_versions(folder, store)
    write_version(store, 2, tmp_path / "export")
    exported = {path.relative_to(tmp_path / "export").as_posix() for path in (tmp_path / "export").rglob("*.*")}
    assert exported == {*wanted, *(path.name for path in other_model.iterdir())}


def test_kimi_k2_needs_trust_for_its_tokenizer_and_never_runs_its_model_code(tmp_path):
    folder = make_model(tmp_path / "model", warm_up_steps=0, family="kimi_k2")
    (folder / "tokenizer.json").unlink()
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_json(folder / "config.json", auto_map=classes)
    described = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own_tokens.OwnTokenizer", None]}}
    ranks = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate([b"a", b"b", b"ab"]))
    files = {"tokenizer_config.json": json.dumps(described), "tiktoken.model": ranks, "split-pattern.txt": r"\w+"}
    files |= {"own_tokens.py": TOKENIZER_CODE, "byte_ranks.py": RANKS_CODE, "modeling_own.py": "raise SystemExit"}
    for name, text in files.items():
        (folder / name).write_text(text)
    for refused in (lambda: Tokenizer(folder), lambda: check_trust(folder, trust_remote_code=False)):
        with pytest.raises(RunError, match=r"the tokenizer .* set model\.trust_remote_code = true"):
            refused()

    store = FolderStore(tmp_path / "store", is_durable=False)
    publish_versions(folder, store, ALONE, TRUST)
    write_version(store, 2, tmp_path / "export")
    assert Tokenizer(tmp_path / "export", trust_remote_code=True).encode("aab") == [0, 2]
    assert read_config(tmp_path / "export")["model_type"] == "kimi_k2"
    assert (tmp_path / "export/modeling_own.py").exists()
    assert type(load_model(tmp_path / "export", CPU)).__name__ == "DeepseekV3ForCausalLM"


def test_model_that_transformers_lacks_runs_its_code_only_if_trusted(other_model, tmp_path):
    folder, sign = shutil.copytree(other_model, tmp_path / "model"), tmp_path / "it-ran"
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_json(folder / "config.json", model_type="own", auto_map=classes)
    (folder / "modeling_own.py").write_text(f"{MODEL_CODE}\nopen({str(sign)!r}, 'w').close()")
    with pytest.raises(RunError, match=r"the model .* set model\.trust_remote_code = true"):
        load_model(folder, CPU)
    assert Tokenizer(folder).encode("def f") == [3, 5] and not sign.exists()

    store = FolderStore(tmp_path / "store", is_durable=False)
    _, states = publish_versions(folder, store, ALONE, TRUST)
    write_version(store, 2, tmp_path / "export")
    model = load_policy(tmp_path / "export", trust_remote_code=True)
    assert type(model).__name__ == "OwnForCausalLM" and sign.exists()
    assert_same_weights(states[-1], model)


def test_trust_is_neither_in_the_log_nor_in_an_archive():
    config = load_config(None, [TRUST])
    assert "model.trust_remote_code" not in training_settings(config) | portable_settings(config)


def test_config_of_a_wrapper_has_the_text_models_sizes(tmp_path):
    written = {"model_type": "gemma3", "hidden_size": 1, "text_config": {"model_type": "gemma3_text", "hidden_size": 8}}
    (tmp_path / "config.json").write_text(json.dumps(written))
    assert read_config(tmp_path) == written | {"hidden_size": 8}

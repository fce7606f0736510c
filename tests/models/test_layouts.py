"""Models are loaded, published, patched and exported in the layout of their own files."""

import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from swe_events.config import load_config
from swe_events.engines.client import RankChecksums, ServerInfo
from swe_events.engines.errors import EngineRefused
from swe_events.engines.local.parameters import Parameters
from swe_events.engines.sglang.audit import audit, combine
from swe_events.errors import RunError
from swe_events.models.building import empty_model, load_model
from swe_events.store.folder import FolderStore
from swe_events.trainer.loading import published_policy
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weights.chain import fetch_from, read_manifest, write_version
from swe_events.weights.publishing import Publisher
from swe_events.weights.tensor_file import map_tensors
from swe_events.weights.tensors import Weights
from tests.learning import ALONE
from tests.ranks import run_on_two_ranks
from tests.round_trip import (
    CPU,
    check_engine_follows,
    check_round_trip,
    publish_versions,
    shapes_in,
    state_of,
    tensors_in,
)
from tests.tiny import SIZES, load_stock, make_model

pytestmark = pytest.mark.xdist_group("layouts")

SMALL = SIZES | {"vocab_size": 19, "num_hidden_layers": 2, "pad_token_id": None, "bos_token_id": 0, "eos_token_id": 1}
EXPERTS = SMALL | {"moe_intermediate_size": 12, "num_experts_per_tok": 2, "head_dim": 8}
LOCAL = ServerInfo(is_local=True, overlaps_steps=False, expert_parallel_size=1)
MTP = {"mtp.fc.weight": torch.arange(12.0).view(3, 4) / 7, "mtp.steps": torch.tensor([2**40 + 1])}

ON_TWO_RANKS = """
import sys
from pathlib import Path

from swe_events.config import load_config
from swe_events.store.folder import FolderStore
from swe_events.trainer.distributed import join_ranks
from tests.round_trip import publish_versions

with join_ranks(load_config(None, ["model.device=cpu"])) as ranks:
    for folder in map(Path, sys.argv[2:]):
        publish_versions(folder, FolderStore(Path(sys.argv[1], folder.name), is_durable=False), ranks)
"""


def save(folder, model_type, auto_class=AutoModelForCausalLM, **options):
    torch.manual_seed(0)
    auto_class.from_config(AutoConfig.for_model(model_type, **options)).bfloat16().save_pretrained(folder)
    return folder


def rewrite(folder, change):
    tensors = {name: tensor.contiguous() for name, tensor in change(tensors_in(folder)).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def with_mtp_head(folder, family):
    return rewrite(make_model(folder, warm_up_steps=0, family=family), lambda tensors: tensors | MTP)


def transposed_experts(folder):
    """Qwen3-VL's files hold the experts transposed, which `save_pretrained` does not restore."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
    text = EXPERTS | {"num_experts": 3, "rope_parameters": rope}
    save(folder, "qwen3_vl_moe", AutoModelForImageTextToText, text_config=text, vision_config=vision)
    return rewrite(
        folder, lambda tensors: {name: each.mT if "experts" in name else each for name, each in tensors.items()}
    )


LAYOUTS = {
    "wrapped": lambda folder: with_mtp_head(folder, "kimi_k25"),
    "prefixed": lambda folder: with_mtp_head(folder, "qwen3_5_moe"),
    "joined": lambda folder: make_model(folder, warm_up_steps=0, family="kimi_linear"),
    "split": lambda folder: save(folder, "param2moe", **EXPERTS, n_routed_experts=3),
    "transposed": transposed_experts,
    "interleaved-and-padded": lambda folder: save(
        folder,
        "inkling2_text",
        **EXPERTS | {"n_routed_experts": 3, "unpadded_vocab_size": 17},
        **{"swa_head_dim": 8, "swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "rel_extent": 8},
        layer_types=["hybrid_sliding", "hybrid"],
    ),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return {name: make(root / name) for name, make in LAYOUTS.items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_export_has_the_given_layout_and_what_was_not_trained_is_unchanged(folders, layout, tmp_path):
    export, first = check_round_trip(folders[layout], tmp_path)
    assert shapes_in(export) == shapes_in(folders[layout])
    given, exported = tensors_in(folders[layout]), tensors_in(export)
    untrained = [name for name in given if name.startswith(("mtp.", "vision_tower.", "mm_projector.", "model.visual."))]
    assert first.snapshot.unused == sorted(untrained)
    torch.testing.assert_close(
        *({name: each[name] for name in untrained} for each in (exported, given)), atol=0, rtol=0
    )
    tokens = torch.arange(2, 12)[None]
    assert torch.equal(load_model(export, CPU)(input_ids=tokens).logits, load_stock(export)(input_ids=tokens).logits)


@pytest.mark.integration
def test_two_ranks_publish_the_bits_of_one(folders, tmp_path):
    folders = {name: folders[name] for name in ("split", "transposed", "interleaved-and-padded")}
    run_on_two_ranks(ON_TWO_RANKS, tmp_path / "two", *folders.values(), scratch=tmp_path)
    for name, folder in folders.items():
        manifests, _ = publish_versions(folder, FolderStore(tmp_path / "one" / name, is_durable=False))
        two = [read_manifest(FolderStore(tmp_path / "two" / name), version) for version in range(3)]
        assert [each.checksum for each in two] == [each.checksum for each in manifests], name


def test_vision_tower_has_no_parameters_and_only_it_may_be_absent_from_an_engine(folders, tmp_path):
    folder, store = folders["wrapped"], FolderStore(tmp_path / "store", is_durable=False)
    model, stock = load_model(folder, CPU), load_stock(folder)
    assert model.num_parameters() == stock.model.language_model.num_parameters() + stock.lm_head.weight.numel()
    copy = HostCopy(tmp_path / "node")
    copy.load_snapshot(publish_versions(folder, store)[0][0], fetch_from(store))
    parameters = Parameters(model, keep_spare=False)
    parameters.load_folder(copy.model_folder)
    checksums = parameters.checksums(None)
    assert audit(copy.model, [RankChecksums(checksums, 0, 1)], LOCAL, [])[1].absent == []
    del checksums["language_model.lm_head.weight"]
    with pytest.raises(EngineRefused, match=r"no parameter .* language_model\.lm_head\.weight"):
        combine([audit(copy.model, [RankChecksums(checksums, 0, 1)], LOCAL, [])[1]], LOCAL)


def test_run_resumes_with_the_names_it_was_published_under(tmp_path):
    """GPT-2's files lack the prefix `transformer.`, and release 0.1.0 published the names that have it."""
    saved = save(tmp_path / "saved", "gpt2", vocab_size=19, n_embd=16, n_layer=1, n_head=2)
    given = save(tmp_path / "given", "gpt2", vocab_size=19, n_embd=16, n_layer=1, n_head=2)
    rewrite(given, lambda tensors: {name.removeprefix("transformer."): each for name, each in tensors.items()})
    store = FolderStore(tmp_path / "store", is_durable=False)
    weights = Weights(map_tensors(saved / "model.safetensors"))
    first = Publisher(store, "run").publish_first(weights, {"config.json": (given / "config.json").read_bytes()})
    assert published_policy(load_config(None, []), store, ALONE).specs == weights.specs
    check_engine_follows(given, store, [first], [state_of(load_model(saved, CPU))], tmp_path / "node")


def test_model_whose_layers_exceed_any_memory_is_built_empty(tmp_path):
    sizes = {"hidden_size": 2**14, "intermediate_size": 2**20, "num_local_experts": 2**10, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mixtral", "vocab_size": 8} | sizes))
    assert empty_model(tmp_path).model.layers[0].mlp.experts.down_proj.numel() == 2**44


@pytest.mark.parametrize("difference", [0, 1], ids=["equal", "different"])
def test_tied_head_that_the_files_hold_twice_is_tied_only_if_the_copies_are_equal(tmp_path, difference):
    folder = save(tmp_path / "model", "llama", **SMALL, tie_word_embeddings=True)
    rewrite(folder, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + difference})
    export, first = check_round_trip(folder, tmp_path)
    assert shapes_in(export) == shapes_in(folder)
    assert first.snapshot.unused == ([] if difference else ["lm_head.weight"])
    assert json.loads((export / "config.json").read_text())["tie_word_embeddings"] == (not difference)


def test_fp32_weights_and_integer_buffers_are_published_unrounded(tmp_path):
    options = EXPERTS | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 16, "o_groups": 2}
    options |= {"q_lora_rank": 8, "o_lora_rank": 8, "index_n_heads": 2, "index_head_dim": 16}
    folder = save(tmp_path / "model", "deepseek_v4", **options)

    def with_exact_values(tensors):
        sinks = {name: torch.full(each.shape, 1 / 3) for name, each in tensors.items() if "sink" in name}
        tables = {name: torch.randint(4, each.shape) for name, each in tensors.items() if "tid2eid" in name}
        assert sinks and tables
        return tensors | sinks | tables

    rewrite(folder, with_exact_values)
    check_round_trip(folder, tmp_path)
    write_version(FolderStore(tmp_path / "store"), 0, tmp_path / "first")
    exact = [name for name in tensors_in(folder) if "sink" in name or "tid2eid" in name]
    given, published = ({name: tensors_in(each)[name] for name in exact} for each in (folder, tmp_path / "first"))
    torch.testing.assert_close(published, given, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "replacement", "fault"),
    [
        ("model.norm.weight", None, "lack 1 tensors, such as model.norm.weight"),
        ("model.norm.weight", torch.ones(31), r"model.norm.weight has the shape \(31,\)"),
        ("model.norm.weight", torch.ones(32, dtype=torch.int8), "model.norm.weight is I8"),
        ("model.layers.1.block_sparse_moe.experts.2.w2.weight", None, "do not fit .*layers.1.mlp.experts.down_proj"),
    ],
)
def test_files_that_do_not_fill_the_model_are_refused_by_name(tmp_path, name, replacement, fault):
    save(tmp_path, "mixtral", **SMALL, num_local_experts=3)
    rewrite(
        tmp_path,
        lambda tensors: {key: each for key, each in (tensors | {name: replacement}).items() if each is not None},
    )
    with pytest.raises(RunError, match=fault):
        load_model(tmp_path, CPU)
    with pytest.raises(RunError, match=fault):
        ShardedPolicy(tmp_path, ALONE, load_config(None, [])).load_folder(tmp_path)

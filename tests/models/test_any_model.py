"""One model for each mechanism through the engine, the trainer and an export; and what the self-check refuses."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, LlamaForCausalLM
from transformers.cache_utils import DynamicSlidingWindowLayer
from transformers.models.llama import modeling_llama

from swe_events.config.settings import EngineConfig
from swe_events.engines.local import sequential
from swe_events.engines.local.decoder import Decoder
from swe_events.errors import RunError
from swe_events.models.context import context_length
from swe_events.models.methods import Method
from swe_events.models.policy import choice_of, load_policy
from swe_events.models.self_check import choose_method
from swe_events.models.stock_cache import SavedCache, run_piece
from swe_events.models.tokenizer import Tokenizer
from swe_events.trainer.context_parallel import ContextGroup
from swe_events.trainer.distributed import Ranks
from tests.any_model import compare_with_stock, generate, load_stock, save_shrunken
from tests.learning import load_sharded_policy
from tests.tiny import make_model

CPU = torch.device("cpu")
WORDS = np.random.default_rng(0).integers(2, 19, 700).tolist()


def llama(**options):
    return AutoConfig.for_model("llama", num_hidden_layers=2, **options)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("hybrid"), warm_up_steps=0, family="qwen3_next")


@pytest.mark.parametrize(
    ("family", "options", "method", "reason"),
    [
        ("deepseek_v3", {}, Method.TREE, ""),
        ("gemma4", {}, Method.CACHE, "a sliding window"),
        ("gpt_oss", {}, Method.CACHE, "attention sinks and a sliding window"),
        ("gemma2", {"attn_logit_softcapping": 0.02, "head_dim": 8}, Method.CACHE, "capped attention scores"),
        ("deepseek_v32", {}, Method.CACHE, "sparse attention"),
        ("qwen3_5", {}, Method.CACHE, "recurrent layers"),
        ("nemotron_h", {}, Method.CACHE, "recurrent layers"),
        ("openai-gpt", None, Method.WHOLE, "a cache that cannot be trained through"),
    ],
)
def test_engine_trainer_and_export_equal_the_stock_model(tmp_path, family, options, method, reason):
    if options is None:
        folder = save_shrunken(AutoConfig.for_model(family), tmp_path / "model")
    else:
        folder = make_model(tmp_path / "model", warm_up_steps=0, family=family, **options)
    choice, differences = compare_with_stock(folder, tmp_path)
    assert choice.method is method and choice.reason.startswith(reason)
    assert max(differences) < 1e-4, differences


def test_sparse_attention_is_found_at_the_real_size_where_three_tokens_show_nothing():
    config = AutoConfig.for_model("glm_moe_dsa")
    assert config.index_topk == 2048 and config.hidden_size > 4000
    assert choose_method(config, CPU) == (Method.CACHE, "swe_events_sdpa", "sparse attention")


def test_window_that_shrinking_does_not_know_by_name_still_rules_out_tree_attention(monkeypatch):
    forward = modeling_llama.LlamaAttention.forward
    monkeypatch.setattr(
        modeling_llama.LlamaAttention, "forward", lambda *args, **kwargs: forward(*args, **kwargs, reach=4096)
    )
    assert choose_method(llama(), CPU).reason == "attention that takes reach"


def test_window_as_long_as_the_context_keeps_tree_attention():
    config = AutoConfig.for_model("mistral", num_hidden_layers=2, max_position_embeddings=4096, sliding_window=4096)
    assert choose_method(config, CPU).method is Method.TREE


def test_cache_that_drops_gradients_is_not_trained_through(monkeypatch):
    update = DynamicSlidingWindowLayer.update

    def detaching(layer, *args, **kwargs):
        states = update(layer, *args, **kwargs)
        layer.keys = layer.keys.detach()
        return states

    monkeypatch.setattr(DynamicSlidingWindowLayer, "update", detaching)
    choice = choose_method(AutoConfig.for_model("mistral", num_hidden_layers=2), CPU)
    assert choice.method is Method.WHOLE and choice.reason.endswith("its gradients differ")


def test_head_that_does_more_than_scale_and_cap_is_refused(monkeypatch):
    forward = LlamaForCausalLM.forward

    def mirrored(*args, **kwargs):
        output = forward(*args, **kwargs)
        output.logits = output.logits.flip(-1) + output.logits
        return output

    monkeypatch.setattr(LlamaForCausalLM, "forward", mirrored)
    with pytest.raises(RunError, match="its head does more than multiply, scale and cap"):
        choose_method(llama(), CPU)


def test_encoder_is_refused_as_not_causal(tmp_path):
    save_shrunken(AutoConfig.for_model("bert", num_hidden_layers=1), tmp_path)
    with pytest.raises(RunError, match=r"BertLMHeadModel is not supported: it is not causal.*is_decoder"):
        load_policy(tmp_path)


def test_router_with_no_top_k_is_refused():
    with pytest.raises(RunError, match="is not a top-k over its experts alone"):
        choose_method(AutoConfig.for_model("phimoe", num_hidden_layers=1), CPU)


def test_context_parallelism_is_refused_with_the_feature_that_rules_it_out(hybrid):
    with pytest.raises(RunError, match="context_parallel needs tree attention, and the model has recurrent layers"):
        load_sharded_policy(hybrid, Ranks(CPU, context=ContextGroup(0, 2)))


@torch.no_grad()
def test_saved_caches_along_a_sequence_hold_each_key_and_value_once(hybrid):
    model, cache, saved = load_policy(hybrid), {}, [None]
    for piece in torch.tensor(WORDS[:640]).split(32):
        _, cache = run_piece(model, piece, cache)
        saved.append(SavedCache(cache, saved[-1]))
    parts = {part for each in saved[1:] for tensor in each._tensors.values() for part in tensor.parts}
    recurrent, attention = next(iter(cache.values())).layers
    state_size = recurrent.recurrent_states[0].numel() + recurrent.conv_states[0].numel() + 1
    assert sum(part.numel() for part in parts) == 2 * attention.keys.numel() + 20 * state_size


def gap_to_stock(folder, request):
    tokens = torch.tensor(request.prompt + request.output_ids)
    with torch.no_grad():
        log_probs = load_stock(folder)(tokens[None]).logits[0, len(request.prompt) - 1 : -1].log_softmax(-1)
    expected = log_probs.gather(1, tokens[len(request.prompt) :, None]).flatten()
    return (expected - torch.tensor([token.full_log_prob for token in request.output])).abs().max()


def test_recurrent_model_computes_each_token_of_an_episode_once(hybrid):
    decoder, context = Decoder(load_policy(hybrid), Tokenizer(hybrid), EngineConfig()), WORDS
    for _ in range(3):
        [request] = generate(decoder, [context], 6)
        context = context + request.output_ids + [3, 4, 5]
    assert decoder.computed_tokens == len(context) - 4
    assert gap_to_stock(hybrid, request) < 1e-4


@pytest.mark.parametrize(("max_saved", "recomputed"), [(1024, 600 - 512), (1, 600)])
def test_request_that_branches_off_goes_on_from_the_last_saved_state(hybrid, monkeypatch, max_saved, recomputed):
    monkeypatch.setattr(sequential, "_MAX_SAVED", max_saved)
    decoder = Decoder(load_policy(hybrid), Tokenizer(hybrid), EngineConfig())
    generate(decoder, [WORDS], 1)
    [request] = generate(decoder, [[*WORDS[:600], 0, 0]], 3)
    assert decoder.computed_tokens == len(WORDS) + recomputed + 4
    assert gap_to_stock(hybrid, request) < 1e-4


def test_context_ends_where_longrope_would_encode_earlier_tokens_differently():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    config = AutoConfig.for_model("phi3", max_position_embeddings=131072, rope_parameters=rope)
    assert context_length(config.to_dict()) == config.original_max_position_embeddings == 4096


def test_limit_on_the_time_step_that_decoding_ignores_rules_out_the_cache(tmp_path):
    limited = make_model(tmp_path, warm_up_steps=0, family="granitemoehybrid", time_step_limit=(1e-3, 1e3))
    assert choice_of(load_policy(limited)).method is Method.WHOLE

import numpy as np
import pytest
import torch
import transformers

from swe_events.engines.local.attention import KVCache, NewNodes, forward_requests
from swe_events.models.attention import run_layers
from swe_events.models.head import head_logits, head_logits_at
from swe_events.models.policy import load_policy
from swe_events.models.prefix_tree import ChunkedTree, PrefixTree, TokenSequence
from swe_events.models.tree_attention import TreeAttention

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def save(folder, family, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES, num_key_value_heads=1, initializer_range=0.3, pad_token_id=0, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(folder)
    return model


def tree_states(model, sequences):
    """Each sequence's last hidden states, from one prefix tree in chunks of 16 tokens."""
    tree = ChunkedTree(PrefixTree([TokenSequence(np.array(tokens)) for tokens in sequences]), 16)
    attentions = {}
    states = []
    for chunk in tree.chunks:
        attentions[chunk.number] = TreeAttention(chunk, attentions)
        inputs = map(torch.tensor, (tree.tokens(chunk), chunk.positions()))
        states.append(run_layers(model, *inputs, attentions[chunk.number]))
    places = [zip(*tree.locate(number, np.arange(len(tokens))), strict=True) for number, tokens in enumerate(sequences)]
    return [torch.stack([states[chunk][row] for chunk, row in path]) for path in places]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "granite", "gpt2", "gpt_neox", "phi3"])
def test_trees_of_any_shape_give_the_logits_of_separate_sequences(tmp_path, family):
    stock, model = save(tmp_path, family), load_policy(tmp_path)
    sequences = [[3, 4, 5], [3, 4, 6, 7], [8, 9], [7], [*range(30), 1], [*range(30), 2, 3]]
    for sequence, hidden in zip(sequences, tree_states(model, sequences), strict=True):
        expected = stock(torch.tensor([sequence])).logits[0]
        torch.testing.assert_close(head_logits(model, hidden), expected, atol=1e-4, rtol=1e-4)


NO_WINDOW = {"layer_types": ["full_attention"] * 2}
GRANITE_4 = {
    "num_local_experts": 0,
    "shared_intermediate_size": 32,
    "mamba_n_heads": 4,
    "position_embedding_type": "rope",
}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("cohere", {"logit_scale": 0.1}),
        ("granite", {"logits_scaling": 6.0}),
        ("granitemoehybrid", {"logits_scaling": 4.0, "layer_types": ["attention"] * 2, **GRANITE_4}),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None, **NO_WINDOW}),
    ],
)
def test_scale_and_cap_of_a_head_come_from_the_model(tmp_path, family, options):
    stock, model = save(tmp_path, family, **options), load_policy(tmp_path)
    [hidden], expected = tree_states(model, [range(1, 20)]), stock(torch.arange(1, 20)[None]).logits[0]
    torch.testing.assert_close(head_logits(model, hidden), expected, atol=1e-4, rtol=1e-4)
    kept = head_logits_at(model, hidden, torch.full((19,), 2), torch.tensor([3, 7] * 19))
    torch.testing.assert_close(kept, expected[:, [3, 7]].flatten(), atol=1e-4, rtol=1e-4)


def test_rounding_errors_in_large_logits_do_not_get_a_model_refused(tmp_path):
    stock = save(tmp_path, "llama")
    stock.lm_head.weight.data *= 1e5
    stock.lm_head.weight.data[5] = stock.lm_head.weight.data[5].abs() * 1e-3
    stock.save_pretrained(tmp_path)
    assert torch.equal(load_policy(tmp_path).lm_head.weight, stock.lm_head.weight)


@torch.no_grad()
def test_requests_that_are_prefilled_in_pieces_give_the_stock_logits(other_model):
    model = load_policy(other_model)
    stock = transformers.AutoModelForCausalLM.from_pretrained(other_model, dtype=torch.float32)
    sequences = torch.randint(19, (2, 300), generator=torch.Generator().manual_seed(0))
    cache = KVCache()
    slots = [cache.allocate(300) for _ in sequences]
    expected = stock(sequences).logits
    for spans in ([(0, 50), (0, 140)], [(50, 300), (140, 299)]):
        requests = [NewNodes(sequences[n, a:b].tolist(), slots[n][:b]) for n, (a, b) in enumerate(spans)]
        theirs = torch.cat([expected[n, a:b] for n, (a, b) in enumerate(spans)])
        ours = head_logits(model, forward_requests(model, requests, cache))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("bias", [False, True])
def test_kept_logits_and_their_gradients_equal_those_picked_from_all(other_model, bias):
    model, noise = load_policy(other_model), torch.Generator().manual_seed(0)
    model.lm_head.bias = torch.nn.Parameter(torch.randn(19, generator=noise)) if bias else None
    hidden, sizes = (
        torch.randn(900, 32, generator=noise).requires_grad_(),
        torch.randint(1, 18, (900,), generator=noise),
    )
    ids = torch.cat([torch.randperm(18, generator=noise)[:size] for size in sizes])
    both = head_logits_at(model, hidden, sizes, ids), head_logits(model, hidden)[torch.repeat_interleave(sizes), ids]
    torch.testing.assert_close(*both)
    inputs = [hidden, *model.lm_head.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().mean(), inputs) for each in both))

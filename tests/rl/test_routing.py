"""Routing replay for several kinds of router, from the engine's routes to the gradient."""

import anyio
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from swe_events.models.policy import load_policy
from swe_events.models.routers import Routers
from swe_events.models.stored import as_tensor
from swe_events.trainer.packing import pack
from tests.builders import STEP_SETTINGS
from tests.learning import ALONE, first_gradients, load_learner, served
from tests.long_episodes import make_episode
from tests.mixtures import perturb, replay_differences, sample_batch
from tests.tiny import MIXTURES, SIZES, make_model

UNCLIPPED = STEP_SETTINGS.model_copy(update={"max_grad_norm": 1e9, "micro_batch_tokens": 64})
OWN_ROUTING = UNCLIPPED.model_copy(update={"replay_routing": False})


@pytest.fixture(scope="module", params=MIXTURES)
def mixture(request, tmp_path_factory):
    return make_model(tmp_path_factory.mktemp(request.param), warm_up_steps=0, family=request.param)


@pytest.fixture(scope="module")
def batch(mixture):
    return anyio.run(sample_batch, mixture)


@pytest.fixture(scope="module")
def foreign_batch(mixture, tmp_path_factory):
    """From an engine whose routers are a little off."""
    return anyio.run(sample_batch, perturb(mixture, tmp_path_factory.mktemp("perturbed"), 0.1, routers_only=True))


def test_published_tensors_are_those_that_transformers_saves(mixture):
    share, saved = served(load_learner(mixture)), load_file(mixture / "model.safetensors")
    assert {spec.name: spec.shape for spec in share.specs} == {name: each.shape for name, each in saved.items()}
    for chunk in share.chunks:
        assert torch.equal(as_tensor(share[chunk], chunk.spec.dtype).float(), saved[chunk.spec.name].flatten().float())


def test_folder_with_stacked_experts_loads_the_same(mixture, tmp_path):
    AutoModelForCausalLM.from_pretrained(mixture).save_pretrained(tmp_path, save_original_format=False)
    torch.testing.assert_close(load_policy(tmp_path).state_dict(), load_policy(mixture).state_dict(), atol=0, rtol=0)


def test_replaying_a_models_own_routing_changes_neither_output_nor_gradient(mixture):
    model = AutoModelForCausalLM.from_pretrained(mixture, dtype=torch.float32)
    differences = replay_differences(model, torch.arange(19).view(1, -1))
    assert differences["logits"] < 1e-5 and differences["gradient"] < 1e-5
    assert differences["smallest_router_gradient"] > 1e-4


def test_engine_records_the_experts_of_stock_transformers(mixture, batch):
    model = AutoModelForCausalLM.from_pretrained(mixture, dtype=torch.float32)
    routers = Routers(model)
    for episode in batch[:4]:
        with routers.routing():
            model(torch.tensor([episode.trajectory.segments[0].token_ids[:-1]]))
        assert np.array_equal(np.sort(episode.experts.ids), routers.own_choices().sort().values)


def softmax_gates(logits, chosen):
    return logits.softmax(-1).gather(1, chosen)


def normalised_sigmoid_gates(logits, chosen):
    gates = logits.sigmoid().gather(1, chosen)
    return 2.5 * gates / gates.sum(-1, keepdim=True)


@pytest.mark.parametrize(
    ("family", "options", "gates"),
    [
        ("deepseek_v3", {}, normalised_sigmoid_gates),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, softmax_gates),
    ],
)
def test_forced_experts_outside_the_routers_own_groups_get_their_gate_values(family, options, gates):
    shape = SIZES | MIXTURES["deepseek_v3"] | {"num_experts_per_tok": 2, "topk_group": 1} | options
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=19, **shape))
    block, seen = model.model.layers[1].mlp, {}
    block.gate.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    block.experts.register_forward_pre_hook(lambda _, inputs: seen.update(inputs=inputs))
    forced = torch.tensor([0, 7]).expand(19, 3, 2)  # No router chooses these two, as they are in different groups.
    with Routers(model).routing(forced):
        model(torch.arange(19)[None])
    hidden, chosen, weights = seen["inputs"]
    assert torch.equal(chosen, forced[:, 1])
    torch.testing.assert_close(weights, gates(hidden @ block.gate.weight.T, chosen))


def test_trainer_agrees_with_the_engine_at_zero_staleness(mixture, batch):
    metrics, _ = load_learner(mixture).step(batch, UNCLIPPED, {0: 0})
    assert metrics.max_log_ratio < 1e-4 and metrics.rerouted_share == 0


def test_replay_cuts_the_mismatch_with_an_engine_that_routes_differently(mixture, foreign_batch):
    replayed, own = (load_learner(mixture).step(foreign_batch, each, {0: 0})[0] for each in (UNCLIPPED, OWN_ROUTING))
    assert replayed.kl_mismatch < own.kl_mismatch / 2
    assert 0.05 < replayed.rerouted_share < 0.9


def test_forced_experts_survive_packing_and_activation_checkpointing(mixture, foreign_batch):
    one_by_one = UNCLIPPED.model_copy(update={"micro_batch_tokens": 1})
    learners = [
        load_learner(mixture, ALONE, f"trainer.activation_checkpointing={on}") for on in ("false", "true", "true")
    ]
    for learner, settings in zip(learners, (one_by_one, UNCLIPPED, OWN_ROUTING), strict=True):
        learner.step(foreign_batch, settings, {0: 0})
    plain, recomputed, not_forced = map(first_gradients, learners)
    torch.testing.assert_close(recomputed, plain, atol=1e-6, rtol=1e-3)
    assert not all(torch.allclose(not_forced[name], plain[name], atol=1e-4) for name in plain)


@pytest.mark.parametrize(
    ("position", "other_way", "computed_apart"),
    [(1, [1, 3], 0), (2, [1, 3], 3), (4, [1, 3], 1), (2, [2, 1], 0)],
    ids=["prompt", "predictor", "sampled token", "same experts in another order"],
)
def test_rerouted_prompt_is_shared_but_sampled_tokens_keep_their_experts(position, other_way, computed_apart):
    contexts = [([3, 4, 5, 6, 7, 8], [0, 0, 0, 1, 1, 1])]
    usual = np.array([[[1, 2]]] * 5, np.uint8)
    flipped = usual.copy()
    flipped[position] = other_way
    tree = pack(
        [make_episode(0, n, contexts, experts=each) for n, each in enumerate((usual, flipped))], [1, -1], 512
    ).tree
    [chunk] = tree.chunks
    assert chunk.size == 5 + computed_apart
    for sequence, own in enumerate((usual, flipped)):
        _, rows = tree.locate(sequence, np.arange(2, 5))
        assert np.array_equal(np.sort(tree.experts(chunk)[rows]), np.sort(own[2:]))

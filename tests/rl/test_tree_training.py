"""Training on prefix trees, against stock `transformers` on one segment at a time."""

import multiprocessing
import os
import secrets
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from swe_events.config import load_config
from swe_events.errors import SUPERVISED, RunError
from swe_events.models import tree_attention
from swe_events.models.attention_kernels import block_backward, block_forward
from swe_events.models.methods import Method
from swe_events.rl.objective import group_advantages
from swe_events.trainer.context_parallel import ContextGroup
from swe_events.trainer.distributed import Ranks, join_ranks
from swe_events.trainer.learner import Learner
from swe_events.trainer.packing import token_tree
from tests.builders import STEP_SETTINGS
from tests.learning import ALONE, load_learner, load_sharded_policy, whole
from tests.long_episodes import (
    linear_context,
    make_episode,
    random_batch,
    rewritten_contexts,
    stock_backward,
    with_own_experts,
    words,
)
from tests.tiny import make_model

WEIGHTS = {"token": lambda ratios: ratios.clamp(max=2), "sequence": lambda ratios: ratios.prod().clamp(max=2)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    families = ("llama", "qwen3_moe", "deepseek_v3", "qwen3_next", "gpt_oss")
    return {name: make_model(tmp_path_factory.mktemp(name), warm_up_steps=0, family=name) for name in families}


def settings(**changes):
    return STEP_SETTINGS.model_copy(update=changes)


def assert_stock_gradients(folder, ranks, seeds, *overrides):
    """On every rank: step on random trees, with the optimiser replaced by a comparison of the gradients."""
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    learner = load_learner(folder, ranks, *overrides)
    ours = {}

    def record_gradient(*_):
        for name, parameter in learner.policy.model.named_parameters():
            ours[name] = whole(parameter, learner.masters[name].grad)

    learner._optimiser_step = record_gradient
    for seed in seeds:
        batch = [with_own_experts(stock, episode) for episode in random_batch(seed)]
        level = ["token", "sequence"][seed % 2]
        chosen = settings(micro_batch_tokens=[3, 7, 16, 40, 1000][seed % 5], importance_level=level)
        ours.clear()
        held = {n: each for n, each in enumerate(batch) if (each.trajectory.group + seed) % ranks.size == ranks.rank}
        if ranks.rank:
            learner.join_step(chosen, held)
            continue
        metrics, _ = learner.lead_step(held, chosen, {0: 0}, None)
        stock.zero_grad()
        advantages = group_advantages(
            *zip(*((each.trajectory.reward, each.trajectory.group) for each in batch), strict=True)
        )
        loss = stock_backward(stock, batch, advantages, WEIGHTS[level])
        expected = {name: parameter.grad for name, parameter in stock.named_parameters()}
        torch.testing.assert_close(ours, expected, atol=1e-5, rtol=0)
        assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
        assert metrics.loss == pytest.approx(loss, abs=1e-5)
        scored = [episode for episode, advantage in zip(batch, advantages, strict=True) if advantage]
        assert metrics.unique_tokens == len(token_tree(scored, skip_forced=True))
        if ranks.data_parallel_size == 1 and learner.policy.method is Method.TREE:
            assert metrics.computed_tokens == metrics.unique_tokens


@pytest.mark.parametrize("recompute", ["false", "true"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3"])
def test_gradients_on_random_trees_are_those_of_separate_sequences(models, family, recompute):
    seeds = range(5) if recompute == "true" else range(5, 15)
    assert_stock_gradients(models[family], ALONE, seeds, f"trainer.activation_checkpointing={recompute}")


@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss"])
def test_gradients_through_a_models_own_cache_are_those_of_separate_sequences(models, family):
    assert_stock_gradients(models[family], ALONE, range(5))


LAYOUTS = [
    ("llama", {"replicas": 2}),
    ("llama", {"context_parallel": 4}),
    ("qwen3_moe", {"context_parallel": 2, "expert_parallel": 2}),
    ("deepseek_v3", {"context_parallel": 2, "expert_parallel": 2, "replicas": 2}),
    ("qwen3_next", {"expert_parallel": 4}),
]


def run_rank(rank, rendezvous, models):
    os.environ |= {"LOCAL_RANK": str(rank), "RANK": str(rank), "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "lo"}
    for number, (family, layout) in enumerate(LAYOUTS):
        os.environ |= {SUPERVISED: "1", "MASTER_PORT": f"{rendezvous}-{number}"}
        overrides = [f"trainer.{key}={value}" for key, value in layout.items()]
        with join_ranks(load_config(None, ["model.device=cpu", *overrides])) as ranks:
            assert_stock_gradients(models[family], ranks, [2, 3])
            assert_stock_gradients(models[family], ranks, [6], "trainer.activation_checkpointing=true")


@pytest.mark.integration
def test_four_ranks_give_the_same_gradients_with_expert_context_and_data_parallelism(models, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    multiprocessing.set_forkserver_preload([__name__])  # So that the ranks import torch once between them.
    torch.multiprocessing.start_processes(run_rank, (secrets.token_hex(4), models), 4, start_method="forkserver")


def test_context_parallelism_that_does_not_divide_the_ranks_or_the_heads_is_refused(models):
    with pytest.raises(RunError, match="context_parallel = 2 does not divide the trainer's 1 ranks"):
        join_ranks(load_config(None, ["trainer.context_parallel=2"])).__enter__()
    with pytest.raises(RunError, match="context_parallel = 3 does not divide the model's 4 attention heads"):
        load_sharded_policy(models["llama"], Ranks(ALONE.device, context=ContextGroup(0, 3)))


def rewritten_group(rng, turns):
    prompt = words(rng, 60)
    return [make_episode(0, n, rewritten_contexts(rng, prompt, turns, 6, 2, 12), reward=n) for n in range(2)]


def test_rewritten_contexts_cost_their_unique_tokens_and_only_one_path_is_held(models, monkeypatch):
    batch = rewritten_group(np.random.default_rng(0), 20)
    alive = weakref.WeakSet()
    peaks = []

    class Counted(tree_attention._KeyValues):
        def __init__(self, key, value):
            super().__init__(key, value)
            alive.add(self)
            peaks.append(sum(len(entry.key) for entry in alive))

    learner = load_learner(models["llama"])
    monkeypatch.setattr(tree_attention, "_KeyValues", Counted)
    metrics, _ = learner.step(batch, settings(micro_batch_tokens=32), {0: 0})
    inputs = [segment.token_ids[:-1] for episode in batch for segment in episode.trajectory.segments]
    prefixes = {tuple(tokens[:end]) for tokens in inputs for end in range(1, len(tokens) + 1)}
    assert metrics.computed_tokens == metrics.unique_tokens == len(prefixes) < sum(map(len, inputs)) / 8
    layers = 2
    assert max(peaks) / layers <= max(map(len, inputs)) + 2 * 32 < len(prefixes) / 2
    assert not alive


def test_kl_penalty_does_not_depend_on_how_a_context_is_split(models, other_model):
    batch = rewritten_group(np.random.default_rng(1), 3)
    results = []
    for tokens in (16, 1000):
        learner = Learner(load_sharded_policy(models["llama"]))
        learner.reference = load_sharded_policy(other_model)
        metrics, _ = learner.step(batch, settings(micro_batch_tokens=tokens, kl_weight=5), {0: 0})
        results.append((metrics.reference_kl, metrics.loss, metrics.grad_norm))
    assert results[0] == pytest.approx(results[1], rel=1e-4) and results[0][0] > 0.01


class HostSyncs(TorchDispatchMode):
    """Counts the operators whose result, or its shape, the host would have to read from a GPU."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            is_by_position = operator is torch.ops.aten.index.Tensor and args[1][-1].dtype == torch.long
            is_sized = (kwargs or {}).get("output_size") is not None
            self.counts[str(operator)] += not (is_by_position or is_sized)
        return operator(*args, **kwargs or {})


def test_waits_for_the_device_do_not_grow_with_the_micro_batches(models):
    batch = rewritten_group(np.random.default_rng(2), 3)
    counts = []
    for tokens in (16, 1000):
        learner = load_learner(models["llama"])
        with HostSyncs() as syncs:
            learner.step(batch, settings(micro_batch_tokens=tokens), {0: 0})
        counts.append(+syncs.counts)
    assert counts[0] == counts[1] != {}


def test_bfloat16_gradient_is_close_to_that_in_float32(models):
    batch = rewritten_group(np.random.default_rng(3), 3)
    norms = [
        load_learner(models["llama"])
        .step(batch, settings(micro_batch_tokens=32, compute_dtype=dtype), {0: 0})[0]
        .grad_norm
        for dtype in ("float32", "bfloat16")
    ]
    assert norms[0] != norms[1] == pytest.approx(norms[0], rel=0.03)


def test_cuda_kernels_take_our_arguments_and_give_our_shapes():
    """The meta device checks the operators' signatures and shapes, and no arithmetic."""
    query = torch.empty(45, 4, 8, device="meta")
    key = torch.empty(70, 2, 8, device="meta")
    output, log_sum = block_forward(query, key, key, False, 1.0)
    gradients = block_backward(output, query, key, key, output, log_sum, False, 1.0)
    assert [each.shape for each in (output, log_sum, *gradients)] == [
        query.shape,
        (45, 4),
        query.shape,
        key.shape,
        key.shape,
    ]


def test_arithmetic_counts_attention_as_well_as_weights(models):
    rng = np.random.default_rng(4)
    policy = load_sharded_policy(models["llama"])
    work = policy.work.of_tree(token_tree([make_episode(0, 0, [linear_context(rng, [1], 101)])]))
    per_layer = 32 * (32 + 16 + 16 + 32) + 3 * 32 * 64 + 2 * 32
    assert work == 2 * (100 * per_layer + 100 * 101 // 2 * 2 * 32)

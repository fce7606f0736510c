"""Each published objective against its paper's formula in float64, and against TRL."""

import dataclasses
import math
import random
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM

from swe_events.config import load_config
from swe_events.events import KeepSets, Segment
from swe_events.rl.losses import LossInputs, cispo, gspo
from swe_events.rl.presets import PRESETS
from swe_events.rl.schedule import step_settings
from tests.builders import STEP_SETTINGS, group_events
from tests.harness import join
from tests.learning import first_gradients, load_learner
from tests.ranks import run_on_two_ranks

REWARDS = [(1.0, 0.0, 0.0), (0.5, 0.5, 0.5), (0.2, 0.9, 0.0), (1.0, 1.0, 0.0)]
VOCABULARY, MAX_NEW_TOKENS, PROMPT = list(range(2, 16)), 9, [3, 8]


def log_probs_of(model, episode):
    [segment] = episode.trajectory.segments
    ids = torch.tensor(segment.token_ids)
    logits = model(ids[None]).logits[0, len(PROMPT) - 1 : -1]
    return logits.gather(1, ids[len(PROMPT) :, None])[:, 0] - logits[:, VOCABULARY].logsumexp(1)


def off_policy_batch(folder):
    """Episodes of uneven lengths. Some are nearly on-policy, and others far enough off for every kind of clipping."""
    model, rng, batch = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64), random.Random(0), []
    for episode in join([event for group, rewards in enumerate(REWARDS) for event in group_events(group, rewards)]):
        tokens = rng.choices(VOCABULARY, k=rng.randint(1, MAX_NEW_TOKENS))

        def with_log_probs(log_probs, episode=episode, tokens=tokens):
            span = {"version": 0, "start": 0, "end": len(tokens)}
            mask = [0] * len(PROMPT) + [1] * len(tokens)
            segment = Segment(token_ids=PROMPT + tokens, loss_mask=mask, log_probs=log_probs, versions=[span])
            trajectory = episode.trajectory.model_copy(update={"segments": [segment]})
            keep_sets = KeepSets.from_lists([VOCABULARY] * len(tokens))
            return dataclasses.replace(episode, trajectory=trajectory, keep_sets=keep_sets)

        spread = rng.choice([1e-4, 0.4, 1])
        exact = log_probs_of(model, with_log_probs([0.0] * len(tokens))).tolist()
        batch.append(with_log_probs([min(0, value + rng.gauss(0, spread)) for value in exact]))
    return batch


def advantages_of(name):
    rewards = torch.tensor(REWARDS, dtype=torch.float64)
    centred = rewards - rewards.mean(1, keepdim=True)
    if name == "scalerl":
        return centred / (centred[rewards.std(1) > 0].std() + 1e-4)
    return centred if name in ("cispo", "dr_grpo") else centred / (rewards.std(1, keepdim=True) + 1e-4)


def papers_loss(name, log_probs, old_log_probs):
    """Both are lists of each episode's log-probs."""
    sums, lengths = [], torch.tensor([len(each) for each in log_probs])
    for new, old, advantage in zip(log_probs, old_log_probs, advantages_of(name).flatten(), strict=True):
        ratio = (new - old).mean().exp().expand(len(new)) if name == "gspo" else (new - old).exp()
        low, high = {"dapo": (0.8, 1.28), "gspo": (1 - 3e-4, 1 + 4e-4)}.get(name, (0.8, 1.2))
        if name in ("cispo", "scalerl"):
            sums.append((ratio.clamp(max=2).detach() * advantage * new).sum())
        else:
            sums.append(torch.minimum(ratio * advantage, ratio.clamp(low, high) * advantage).sum())
    sums = torch.stack(sums)
    if name == "scalerl":
        return -(sums.view(4, 3).sum(1) / lengths.view(4, 3).sum(1))[[0, 2, 3]].mean()
    if name == "dr_grpo":
        return -sums.mean() / MAX_NEW_TOKENS
    return -(sums / lengths).mean() if name in ("grpo", "gspo") else -sums.sum() / lengths.sum()


TRL_SETTINGS = {
    "cispo": {"loss_type": "cispo", "epsilon_high": 2},
    "grpo": {"loss_type": "grpo"},
    "dr_grpo": {"loss_type": "dr_grpo"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon_low": 3e-4, "epsilon_high": 4e-4},
}


def trls_loss(name, log_probs, old_log_probs):
    """TRL's own `_compute_loss`, on a trainer that has only the attributes that it reads."""
    from trl import GRPOTrainer

    new, old = (torch.nn.utils.rnn.pad_sequence(each, batch_first=True) for each in (log_probs, old_log_probs))
    mask = torch.arange(new.shape[1]) < torch.tensor([len(each) for each in log_probs])[:, None]
    defaults = {"epsilon_low": 0.2, "epsilon_high": 0.2, "importance_sampling_level": "token", "beta": 0.0}
    trainer = Mock(**defaults | TRL_SETTINGS[name], top_entropy_quantile=1, max_completion_length=MAX_NEW_TOKENS)
    trainer.configure_mock(use_vllm=False, aux_loss_enabled=False, off_policy_mask_threshold=None)
    trainer.configure_mock(current_gradient_accumulation_steps=1, _entropy_bonus_enabled=False)
    trainer.args = SimpleNamespace(delta=None, steps_per_generation=1)
    trainer.accelerator = SimpleNamespace(num_processes=1, gather=lambda each: each, reduce=lambda each, **_: each)
    trainer._metrics = defaultdict(lambda: defaultdict(list))
    trainer._get_per_token_logps_and_entropies.return_value = (new, torch.zeros_like(new), None)
    inputs = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask"), mask.long())
    inputs |= {"advantages": advantages_of(name).flatten(), "old_per_token_logps": old}
    return GRPOTrainer._compute_loss(trainer, None, inputs | {"num_items_in_batch": mask.sum().double()})


def expected_step(folder, batch, loss_of, name):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    old = [torch.tensor(episode.trajectory.segments[0].log_probs, dtype=torch.float64) for episode in batch]
    loss = loss_of(name, [log_probs_of(model, episode) for episode in batch], old)
    loss.backward()
    return loss.item(), {name: parameter.grad for name, parameter in model.named_parameters()}


def settings_of(name, *overrides):
    common = [f"trainer.objective={name}", f"sampling.max_new_tokens={MAX_NEW_TOKENS}", "trainer.max_grad_norm=1e9"]
    return step_settings(load_config(None, [*common, *overrides]), 1)


@pytest.mark.parametrize("micro_batch_tokens", [3, 512])
@pytest.mark.parametrize(
    ("name", "loss_of"), [*((name, papers_loss) for name in PRESETS), *((name, trls_loss) for name in TRL_SETTINGS)]
)
def test_loss_and_gradient_are_the_published_ones(other_model, name, loss_of, micro_batch_tokens):
    learner, batch = load_learner(other_model), off_policy_batch(other_model)
    metrics, _ = learner.step(batch, settings_of(name, f"trainer.micro_batch_tokens={micro_batch_tokens}"), {0: 0})
    loss, gradients = expected_step(other_model, batch, loss_of, name)
    assert metrics.loss == pytest.approx(loss, rel=1e-4, abs=1e-6) and 0 < metrics.clipped_share < 1
    torch.testing.assert_close(first_gradients(learner), gradients, atol=2e-6, rtol=1e-3, check_dtype=False)


ON_TWO_RANKS = """
import sys
from pathlib import Path

import torch

from swe_events.config import load_config
from swe_events.trainer.distributed import join_ranks
from tests.learning import load_learner
from tests.rl.test_presets import PRESETS, off_policy_batch, settings_of

folder, results = Path(sys.argv[1]), {}
with join_ranks(load_config(None, ["model.device=cpu"])) as ranks:
    for name in PRESETS:
        learner, settings = load_learner(folder, ranks), settings_of(name, "trainer.micro_batch_tokens=5")
        if ranks.rank:
            learner.join_step(settings)
        else:
            results[name] = [learner.step(off_policy_batch(folder), settings, {0: 0}).metrics.loss]
        moments = {key: learner.state()[f"exp_avg/{key}"].full_tensor() for key in learner.masters}
        results.setdefault(name, []).append({key: 10 * moment for key, moment in moments.items()})
    if not ranks.rank:
        torch.save(results, sys.argv[2])
"""


@pytest.mark.integration
def test_every_mean_is_exact_on_two_ranks(other_model, tmp_path):
    run_on_two_ranks(ON_TWO_RANKS, other_model, tmp_path / "results.pt", scratch=tmp_path)
    results = torch.load(tmp_path / "results.pt")
    for name in PRESETS:
        expected = expected_step(other_model, off_policy_batch(other_model), papers_loss, name)
        torch.testing.assert_close(tuple(results[name]), expected, atol=2e-6, rtol=1e-3, check_dtype=False)


def test_published_spelling_is_understood_and_a_key_overrides_its_preset():
    objective = settings_of("Dr. GRPO", "trainer.clip_high=0.5").objective
    assert (objective.loss, objective.loss_mean, objective.clip_low, objective.clip_high) == (
        "ppo",
        "constant",
        0.2,
        0.5,
    )


def test_ratio_of_ten_thousand_tokens_stays_near_one():
    log_probs = torch.full((10_000,), -1.0, requires_grad=True)
    settings = settings_of("gspo").model_copy(update={"importance_level": "sequence_mean"})
    inputs = LossInputs(log_probs, log_probs.detach() + 0.01, torch.ones(10_000), torch.zeros(10_000).long(), settings)
    for loss in (gspo, cispo):
        [gradient] = torch.autograd.grad(loss(inputs).token_losses.sum(), log_probs)
        assert gradient.tolist() == pytest.approx([-math.exp(-0.01)] * 10_000, rel=1e-4)
    product = dataclasses.replace(inputs, settings=STEP_SETTINGS.model_copy(update={"importance_level": "sequence"}))
    assert cispo(product).token_losses.abs().max() < 1e-30

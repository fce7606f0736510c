import math

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from swe_events.config import load_config
from swe_events.engines.local.sampling import find_keep_set
from swe_events.errors import RunError
from swe_events.rl.losses import (
    LossInputs,
    kl_mismatch,
    masked_ratios,
    policy_gradient_loss,
    replayed_log_probs,
    sequence_log_ratios,
    truncated_ratios,
)
from swe_events.rl.objective import LOSSES, Objective, built_in_loss, group_advantages, loss_from_hook
from tests.builders import STEP_SETTINGS
from tests.manual import register_example


def test_equal_rewards_and_lone_episodes_have_exactly_zero_advantage():
    groups, rewards = [0, 1, 0, 2, 1, 0, 1, 0], [1, 0.95, 0, 0.3, 0.95, 0, 0.95, 0]
    assert group_advantages(rewards, groups) == [0.75, 0, -0.25, 0, 0, -0.25, 0, -0.25]


def test_log_prob_is_renormalised_over_the_keep_set():
    kept = torch.tensor([[0.5, 0.3, 0], [0.9, 0, 0]]).log().requires_grad_()
    log_probs = replayed_log_probs(kept, torch.tensor([1, 0]))
    log_probs.sum().backward()
    assert log_probs.tolist() == pytest.approx([math.log(3 / 8), 0])
    assert kept.grad[0].tolist() == pytest.approx([-5 / 8, 5 / 8, 0])
    assert kept.grad[1].tolist() == [0, 0, 0]


@given(st.lists(st.lists(st.floats(-3, 3, width=32), min_size=1, max_size=6), min_size=1, max_size=4), st.booleans())
def test_importance_weights_match_a_float64_reference(sequences, per_sequence):
    ratios = [math.exp(math.fsum(each) if per_sequence else value) for each in sequences for value in each]
    assume(all(abs(ratio / bound - 1) > 1e-4 for ratio in ratios for bound in (0.5, 2)))
    log_ratios = torch.tensor([value for each in sequences for value in each])
    if per_sequence:
        log_ratios = sequence_log_ratios(
            log_ratios, torch.tensor([n for n, each in enumerate(sequences) for _ in each])
        )
    assert truncated_ratios(log_ratios, 2).tolist() == pytest.approx([min(ratio, 2) for ratio in ratios], rel=1e-4)
    assert masked_ratios(log_ratios, 0.5, 2).tolist() == pytest.approx([r * (0.5 <= r <= 2) for r in ratios], rel=1e-4)


def test_gradient_is_the_weight_times_the_advantage_and_does_not_flow_through_the_weight():
    log_probs = torch.tensor([0.2, 0.5, 0.9]).log().requires_grad_()
    weights = truncated_ratios(log_probs - torch.tensor([0.4, 0.5, 0.1]).log(), 2)
    policy_gradient_loss(log_probs, weights, torch.tensor([1.0, -2.0, 0.5])).sum().backward()
    assert log_probs.grad.tolist() == pytest.approx([-0.5, 2, -1])


def test_punishing_a_tail_token_lifts_the_leader_and_lowers_entropy_unless_top_p_keeps_it_out():
    logits = torch.tensor([[0.7, 0.25, 0.05]], dtype=torch.float64).log().requires_grad_()

    def step_after_a_bad(token, kept):
        log_prob = replayed_log_probs(logits[:, :kept], torch.tensor([token]))
        return -torch.autograd.grad(policy_gradient_loss(log_prob, torch.ones(1), -torch.ones(1)), logits)[0][0]

    def entropy(values):
        return torch.distributions.Categorical(logits=values).entropy().item()

    from_tail = step_after_a_bad(2, kept=3)
    assert from_tail.tolist() == pytest.approx([0.7, 0.25, -0.95])
    assert (entropy(logits), entropy(logits + 0.1 * from_tail)) == pytest.approx((0.7460, 0.7207), abs=1e-4)
    # Top-p 0.9 keeps two tokens. The tail is never sampled, and with replay nothing moves it.
    assert len(find_keep_set(logits[0].detach(), 1, 0.9, 3).ids) == 2
    assert [step_after_a_bad(token, kept=2)[2].item() for token in (0, 1)] == [0, 0]


def test_mismatch_estimates_the_kl_from_engine_to_trainer():
    engine, trainer = torch.tensor([0.75, 0.25]), torch.tensor([0.5, 0.5])
    samples = torch.tensor([0, 0, 0, 1])
    exact = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert kl_mismatch((trainer / engine).log()[samples]).item() == pytest.approx(exact, rel=1e-5)


def reinforce_hook(log_probs, engine_log_probs, advantages, sequences):
    return -advantages * log_probs


@pytest.mark.parametrize("loss", [*map(built_in_loss, LOSSES), loss_from_hook(reinforce_hook)], ids=[*LOSSES, "hook"])
def test_every_loss_has_the_policy_gradient_when_the_engine_and_the_trainer_agree(loss):
    log_probs = torch.tensor([0.2, 0.5, 0.9]).log().requires_grad_()
    advantages = torch.tensor([1.0, -2.0, 0.0])
    outputs = loss(LossInputs(log_probs, log_probs.detach(), advantages, torch.arange(3), STEP_SETTINGS))
    outputs.token_losses.sum().backward()
    assert outputs.token_losses.shape == (3,) and log_probs.grad.tolist() == pytest.approx([-1, 2, 0])
    assert outputs.metrics.get("clipped_tokens", 0) == 0


def test_unknown_loss_is_refused_with_the_names_there_are():
    with pytest.raises(RunError, match="no loss is called dpo; give cispo"):
        Objective.from_config(load_config(None, ["trainer.loss=dpo"]))


def test_the_manuals_loss_works_once_it_is_registered(monkeypatch):
    register_example("A loss", LOSSES, monkeypatch)
    loss = Objective.from_config(load_config(None, ["trainer.loss=sapo"])).loss
    log_probs = torch.tensor([0.3, 0.9]).log().requires_grad_()
    outputs = loss(LossInputs(log_probs, torch.tensor([0.3, 0.1]).log(), torch.ones(2), torch.arange(2), STEP_SETTINGS))
    outputs.token_losses.sum().backward()
    assert log_probs.grad.tolist() == pytest.approx([-1, -0.01207], abs=1e-5) and outputs.metrics == {
        "clipped_tokens": 1
    }

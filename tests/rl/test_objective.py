import math

import pytest
import torch

from swe_events.rl.advantages import group_advantages
from swe_events.rl.objective import kl_mismatch, replayed_log_probs, truncated_importance_loss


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


def test_gradient_is_the_truncated_ratio_times_the_advantage():
    log_probs = torch.tensor([0.2, 0.5, 0.9]).log().requires_grad_()
    engine = torch.tensor([0.4, 0.5, 0.1]).log()
    truncated_importance_loss(log_probs, engine, torch.tensor([1.0, -2.0, 0.5]), max_ratio=2).backward()
    assert log_probs.grad.tolist() == pytest.approx([-0.5, 2, -1])


def test_mismatch_estimates_the_kl_from_engine_to_trainer():
    engine, trainer = torch.tensor([0.75, 0.25]), torch.tensor([0.5, 0.5])
    samples = torch.tensor([0, 0, 0, 1])
    exact = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert kl_mismatch((trainer / engine).log()[samples]).item() == pytest.approx(exact, rel=1e-5)

"""A learner outside a trainer."""

import torch
from torch.distributed.tensor import DTensor

from swe_events.config import load_config
from swe_events.models.dtensors import sharded_like
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.learner import Learner
from swe_events.trainer.partition import RankBatch
from swe_events.trainer.sharded_policy import ShardedPolicy
from swe_events.weights.rank_weights import allocate_rank_weights
from tests.builders import STEP_SETTINGS

ALONE = Ranks(torch.device("cpu"))


def load_sharded_policy(folder, ranks=ALONE, *overrides):
    policy = ShardedPolicy(folder, ranks, load_config(None, overrides))
    policy.load_folder(folder)
    policy.prepare()
    return policy


def load_learner(folder, ranks=ALONE, *overrides):
    learner = Learner(load_sharded_policy(folder, ranks, *overrides), config=load_config(None, overrides).trainer)
    learner.round_masters()
    return learner


def served(learner):
    return learner.policy.export(allocate_rank_weights(learner.policy.specs, 0, 1))


def whole(model_tensor, rows):
    """Every rank's rows of a tensor that is sharded like `model_tensor`, gathered by torch."""
    sharded = sharded_like(model_tensor, rows)
    return sharded.full_tensor() if isinstance(sharded, DTensor) else sharded


def first_gradients(learner):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return {name: 10 * learner.state()[f"exp_avg/{name}"] for name in learner.masters}


def log_ratios(learner, episodes):
    """Of each sampled token, the trainer's log-prob minus the engine's."""
    rank_batch = RankBatch(episodes, [0.0] * len(episodes), 1, learning=False)
    return torch.tensor(learner.forward_backward(rank_batch, STEP_SETTINGS).log_ratios)

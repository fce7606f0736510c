"""A learner outside a trainer."""

import torch

from swe_events.models.ranks import Ranks
from swe_events.models.trainee import Trainee
from swe_events.rl.learner import Learner
from swe_events.weights.share import share_of

ALONE = Ranks(torch.device("cpu"))


def load_trainee(folder, ranks=ALONE, **options):
    trainee = Trainee(folder, ranks, torch.bfloat16, **options)
    trainee.load_folder(folder)
    trainee.verify()
    return trainee


def load_learner(folder, ranks=ALONE, **options):
    return Learner(load_trainee(folder, ranks, **options))


def served(learner):
    return learner.trainee.export(share_of(learner.trainee.specs, 0, 1))


def first_gradients(learner):
    """After one step, Adam's first moment is a tenth of the gradient."""
    return {name: 10 * learner.state()[f"exp_avg/{name}"] for name in learner.masters}

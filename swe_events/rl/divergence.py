"""What to do about a step that diverged, given the divergences on record."""

import itertools
from collections.abc import Sequence

from swe_events.config.settings import TrainerConfig
from swe_events.events import Diverged
from swe_events.events.training import DivergenceAction

RATE_CUT = 0.25
"""What `lower_rate` multiplies the learning rate by, for the rest of the run."""
MAX_TRIES = 4


def action_for(step: int, config: TrainerConfig, earlier: Sequence[Diverged]) -> DivergenceAction:
    """`trainer.on_divergence`, unless that has just failed `MAX_TRIES` times at this step."""
    tries = itertools.takewhile(lambda event: event.step == step and event.action != "stop", reversed(earlier))
    return "stop" if len(list(tries)) >= MAX_TRIES else config.on_divergence


def rate_share(config: TrainerConfig, earlier: Sequence[Diverged]) -> float:
    """The share of the configured learning rate that is left. Setting another rate starts afresh."""
    cuts = sum(event.action == "lower_rate" and event.peak_rate == config.learning_rate for event in earlier)
    return RATE_CUT**cuts

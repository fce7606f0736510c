"""Invariant 7 at the source: how many groups may exist, given the newest published weights."""

from swe_events.config import Config
from swe_events.rl.ledger import Decisions


def groups_to_release(config: Config, decisions: Decisions, published_step: int) -> int:
    """How many groups, counted from the run's first, the trainer can use before they go stale.

    Weights from step p are fresh enough for the steps up to p + 1 + max_staleness.
    A group that was given up counts as closed, which releases its replacement.
    """
    last_step = min(published_step + 1 + config.trainer.max_staleness, config.steps)
    steps_to_fill = max(0, last_step - len(decisions.batches))
    return len(decisions.closed_groups) + steps_to_fill * config.trainer.batch_groups

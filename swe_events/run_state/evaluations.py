"""The results of evaluations, as documents in the store."""

from pydantic import Field

from swe_events.rl.estimates import Estimate
from swe_events.store.documents import Document

EVALUATIONS = "evals"
"""The folder in the store that holds the `Evaluation` documents."""


class PassRate(Document):
    """The pass rates of one weight version on a set of tasks."""

    tasks: int
    """How many tasks were graded."""
    pass_rate: float
    """The mean over tasks of the share of sampled episodes that pass."""
    low: float
    high: float
    """`low` and `high` are the ends of the 95% confidence interval of `pass_rate`."""
    greedy_pass_rate: float
    """The share of tasks that greedy decoding passes."""
    ungraded: int
    """Tasks left out because the grader or the engine failed on them."""
    pass_at_k: dict[int, Estimate] = Field({})
    """pass@k by k, where k is the number of samples per task, or a power of two below it."""


class Evaluation(PassRate):
    """One version's pass rates on the held-out tasks. Stored by `swe-events run` and `eval --record`."""

    version: int
    samples: int
    """Episodes sampled for each task."""
    unseen: PassRate | None
    """The pass rates on the `unseen` split: kinds of task that are never trained on."""
    sets: dict[str, PassRate] = Field({})
    """The pass rates on each task set's held-out tasks, in a run that has several."""

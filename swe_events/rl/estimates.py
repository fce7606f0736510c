"""Pass rates and their 95% confidence intervals. A task's samples are correlated, so each task counts as one trial."""

import math
import statistics
from collections.abc import Sequence

from pydantic import BaseModel

_Z_95 = 1.959964


class Estimate(BaseModel, frozen=True):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


def pass_at_k(samples: int, passed: int, k: int) -> float:
    """The unbiased estimate of pass@k (Chen et al., 2021, https://arxiv.org/abs/2107.03374).

    It is the chance that k of the samples, drawn without replacement, include a pass.
    """
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson_interval(rate: float, count: int) -> tuple[float, float]:
    """The 95% Wilson score interval for a mean of `count` trials.

    It also holds for trials with values between 0 and 1, whose variance is at most that of 0/1 trials of the same mean.
    """
    spread = _Z_95**2 / count
    centre = rate + spread / 2
    margin = math.sqrt(spread * rate * (1 - rate) + spread**2 / 4)
    low = (centre - margin) / (1 + spread)
    high = (centre + margin) / (1 + spread)
    return max(0, min(rate, low)), min(1, max(rate, high))


def mean_rate(by_task: Sequence[float]) -> Estimate:
    """The mean of the tasks' pass rates, with its Wilson interval."""
    value = statistics.fmean(by_task)
    low, high = wilson_interval(value, len(by_task))
    return Estimate(value=value, low=low, high=high)


def mean_difference(by_task: Sequence[float]) -> Estimate:
    """The mean of the tasks' paired differences in pass rate, with a normal-approximation interval.

    The interval is computed with two extra differences, +1 and -1, so that it is not too narrow when few tasks differ.
    """
    value = statistics.fmean(by_task)
    centre, error = _padded_mean(by_task)
    margin = _Z_95 * error
    return Estimate(value=value, low=max(-1, min(value, centre - margin)), high=min(1, max(value, centre + margin)))


def paired_p_value(by_task: Sequence[float]) -> float:
    """The two-sided p-value for a mean difference of 0. It is below 0.05 when `mean_difference` leaves out 0."""
    centre, error = _padded_mean(by_task)
    return math.erfc(abs(centre) / error / math.sqrt(2))


def _padded_mean(differences: Sequence[float]) -> tuple[float, float]:
    """The mean and its standard error, with one more win and one more loss."""
    padded = [*differences, 1, -1]
    return statistics.fmean(padded), statistics.pstdev(padded) / math.sqrt(len(padded))

"""Format what `run` prints: a line for each step, and pass rates.

In a step's line, `KL mismatch` is the KL between the engine's and the trainer's log-probs, and `delta` is the size of
the published weight update.
"""

import time
from collections import deque
from collections.abc import Callable

from swe_events.events import Step
from swe_events.run_state.evaluations import Evaluation, PassRate
from swe_events.runs.downloads import Say

_COUNTER_INTERVAL_S = 30
HEADINGS = f"{'step':>9}  {'reward':>6}  {'entropy':>7}  {'KL mismatch':>11}  {'delta':>9}  {'time left':>9}"


class StepLines:
    """Formats the rows under `HEADINGS`, and estimates the time left from the pace of the last ten steps."""

    def __init__(self, total_steps: int) -> None:
        self._total = total_steps
        self._recent: deque[float] = deque(maxlen=11)

    def line(self, step: Step) -> str:
        """Format the row of a step that has just finished."""
        self._recent.append(time.monotonic())
        step_s = (self._recent[-1] - self._recent[0]) / max(1, len(self._recent) - 1)
        minutes, seconds = divmod(round(step_s * max(0, self._total - step.step)), 60)
        left = f"{minutes}:{seconds:02d}" if len(self._recent) > 1 else "-"
        metrics = step.metrics
        mismatch = "-" if metrics.kl_mismatch is None else f"{metrics.kl_mismatch:.1e}"
        delta = "-" if step.delta_bytes is None else format_size(step.delta_bytes)
        return (
            f"{f'{step.step}/{self._total}':>9}  {metrics.mean_sampled_reward:6.3f}  {abs(metrics.entropy):7.3f}  "
            f"{mismatch:>11}  {delta:>9}  {left:>9}"
        ) + (f"  skipped: {step.skipped}" if step.skipped else "")


def counter(say: Say) -> Callable[[int, int], None]:
    """Return a `(done, total)` callback that shows an evaluation's progress, at most every 30 seconds."""
    last_shown = time.monotonic()

    def count(done: int, total: int) -> None:
        nonlocal last_shown
        if time.monotonic() - last_shown > _COUNTER_INTERVAL_S:
            say(f"  {done} of {total} tasks")
            last_shown = time.monotonic()

    return count


def format_size(size: int) -> str:
    return f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def describe(evaluation: Evaluation, model: str | None = None) -> list[str]:
    """A line for each split of an evaluation, with its pass rate and 95% interval. A `model` has no version."""
    subject = model or f"version {evaluation.version}"
    return [
        f"{label} pass rate of {subject}: {rate.pass_rate:.1%} "
        f"(95% interval {rate.low:.1%} to {rate.high:.1%}), greedy {rate.greedy_pass_rate:.1%}, on {rate.tasks} tasks"
        + (f"; {rate.ungraded} more could not be scored" if rate.ungraded else "")
        for label, rate in _splits(evaluation).items()
    ]


def compare(before: Evaluation, after: Evaluation) -> list[str]:
    """A line for each split, with its pass rate before and after training."""
    later = _splits(after)
    return [
        f"{label} pass rate: {old.pass_rate:.1%} before, {new.pass_rate:.1%} after "
        f"(greedy {old.greedy_pass_rate:.1%} to {new.greedy_pass_rate:.1%}; {new.tasks} tasks)"
        for label, old in _splits(before).items()
        if (new := later.get(label))
    ]


def _splits(evaluation: Evaluation) -> dict[str, PassRate]:
    """The pass rates by label. "Unseen" tasks are held out too, but of kinds that never occur in training."""
    sets = {f"Set {name}: held-out": rate for name, rate in evaluation.sets.items()}
    return {"Held-out": evaluation} | sets | ({"Unseen": evaluation.unseen} if evaluation.unseen else {})

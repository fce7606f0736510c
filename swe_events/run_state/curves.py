"""The named values that a step or an evaluation adds to a run's curves.

A curve for one task set or one part of the reward has that name after a slash, as in `set_reward/maths`.
"""

from collections.abc import Mapping

from swe_events.events import Step
from swe_events.run_state.evaluations import Evaluation


def step_values(step: Step) -> dict[str, float]:
    metrics = step.metrics
    values = {
        "reward": metrics.mean_sampled_reward,
        "entropy": metrics.entropy,
        "kl_mismatch": metrics.kl_mismatch,
        "staleness": metrics.staleness,
        "delta_bytes": step.delta_bytes,
        **_under("set_reward", metrics.reward_by_set),
        **_under("set_share", metrics.share_by_set),
        **_under("reward_part", metrics.reward_parts),
    }
    return {curve: value for curve, value in values.items() if value is not None}


def evaluation_values(evaluation: Evaluation) -> dict[str, float]:
    by_set = {name: rate.pass_rate for name, rate in evaluation.sets.items()}
    return {"held_out": evaluation.pass_rate, **_under("set_held_out", by_set)}


def _under(family: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{family}/{name}": value for name, value in values.items()}

"""Two runs side by side: how their configs differ, their curves, and a paired test on their held-out tasks."""

import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from swe_events.config import Config, load_config
from swe_events.config.changes import training_settings
from swe_events.events import Step, VersionPublished
from swe_events.rl.estimates import Estimate, mean_difference, mean_rate, paired_p_value
from swe_events.run_state.curves import evaluation_values, step_values
from swe_events.run_state.eval_episodes import read_episodes
from swe_events.run_state.evaluations import EVALUATIONS, Evaluation
from swe_events.runs.downloads import Say
from swe_events.runs.locating import watch
from swe_events.store import Store
from swe_events.store.documents import read_document
from swe_events.store.keys import numbered_keys


class ComparedRun(BaseModel, frozen=True):
    """One of the two runs."""

    run: str
    steps: int
    version: int | None
    """The newest weight version."""
    evaluated_version: int | None
    """The newest version whose held-out episodes are on record. The paired test is of this one."""
    curves: dict[str, dict[int, float]]
    """By the curve's name, then by step."""


class PairedTest(BaseModel, frozen=True):
    """The two runs' pass rates on the held-out tasks that both have."""

    tasks: int
    first: Estimate
    second: Estimate
    difference: Estimate
    """The second run's pass rate minus the first's, paired by task."""
    p_value: float
    significant: bool
    """Whether the 95% interval of the difference leaves out 0."""


class Comparison(BaseModel, frozen=True):
    """What `swe-events compare` reports."""

    runs: tuple[ComparedRun, ComparedRun]
    config_differences: dict[str, tuple[Any, Any]]
    """Each setting that affects training and differs, with its value in each run."""
    held_out: PairedTest | None
    """None if the runs have no held-out task in common on record."""
    held_out_by_set: dict[str, PairedTest]


class _TaskRate(NamedTuple):
    task_set: str | None
    pass_rate: float


async def compare_runs(first: Path, second: Path, say: Say) -> Comparison:
    """Compare two runs from their logs and their recorded evaluations. No model is loaded."""
    configs = load_config(first), load_config(second)
    first_run, first_rates = await _read_run(first, say)
    second_run, second_rates = await _read_run(second, say)
    pairs = [(rate, second_rates[task]) for task, rate in first_rates.items() if task in second_rates]
    set_names = sorted({rate.task_set for rate, _ in pairs if rate.task_set})
    return Comparison(
        runs=(first_run, second_run),
        config_differences=_differences(*configs),
        held_out=_paired_test(pairs) if pairs else None,
        held_out_by_set={
            name: _paired_test([pair for pair in pairs if pair[0].task_set == name]) for name in set_names
        },
    )


async def _read_run(run: Path, say: Say) -> tuple[ComparedRun, dict[str, _TaskRate]]:
    async with watch(run, (), say) as bus:
        events = [*await bus.history("steps"), *await bus.history("weights")]
    steps = {event.step: event for event in events if isinstance(event, Step)}
    version_steps = {event.version: event.step for event in events if isinstance(event, VersionPublished)}
    curves = defaultdict[str, dict[int, float]](dict)
    for step in steps.values():
        for curve, value in step_values(step).items():
            curves[curve][step.step] = value
    for key, version in numbered_keys(bus.store, EVALUATIONS).items():
        if version in version_steps:
            for curve, value in evaluation_values(read_document(bus.store, key, Evaluation)).items():
                curves[curve][version_steps[version]] = value
    evaluated_version, rates = _newest_task_rates(bus.store)
    compared = ComparedRun(
        run=str(run),
        steps=max(steps, default=0),
        version=max(version_steps, default=None),
        evaluated_version=evaluated_version,
        curves=curves,
    )
    return compared, rates


def _newest_task_rates(store: Store) -> tuple[int | None, dict[str, _TaskRate]]:
    """The newest version with recorded episodes, and its pass rate on each held-out task, by the task's hash."""
    version = None
    rates = {}
    for task in read_episodes(store, None, missing_ok=True):
        version = task.version
        greedy, *sampled = task.episodes
        passes = [episode.verdict.passed for episode in sampled if episode.verdict]
        if passes and task.split == "held_out":
            rates[greedy.task_hash] = _TaskRate(greedy.task_set, statistics.fmean(passes))
    return version, rates


def _paired_test(pairs: list[tuple[_TaskRate, _TaskRate]]) -> PairedTest:
    differences = [second.pass_rate - first.pass_rate for first, second in pairs]
    difference = mean_difference(differences)
    return PairedTest(
        tasks=len(pairs),
        first=mean_rate([first.pass_rate for first, _ in pairs]),
        second=mean_rate([second.pass_rate for _, second in pairs]),
        difference=difference,
        p_value=paired_p_value(differences),
        significant=difference.low > 0 or difference.high < 0,
    )


def _differences(first: Config, second: Config) -> dict[str, tuple[Any, Any]]:
    ours, theirs = (training_settings(config) | {"eval.samples": config.eval.samples} for config in (first, second))
    return {key: (ours.get(key), theirs.get(key)) for key in ours | theirs if ours.get(key) != theirs.get(key)}

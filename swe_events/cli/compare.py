"""The `compare` command: two runs side by side."""

from __future__ import annotations

import json
import math
import shlex
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from swe_events.cli.options import JsonOption
from swe_events.cli.terminal import remark, run_command, say, say_json

if TYPE_CHECKING:
    from swe_events.evaluation.comparison import Comparison, PairedTest

_CURVES = ("reward", "entropy", "held_out")
_ROWS = 10


def compare(
    first: Annotated[Path, typer.Argument(metavar="RUN", help="The baseline: a run's folder, or its config.")],
    second: Annotated[Path, typer.Argument(metavar="RUN", help="The run to compare with it.")],
    as_json: JsonOption = False,
) -> None:
    """Show how two runs' configs and curves differ, and test their held-out pass rates task by task."""

    async def main() -> None:
        from swe_events.evaluation.comparison import compare_runs

        comparison = await compare_runs(first, second, remark)
        if as_json:
            say_json(comparison.model_dump(mode="json"))
        else:
            sections = (_configs(comparison), _curves(comparison), _tests(comparison))
            say("\n\n".join("\n".join(lines) for lines in sections))

    run_command(main)


def _configs(comparison: Comparison) -> list[str]:
    lines = [f"{letter}: {run.run}, {run.steps} steps" for letter, run in zip("AB", comparison.runs, strict=True)]
    differences = [
        f"  {key}: {json.dumps(first)} in A, {json.dumps(second)} in B"
        for key, (first, second) in comparison.config_differences.items()
    ]
    return lines + (differences or ["  No setting that affects training differs."])


def _curves(comparison: Comparison) -> list[str]:
    """A table of each curve's mean in both runs, over equal ranges of steps."""
    last = max(run.steps for run in comparison.runs)
    width = max(1, math.ceil(last / _ROWS))
    windows = [range(1), *(range(start, min(start + width, last + 1)) for start in range(1, last + 1, width))]
    lines = [f"{'steps':>11}" + "".join(f"{f'{curve} {letter}':>12}" for curve in _CURVES for letter in "AB")]
    for window in windows:
        cells = []
        for curve in _CURVES:
            for run in comparison.runs:
                values = [value for step, value in run.curves.get(curve, {}).items() if step in window]
                cells.append(f"{statistics.fmean(values):12.3f}" if values else f"{'-':>12}")
        label = f"{window[0]}-{window[-1]}" if len(window) > 1 else str(window[0])
        lines.append(f"{label:>11}{''.join(cells)}")
    return lines


def _tests(comparison: Comparison) -> list[str]:
    first, second = comparison.runs
    lines = [
        f"Version {run.version} of {run.run} has no episodes on record; "
        f"evaluate it with: swe-events eval {shlex.quote(run.run)} --record"
        for run in comparison.runs
        if run.evaluated_version != run.version
    ]
    if not comparison.held_out:
        return [*lines, "The runs have no held-out task in common on record, so there is no paired test."]
    lines.append(f"Held-out pass rates of A's version {first.evaluated_version} and B's {second.evaluated_version}:")
    tests = {"All": comparison.held_out} | {f"Set {name}": test for name, test in comparison.held_out_by_set.items()}
    return lines + [f"  {label}: {_describe_test(test)}" for label, test in tests.items()]


def _describe_test(test: PairedTest) -> str:
    gap = test.difference
    verdict = f"{'B' if gap.value > 0 else 'A'} is better" if test.significant else "No difference is shown"
    return (
        f"{test.first.value:.1%} and {test.second.value:.1%} on {test.tasks} tasks, {100 * gap.value:+.1f} points "
        f"(95% interval {100 * gap.low:+.1f} to {100 * gap.high:+.1f}, p = {test.p_value:.2g}). {verdict}."
    )

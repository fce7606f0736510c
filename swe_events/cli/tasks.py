"""The `tasks` command group, with `grade` and `builtin`. `make` and `check` have modules of their own."""

import json
from pathlib import Path
from typing import Annotated

import typer

from swe_events.cli.options import JsonOption, SetOption
from swe_events.cli.tasks_check import check
from swe_events.cli.tasks_make import make
from swe_events.cli.terminal import run_command, say, say_json
from swe_events.errors import RunError

app = typer.Typer(help="Work with task files.", no_args_is_help=True)
app.command()(make)
app.command()(check)


@app.command()
def grade(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A task file, or a folder of Harbor tasks.")],
    answers: Annotated[
        Path, typer.Argument(metavar="ANSWERS", help="JSONL with task_id and completion, or SWE-bench predictions.")
    ],
    config: Annotated[Path | None, typer.Option(help="A config, for its reward and sandbox settings.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a file of answers against their tasks, and print each reward.

    Answers are not cut at the task's stop strings. An answer to a repository task is a diff or a shell script.
    """

    async def main() -> None:
        from swe_events.config import load_config
        from swe_events.evaluation.answers import Grade, grade_answers
        from swe_events.tasks.formats import read_answers, read_tasks

        def show(result: Grade) -> None:
            row = result.model_dump(include={"task_id", "reward", "detail"})
            parts = {"parts": result.parts} if result.parts else {}
            if as_json:
                say_json(row | {"rule": result.rule} | parts)
            else:
                say("\t".join(json.dumps(value) for value in (row | parts).values()))

        settings = load_config(config, overrides or ())
        given = read_answers(answers, read_tasks(file, need_tests=settings.tasks.runs_tests))
        grades = await grade_answers(settings, given, show)
        failed = [result for result in grades if result.reward is None]
        if failed:
            raise RunError(f"{len(failed)} answers could not be scored: {failed[0].detail}")
        if not as_json:
            say(f"{sum(result.passed for result in grades)} of {len(given)} passed")

    run_command(main)


@app.command()
def builtin(
    repositories: Annotated[
        bool, typer.Option("--repositories", help="Print the repository bug-fix tasks instead.")
    ] = False,
) -> None:
    """Print the built-in tasks, as a task file."""
    from swe_events.tasks.builtin.bug_fixes import bug_fix_tasks
    from swe_events.tasks.builtin.functions import builtin_tasks

    for task in bug_fix_tasks() if repositories else builtin_tasks():
        say_json(task.model_dump(mode="json", exclude_defaults=True))

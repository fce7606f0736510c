"""swe-events from Python: start, watch and stop a run, evaluate, grade, compare, and load a topic as a table.

Every call blocks, and works where an event loop is already running, as in a notebook. Bad input raises `RunError`.
`settings` are config keys, such as `{"trainer.learning_rate": 1e-5}`. docs/python.md is the manual.
"""

import atexit
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import pyarrow
import pyarrow.parquet
from anyio.from_thread import start_blocking_portal

from swe_events.config import load_config
from swe_events.config.loading import as_overrides
from swe_events.errors import RunError, root_cause
from swe_events.evaluation.answers import Grade, grade_answers
from swe_events.evaluation.comparison import Comparison, compare_runs
from swe_events.events import Step
from swe_events.run_state.evaluations import Evaluation
from swe_events.runs.folder import RunFolder
from swe_events.runs.locating import watch_until_done
from swe_events.runs.status import read_status
from swe_events.streams.parquet import export_parquet
from swe_events.streams.selection import checked_topic
from swe_events.streams.subscription import follow_until, subscribe
from swe_events.tasks.formats import Answer, read_tasks

__all__ = ["Comparison", "Evaluation", "Grade", "Run", "RunError", "compare", "evaluate", "grade", "start"]

log = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Result = TypeVar("Result")


class Run:
    """A run's folder, live or stopped. As a context manager, it stops a run that `start` began when the block ends."""

    def __init__(self, folder: Location) -> None:
        self.folder = Path(folder).resolve()
        self._command: _Command | None = None

    def __fspath__(self) -> str:
        return str(self.folder)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._command:
            self._command.stop()

    @property
    def is_running(self) -> bool:
        return self._command.is_running if self._command else RunFolder(self.folder).is_live

    def watch(self) -> Iterator[Step]:
        """Yield every step from the first, as it finishes, until the last or until the run stops."""
        seen = 0
        last = load_config(self.folder).steps
        for step in follow_until(self.folder, Step, lambda: not self.is_running):
            seen = step.step
            yield step
            if seen >= last:
                return
        yield from (step for step in subscribe(self.folder, Step) if step.step > seen)
        self.wait()

    def wait(self) -> None:
        """Wait for the run to end. Raises `RunError` with the cause if it was begun by `start`, and failed."""
        while self.is_running:
            time.sleep(0.1)
        if self._command:
            self._command.output()

    def stop(self) -> None:
        """Stop the run as Ctrl-C would, and wait for that. `start` on the same folder resumes it."""
        if self._command:
            self._command.stop()
        elif self.is_running:
            raise RunError(f"the run in {self.folder} was started elsewhere; stop it there")

    def status(self) -> dict[str, Any]:
        """What `swe-events status --json` prints."""
        return _call(partial(watch_until_done, self.folder, (), log.info, read_status))

    def table(self, topic: str) -> pyarrow.Table:
        """A topic's events so far, with the columns of `swe-events export`. `to_pandas()` makes a data frame of it."""
        topic = checked_topic(topic)
        with tempfile.TemporaryDirectory(prefix="swe-events-table-") as scratch:
            export = partial(export_parquet, folder=Path(scratch, "tables"), topics=[topic])
            _call(partial(watch_until_done, self.folder, (), log.info, export))
            return pyarrow.parquet.read_table(Path(scratch, "tables", f"{topic}.parquet"))

    def evaluate(
        self, *, version: int | None = None, tasks: Location | None = None, settings: Mapping[str, Any] = {}
    ) -> Evaluation:
        """Measure a version of the weights, by default the newest, on the held-out tasks or on all of `tasks`."""
        return _evaluate(self.folder, {"version": version, "tasks": tasks}, settings)


def start(
    folder: Location,
    config: Location | None = None,
    *,
    model: Location | None = None,
    tasks: Location | Sequence[Location] | None = None,
    steps: int | None = None,
    settings: Mapping[str, Any] = {},
) -> Run:
    """Start or resume a run, as `swe-events run` does, and return once its log can be read.

    The run goes on in processes of its own. It is stopped when this interpreter exits.
    """
    run = Run(folder)
    if run.is_running:
        raise RunError(f"a run is already live in {folder}; stop it first, or choose another folder")
    flags = {"model.name": model, "tasks.file": tasks, "steps": steps}
    settings = {key: value for key, value in flags.items() if value is not None} | dict(settings)
    command = run._command = _Command("run", config, {"dir": run.folder}, settings)
    try:
        while command.is_running and not RunFolder(run.folder).is_live:
            time.sleep(0.1)
    except KeyboardInterrupt:
        command.stop()
        raise
    if not command.is_running:
        command.output()
    return run


def evaluate(
    model: Location | None = None,
    *,
    url: str | None = None,
    tasks: Location | None = None,
    config: Location | None = None,
    settings: Mapping[str, Any] = {},
) -> Evaluation:
    """Measure a model's folder, a name on the hub, or the model of that name at an OpenAI-compatible `url`.

    It gets all of `tasks`, or else the config's held-out tasks.
    """
    if not (model or url):
        raise RunError("there is nothing to evaluate; give a model or a url")
    return _evaluate(config, {"model": model, "url": url, "tasks": tasks}, settings)


def grade(
    tasks: Location,
    answers: Mapping[str, str] | Iterable[tuple[str, str]],
    *,
    config: Location | None = None,
    settings: Mapping[str, Any] = {},
) -> list[Grade]:
    """Grade completions, each given with its task's id, by the tasks' tests or by the configured reward."""
    loaded = load_config(Path(config) if config else None, as_overrides(settings))
    by_id = {task.id: task for task in read_tasks(Path(tasks), need_tests=loaded.tasks.runs_tests)}
    given = []
    for task_id, completion in answers.items() if isinstance(answers, Mapping) else answers:
        if task_id not in by_id:
            raise RunError(f'no task has the id "{task_id}"; ids look like "{next(iter(by_id))}"')
        given.append(Answer(by_id[task_id], completion))
    return _call(partial(grade_answers, loaded, given))


def compare(first: Location, second: Location) -> Comparison:
    """Set two runs, or their folders, side by side."""
    return _call(partial(compare_runs, Path(first), Path(second), log.info))


def _evaluate(run: Location | None, flags: Mapping[str, object], settings: Mapping[str, Any]) -> Evaluation:
    """Run `swe-events eval` in a process of its own, which gives the model's memory back when it ends."""
    command = _Command("eval", run, flags, settings)
    try:
        return Evaluation.model_validate_json(command.output())
    finally:
        command.stop()


def _call(function: Callable[[], Awaitable[Result]]) -> Result:
    """Run the function on an event loop in another thread, since this one may have a loop already."""
    try:
        with start_blocking_portal() as portal:
            return portal.call(function)
    except ExceptionGroup as errors:
        raise root_cause(errors) from None


class _Command:
    """A `swe-events` command with `--json`, running in the background."""

    def __init__(
        self, name: str, argument: Location | None, flags: Mapping[str, object], settings: Mapping[str, Any]
    ) -> None:
        options = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
        options += [f"--set={override}" for override in as_overrides(settings)]
        arguments = ["--", os.fspath(argument)] if argument else []
        command = [sys.executable, "-P", "-m", "swe_events", name, "--json", *options, *arguments]
        self._scratch = tempfile.TemporaryDirectory(prefix="swe-events-command-")
        self._output = Path(self._scratch.name, "output")
        self._errors = Path(self._scratch.name, "errors")
        self._was_stopped = False
        with self._output.open("wb") as output, self._errors.open("wb") as errors:
            # A session of its own keeps a notebook's interrupt, which is meant for one cell, from stopping a run.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, start_new_session=True
            )
        atexit.register(self.stop)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def output(self) -> bytes:
        """Wait for the command, and return what it printed. Raises `RunError` if it failed."""
        if self._process.wait() and not self._was_stopped:
            last_line = self._errors.read_text(errors="replace").strip().rpartition("\n")[2]
            raise RunError(last_line.removeprefix("error: ") or f"it ended with exit code {self._process.returncode}")
        return self._output.read_bytes()

    def stop(self) -> None:
        if self.is_running:
            self._was_stopped = True
            self._process.terminate()
            self._process.wait()
        atexit.unregister(self.stop)

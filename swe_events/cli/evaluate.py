"""The `eval` command: measure a run's weights, any other model, or a model at an address, on held-out tasks."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

import typer

from swe_events.cli.options import JsonOption, SetOption, VersionOption, flags_as_overrides
from swe_events.cli.terminal import remark, run_command, say, say_json
from swe_events.errors import RunError

if TYPE_CHECKING:
    from swe_events.config import Config
    from swe_events.run_state.evaluations import Evaluation
    from swe_events.tasks.splits import TaskSet


@dataclass(frozen=True)
class _Subject:
    """What to evaluate: `model` if there is one or a `url`, and else the run. `run` also gives the settings."""

    run: Path | None
    model: str | None
    url: str | None

    @classmethod
    def of(cls, argument: str | None, model: str | None, url: str | None) -> Self:
        """Tell a run from a model's folder, a name on the hub and an address, wherever each was given."""
        from swe_events.config.loading import CONFIG_FILE, is_hub_name

        if argument and "://" in argument:
            return cls(None, model, argument)
        if argument and not (model or Path(argument, CONFIG_FILE).exists()):
            is_model = Path(argument, "config.json").exists() or is_hub_name(argument, Path.cwd())
            argument, model = (None, argument) if is_model else (argument, None)
        if model and "://" in model and not url:
            model, url = None, model
        if not (argument or model or url):
            raise RunError("there is nothing to evaluate; give a run's folder, --model or --url")
        return cls(Path(argument) if argument else None, model, url)


def evaluate(
    run: Annotated[
        str | None, typer.Argument(metavar="[RUN]", help="A run's folder or config, a model, or an address.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A model's folder or Hugging Face name. With --url, its name there.")
    ] = None,
    url: Annotated[str | None, typer.Option(help="An OpenAI-compatible address, as http://host:port/v1.")] = None,
    samples: Annotated[int | None, typer.Option(min=1, help="Episodes for each task: the largest k of pass@k.")] = None,
    version: VersionOption = None,
    against: Annotated[int | None, typer.Option(min=0, help="Another version, to compare task by task.")] = None,
    tasks: Annotated[
        list[Path] | None, typer.Option(help="Use every task of this file, not the held-out ones. May be repeated.")
    ] = None,
    predictions: Annotated[Path | None, typer.Option(help="Write the greedy answers as SWE-bench predictions.")] = None,
    record: Annotated[bool, typer.Option("--record", help="Save the result with the run, for its dashboard.")] = False,
    every: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Evaluate and save every Nth version and the last, as they appear."),
    ] = None,
    episodes: Annotated[
        bool, typer.Option("--episodes", help="Print the episodes of a saved evaluation, and measure nothing.")
    ] = False,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Measure the held-out pass rate and pass@k of a version of a run's weights, or of any model."""
    from swe_events.config import load_config

    subject = _Subject.of(run, model, url)
    is_a_run = not (subject.model or subject.url)
    if not is_a_run and (version is not None or against is not None or record or every or episodes):
        raise RunError("--version, --against, --record, --every and --episodes are for a run's weights, not a model's")
    if every and (version is not None or against is not None or predictions):
        raise RunError("--every chooses its own versions; leave out --version, --against and --predictions")
    if (record or every) and tasks:
        raise RunError("only the held-out tasks can be recorded; leave out --tasks")
    if episodes and (every or record or tasks or predictions or against is not None):
        raise RunError("--episodes only reads; give it no other option than --version")
    flags = flags_as_overrides({"eval.samples": samples, "tasks.file": tasks})
    config = load_config(subject.run, [*flags, *(overrides or ())])
    report = _Report(config, bool(tasks), predictions, as_json)
    if episodes:
        run_command(partial(_show_episodes, config, version, as_json))
    elif every:
        run_command(partial(_record_series, config, every, as_json))
    elif is_a_run:
        run_command(partial(report.of_version, version, against, record))
    else:
        run_command(partial(report.of_model, subject))


async def _show_episodes(config: Config, version: int | None, as_json: bool) -> None:
    from swe_events.evaluation.single_episode import describe_episode
    from swe_events.run_state.eval_episodes import read_episodes
    from swe_events.store import open_store

    for task in read_episodes(open_store(config), version):
        if as_json:
            say_json(task.model_dump(mode="json"))
        else:
            say("".join(f"{describe_episode(task.prompt, episode)}\n\n" for episode in task.episodes).rstrip())


async def _record_series(config: Config, every: int, as_json: bool) -> None:
    from swe_events.evaluation.series import record_every
    from swe_events.launcher.progress import counter, describe

    async for result in record_every(config, every, counter(remark)):
        if as_json:
            say_json(result.model_dump())
        else:
            say("\n".join(describe(result)))


@dataclass(frozen=True)
class _Report:
    """Measures pass rates once, and prints them."""

    config: Config
    uses_every_task: bool
    predictions: Path | None
    as_json: bool

    async def of_model(self, subject: _Subject) -> None:
        from swe_events.evaluation import held_out
        from swe_events.files import write_text
        from swe_events.launcher.progress import counter
        from swe_events.models.hub import fetch_model
        from swe_events.rollout.agents.factory import agent_at_address, agent_with_own_engine

        tasks = self._tasks()
        name = subject.model or subject.url or ""
        if subject.url:
            opening = agent_at_address(self.config, subject.url, subject.model)
        else:
            opening = agent_with_own_engine(self.config, fetch_model(name), 0)
        async with opening as agent:
            outcomes = await held_out.sample_held_out(agent, self.config, tasks, 0, counter(remark))
        if self.predictions:
            write_text(self.predictions, held_out.as_predictions(outcomes, name))
        result = held_out.summarise(outcomes, tasks, 0)
        if self.as_json:
            say_json(result.model_dump() | {"model": name})
        else:
            say("\n".join(_lines(result, name)))

    async def of_version(self, version: int | None, against: int | None, record: bool) -> None:
        from swe_events.evaluation import held_out
        from swe_events.files import write_text
        from swe_events.launcher.progress import counter
        from swe_events.store import open_store
        from swe_events.weights.chain import read_manifest

        config = self.config
        store = open_store(config)
        tasks = self._tasks()
        chosen = read_manifest(store, version).version
        outcomes = {}
        for number in {chosen} if against is None else {chosen, read_manifest(store, against).version}:
            async with held_out.agent_at_version(config, number) as agent:
                outcomes[number] = await held_out.sample_held_out(agent, config, tasks, number, counter(remark))
        if self.predictions:
            model_name = f"{config.name or 'swe-events'}-v{chosen}"
            write_text(self.predictions, held_out.as_predictions(outcomes[chosen], model_name))
        result = held_out.summarise(outcomes[chosen], tasks, chosen)
        if record:
            held_out.record_evaluation(store, config, tasks, chosen, outcomes[chosen])
        report = result.model_dump()
        lines = _lines(result, None)
        if against is not None:
            gains = held_out.compare(outcomes[chosen], outcomes[against], tasks.held_out)
            report["against"] = held_out.summarise(outcomes[against], tasks, against).model_dump()
            report["gain"] = {k: gain.model_dump() for k, gain in gains.items()}
            lines += [
                f"pass@{k} against version {against}: {100 * gain.value:+.1f} points "
                f"(95% interval {100 * gain.low:+.1f} to {100 * gain.high:+.1f})"
                for k, gain in gains.items()
            ]
        if self.as_json:
            say_json(report)
        else:
            say("\n".join(lines))

    def _tasks(self) -> TaskSet:
        from swe_events.tasks.splits import TaskSet, all_tasks, load_tasks

        return TaskSet([], all_tasks(self.config.tasks), []) if self.uses_every_task else load_tasks(self.config.tasks)


def _lines(result: Evaluation, model: str | None) -> list[str]:
    from swe_events.launcher.progress import describe

    return describe(result, model) + [
        f"pass@{k}: {rate.value:.1%} (95% interval {rate.low:.1%} to {rate.high:.1%})"
        for k, rate in result.pass_at_k.items()
    ]

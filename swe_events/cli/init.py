"""The `init` command: write a short config for a model and a task set."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from swe_events.cli.options import ModelOption, SetOption, TasksOption, flags_as_overrides
from swe_events.cli.terminal import run_command, say
from swe_events.errors import RunError

if TYPE_CHECKING:
    from swe_events.config.loading import Settings

_USUAL_KEYS = (
    *("steps", "model.name", "sampling.group_size", "sampling.max_new_tokens"),
    *("trainer.objective", "trainer.batch_groups", "trainer.learning_rate", "eval.samples"),
)
_AGENT_KEYS = ("agent.tools", "agent.max_turns")


def init(
    model: ModelOption = None,
    tasks: TasksOption = None,
    reward: Annotated[str | None, typer.Option(metavar="MODULE:FUNCTION", help="Your reward function.")] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The new file.")] = Path("config.toml"),
    overrides: SetOption = None,
) -> None:
    """Check a model, its tasks and their reward, and write a short config that trains on them."""

    async def main() -> None:
        from swe_events.config.loading import read_settings, to_config, to_settings
        from swe_events.files import write_text
        from swe_events.models.hub import check_model
        from swe_events.rollout.grading.own_reward import import_reward
        from swe_events.tasks.splits import load_tasks

        if output.exists():
            raise RunError(f"{output} already exists; remove it, or choose another -o")
        flags = flags_as_overrides({"model.name": model, "tasks.file": tasks, "tasks.reward": reward})
        given = read_settings(None, [*flags, *(overrides or ())])
        config = to_config(given, output.parent)
        for task_set in config.tasks.each_set():
            if task_set.reward:
                import_reward(task_set)
        loaded = load_tasks(config.tasks)
        check_model(config.model.name)
        has_agent = any(task.repository for task in loaded.train)
        everything = to_settings(config)
        usual = {key: everything[key] for key in (*_USUAL_KEYS, *(_AGENT_KEYS if has_agent else ()))}
        write_text(output, _as_toml(usual | given, output.parent.resolve()))
        say(f"Wrote {output}, for {len(loaded.train)} training tasks and {len(loaded.held_out)} held out. Train with:")
        say(f"swe-events run {shlex.quote(str(output))} --dir runs/first")

    run_command(main)


def _as_toml(settings: Settings, folder: Path) -> str:
    """The settings that have a value. Paths below the working directory are made relative to the config's folder."""
    import tomli_w

    from swe_events.config.loading import nest

    def portable(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: portable(item) for key, item in value.items() if item not in (None, [])}
        if isinstance(value, list):
            return [portable(item) for item in value]
        is_near = isinstance(value, str) and Path(value).is_relative_to(Path.cwd().resolve())
        return os.path.relpath(value, folder) if is_near else value

    written = portable(settings)
    if written.get("tasks.import_path") == ".":  # That is the default.
        del written["tasks.import_path"]
    return f"# docs/configuration.md describes these keys, and all the others.\n{tomli_w.dumps(nest(written))}"

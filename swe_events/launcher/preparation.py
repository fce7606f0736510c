"""The optional stages of `run` before RL: make tasks from projects, then warm-start the model by SFT.

Each stage writes its output atomically, so a stage is done exactly when its output exists.
"""

from pathlib import Path

import anyio

from swe_events.config import Config
from swe_events.config.loading import to_toml
from swe_events.errors import RunError
from swe_events.files import write_text
from swe_events.launcher import launches
from swe_events.runs.child_process import ChildProcess
from swe_events.runs.downloads import Say
from swe_events.runs.folder import RunFolder
from swe_events.store import open_store
from swe_events.weights.chain import latest_version

_ERROR_PREFIX = "error: "


def needs_tasks(config: Config) -> bool:
    """Whether the config asks for tasks to be made, and the task file does not exist yet."""
    return bool(config.make.projects and config.tasks.file and not config.tasks.file.exists())


def needs_warm_start(config: Config) -> bool:
    """Whether the config asks for SFT, and the warm-started model does not exist yet."""
    return bool(config.sft.steps) and not Path(config.initial_model, "config.json").exists()


async def prepare(config: Config, folder: RunFolder, say: Say) -> None:
    """Run the stages that are not done yet."""
    if latest_version(open_store(config)) is not None:  # The store now holds the warm-started model, as version 0.
        if needs_tasks(config):
            raise RunError(f"this run has begun, but {config.tasks.file} is missing; restore it, or start a new run")
        return
    if needs_tasks(config) or needs_warm_start(config):
        folder.save_config(config)
    if needs_tasks(config):
        from swe_events.task_making.maker import make_task_file

        assert config.tasks.file
        say(f"Making tasks from {len(config.make.projects)} projects")
        await make_task_file(config.make.projects, config.tasks.file, config, say)
    if needs_warm_start(config):
        say(f"Warm-starting {config.model.name}")
        await _warm_start(config, folder, say)


async def _warm_start(config: Config, folder: RunFolder, say: Say) -> None:
    """Run `swe-events sft` on the trainer's devices, and show what it prints."""
    source = config.sft.file or config.tasks.file
    if source is None:
        raise RunError("sft.steps is set, but there is nothing to warm-start on; set sft.file or tasks.file")
    config_file = folder.scratch / "sft.toml"
    write_text(config_file, to_toml(config, folder.scratch))
    launch = launches.sft(config, config_file, source)
    log = folder.path / "logs" / launch.log
    log_start = log.stat().st_size if log.exists() else 0
    child = ChildProcess(launch.name, launch.command, log, launch.environment)
    cause = f"see {log}"
    try:
        with log.open(errors="replace") as output:
            output.seek(log_start)
            unfinished = ""
            while True:
                has_ended = child.exit_code is not None
                *lines, unfinished = (unfinished + output.read() + "\n" * has_ended).split("\n")
                for line in lines:
                    if line.startswith(_ERROR_PREFIX):
                        cause = line.removeprefix(_ERROR_PREFIX)
                    elif line:
                        say(f"  {line}")
                if has_ended:
                    break
                await anyio.sleep(0.5)
    finally:
        await child.stop(config.trainer.stop_grace_s)
    if child.exit_code:
        raise RunError(f"the warm start stopped with exit code {child.exit_code}: {cause}")

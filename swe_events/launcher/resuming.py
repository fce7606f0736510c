"""What `run` does for a run that has begun: find a model to start its engines on, and repair what no service can."""

import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import anyio
import anyio.to_thread
import huggingface_hub

from swe_events.bus import Bus
from swe_events.config import Config
from swe_events.errors import RunError, one_line, printable
from swe_events.events import Incident
from swe_events.launcher.launches import COMMAND
from swe_events.models.hub import weight_files
from swe_events.runs.downloads import Say
from swe_events.runs.folder import RunFolder
from swe_events.store import Store
from swe_events.weights.chain import path_to, read_manifest, write_companion_files, write_version
from swe_events.weights.damage import is_damage


async def model_for_resume(config: Config, store: Store, folder: RunFolder, say: Say) -> Path:
    """A model folder for the engines to start on. It comes from the store unless this machine still has the original.

    No service can work around damage to what this reads, so it is repaired first.
    """
    try:
        return await anyio.to_thread.run_sync(_model_folder, config, store, folder, abandon_on_cancel=True)
    except RunError as error:
        if not is_damage(error):
            raise
        await _repair(folder, one_line(error), say)
    return await anyio.to_thread.run_sync(_model_folder, config, store, folder, abandon_on_cancel=True)


async def repair_once_the_trainer_is_done(
    bus: Bus, folder: RunFolder, is_done: Callable[[], bool], repairing: anyio.Lock, say: Say
) -> None:
    """Run until cancelled. A trainer gets the engines past damage only while it runs, so afterwards this does.

    It holds `repairing` during a repair, which may go on after the engines have what they need.
    """
    while not is_done():
        await anyio.sleep(1)
    while True:
        async with bus.read("incidents", from_end=True) as reader:
            async for record in reader.follow():
                if isinstance(record.event, Incident) and record.event.is_about_unreadable_weights:
                    async with repairing:
                        await _repair(folder, record.event.detail, say)
                    break


async def _repair(folder: RunFolder, problem: str, say: Say) -> None:
    """Run `swe-events store repair`, in a process of its own, which gives the model's memory back."""
    say(f"The store is damaged ({printable(problem)}); repairing it from the log")
    command = [*COMMAND, "store", "repair", str(folder.path)]
    repair = await anyio.run_process(command, check=False, stdin=subprocess.DEVNULL)
    if repair.returncode:
        raise RunError(repair.stderr.decode(errors="replace").strip().rpartition("\n")[2].removeprefix("error: "))
    say(repair.stdout.decode(errors="replace").strip())


def _model_folder(config: Config, store: Store, folder: RunFolder) -> Path:
    stored = folder.scratch / "stored-model"
    stored.mkdir(parents=True, exist_ok=True)
    write_companion_files(store, stored)
    if original := _on_this_machine(config.initial_model):
        return original
    newest_snapshot = path_to(store, read_manifest(store).version)[0]
    write_version(store, newest_snapshot.manifest.version, stored)
    return stored


def _on_this_machine(name: str) -> Path | None:
    """The model's folder, if it has its weights, without asking the hub."""
    config_file: object = Path(name, "config.json")
    with suppress(RunError, ValueError):
        if not Path(name).is_dir():
            config_file = huggingface_hub.try_to_load_from_cache(name, "config.json")
        if isinstance(config_file, str | Path) and Path(config_file).exists():
            weight_files(Path(config_file).parent)
            return Path(config_file).parent
    return None

"""Checking a run's store and repairing it, in this process or on the ranks that trained the run."""

import os
from collections.abc import Sequence

import anyio.to_thread

from swe_events.bus import join_run, watch_run
from swe_events.config import Config
from swe_events.errors import RunError
from swe_events.events import Incident
from swe_events.launcher.replay_ranks import lines_from_ranks
from swe_events.runs.downloads import Say
from swe_events.runs.history import History
from swe_events.runs.store_check import Damage, find_damage


async def check_store(config: Config) -> list[Damage]:
    """All the damage in the store. `config` must name a broker that is running."""
    async with watch_run(config) as bus:
        history = await History.read(bus)
    removes_old_weights = config.store.replay_horizon_steps is not None
    return await anyio.to_thread.run_sync(find_damage, bus.store, history, removes_old_weights, abandon_on_cancel=True)


async def repair_store(config: Config, arguments: Sequence[str], say: Say) -> list[Damage]:
    """Rebuild whatever is damaged, and return what that was. `arguments` name the run to `swe-events store repair`."""
    from swe_events.trainer.replay.repair import repair

    if int(os.environ.get("RANK", 0)):
        await repair(config, [], lambda _: None)
        return []
    damages = await check_store(config)
    if not damages:
        return []
    if config.devices.trainer and "LOCAL_RANK" not in os.environ:
        async for line in lines_from_ranks(config, ["store", "repair", *arguments]):
            say(line.decode(errors="replace"))
        return damages
    say(f"Taking recorded steps again, up to step {damages[-1].step}, to rebuild {len(damages)} damaged things")
    await repair(config, damages, lambda damage: say(f"Rebuilt {damage.name}"))
    if left := await check_store(config):
        raise RunError(f"{left[0].name} is still damaged: {left[0].problem}")
    async with join_run(config, "repair") as bus:
        details = (f"Rebuilt {damage.name}: {damage.problem}" for damage in damages)
        await bus.publish(
            *(Incident(run_id=bus.run_id, service="run", kind="repaired", detail=each) for each in details)
        )
    return damages

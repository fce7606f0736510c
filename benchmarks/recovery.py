"""What a checkpoint to disk and peer costs, and how soon two ranks step again after one is killed and wiped."""

import argparse
import shutil
import statistics
import tempfile
import time
from datetime import datetime
from pathlib import Path

import anyio

from benchmarks.made_up import made_up_group
from swe_events.bus import Bus, join_run
from swe_events.config import load_config
from swe_events.logs import silence_logs
from swe_events.runs.broker import start_broker
from tests.harness import eventually
from tests.ranks import checkpoint_lines, launch_on, log_lines, rank_process, started

STEPS, RANKS = 4, 2
SETTINGS = ["trainer.batch_groups=1", "trainer.max_staleness=9", "trainer.checkpoint_share=1", "trainer.threads=1"]


async def deliver(bus: Bus, group: int) -> None:
    await bus.publish(*made_up_group(bus.run_id, group, [0.0, 1.0], tokens=64, vocabulary=1000, kept=8))


async def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        async with start_broker(folder, None, print) as broker:
            places = [f"kafka.bootstrap_servers={broker.address}", f"store.url={folder}/store"]
            config = load_config(None, [*SETTINGS, *places, *overrides])
            launch, log, costs = launch_on(RANKS, config, folder), folder / "first.log", []
            async with join_run(config, "benchmark") as bus:
                with started(launch, log) as torchrun:
                    # Each batch comes only after the last checkpoint, so no step hides any of its cost.
                    for step in range(1, STEPS + 1):
                        await deliver(bus, step - 1)
                        await eventually(lambda step=step: len(checkpoint_lines(log, step)) == RANKS, 600)
                        costs.append(
                            max((e["copy_s"] + e["background_s"], e["copy_s"]) for e in checkpoint_lines(log, step))
                        )
                    size = sum(each.stat().st_size for each in folder.glob("checkpoints/*/rank-1/*/*/*"))
                    rank_process(torchrun, 1).kill()
                shutil.rmtree(next(folder.glob("checkpoints/*/rank-1")))
                await deliver(bus, STEPS)
                log, launched = folder / "second.log", time.time()
                with started(launch, log):
                    [step] = await eventually(lambda: log_lines(log, "step"), 600)
                joined, resumed = log_lines(log, "ranks joined")[-1], log_lines(log, "took over")[0]
    whole, copy = (statistics.median(each) for each in zip(*costs, strict=True))
    print(
        f"A checkpoint of {size / 1e9:.2f} GB: {whole:.2f} s, or {whole / 60:.1%} of a minute; copied in {copy:.2f} s"
    )
    print("  each, in all:", ", ".join(f"{each:.2f}" for each, _ in costs))
    up, loaded, stepped = (datetime.fromisoformat(each["timestamp"]).timestamp() for each in (joined, resumed, step))
    print(f"Killed after step {STEPS}, resumed after step {resumed['checkpoint']}")
    print(f"Process start-up {up - launched:.1f} s; step {step['step']} was published {stepped - up:.1f} s after that")
    print(f"  of which loading {loaded - up:.1f} s, and the step's passes and update {step['train_s']:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    silence_logs()
    anyio.run(main, parser.parse_args().set)

"""A run on a scaled clock, whose episodes take from a minute to six hours: how busy its trainer is, and what it trains.

The broker, feeder, workers' loop, journals and trainer are the real ones. An episode only waits between scripted turns,
and a step is padded to five minutes. "Before" is release 0.1.0's rule: a group is sampled whole, and dropped if stale.
"""

import argparse
import math
import random
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import anyio
import numpy as np

from swe_events.bus import Bus, join_run
from swe_events.config import Config, load_config
from swe_events.consumers import trainer
from swe_events.events import BatchChosen, Dropped, Sampling, Verdict, VersionPublished, VersionSpan
from swe_events.logs import silence_logs
from swe_events.models.tokenizer import Tokenizer
from swe_events.producers import feeder
from swe_events.rollout.agents.agent import Agent
from swe_events.rollout.agents.multi_turn import MultiTurnAgent
from swe_events.rollout.grading.score import Score
from swe_events.rollout.proxy.chat import Chat, ChatMessage
from swe_events.rollout.worker import run_worker
from swe_events.runs.broker import start_broker
from swe_events.service.draining import Drain
from swe_events.tasks.scheduler import episode_samplings
from swe_events.trainer.rank import TrainerRank
from tests.harness import running
from tests.scripted import ScriptedEnginePool
from tests.talker import make_talker
from tests.tiny import write_tasks

STEP_S, SHORTEST_S, LONGEST_S, TURN_S = 300, 60, 6 * 3600, 1200
BATCH_GROUPS, GROUP_SIZE, WORKERS = 2, 4, 2
ARMS = {"Before": [], "Defaults": [], "`open_groups = 96`": ["trainer.open_groups=96"]}


def length_s(sampling: Sampling) -> float:
    """Log-uniform, so that the longest tenth of the episodes take almost half of the time."""
    return SHORTEST_S * (LONGEST_S / SHORTEST_S) ** random.Random(sampling.seed).random()


class Engine(ScriptedEnginePool):
    """Its tokens are from the newest published version."""

    version = 0

    async def generate(self, *arguments):
        [generation] = await super().generate(*arguments)
        span = VersionSpan(version=self.version, start=0, end=len(generation.token_ids))
        return [replace(generation, versions=[span], experts=None)]

    async def follow(self, bus: Bus) -> None:
        async with bus.read("weights", wait_ms=10) as reader:
            async for record in reader.follow():
                assert isinstance(record.event, VersionPublished)
                self.version = record.event.version


@dataclass(frozen=True)
class Waiter(MultiTurnAgent):
    speed: float

    async def work(self, task, session):
        seconds = length_s(session.sampling)
        turns = math.ceil(seconds / TURN_S)
        messages = []
        for _ in range(turns):
            messages = [*messages, ChatMessage("user", "Go on.")]
            messages = [*messages, (await session.reply(Chat(messages))).message]
            await anyio.sleep(seconds / turns / self.speed)
        return "", Score.of(Verdict(passed=session.sampling.seed % 2 == 0))


@dataclass(frozen=True)
class WholeGroups(Agent):
    """Hides that an agent has many turns, so that the worker and the trainer treat its groups as they once did."""

    inner: Waiter

    async def rollout(self, *arguments):
        return await self.inner.rollout(*arguments)


async def measure(name: str, config: Config, speed: float, hours: float) -> None:
    engine = Engine(Tokenizer(Path(config.model.name)), otherwise="a")
    waiter = Waiter(engine, None, config, speed)
    agent = WholeGroups(engine, waiter) if name == "Before" else waiter
    spans = []
    train = TrainerRank.train

    def padded(*arguments):
        started = time.monotonic()
        result = train(*arguments)
        time.sleep(max(0, started + STEP_S / speed - time.monotonic()))
        spans.append((started, time.monotonic()))
        return result

    async def work() -> None:
        async with join_run(config, "rollout") as bus:
            await run_worker(agent, bus, config, Drain())

    async with join_run(config, "benchmark") as bus, running(engine.follow, bus):
        with patch.object(TrainerRank, "train", padded):
            async with anyio.create_task_group() as services:
                for _ in range(WORKERS):
                    services.start_soon(work)
                await anyio.sleep(8)  # For the workers to share out the partitions.
                services.start_soon(trainer.serve, config)
                services.start_soon(feeder.serve, config)
                while not await bus.history("tasks"):
                    await anyio.sleep(0.2)
                started = time.monotonic()
                await anyio.sleep(hours * 3600 / speed)
                ended = time.monotonic()
                services.cancel_scope.cancel()
        assignments = await bus.history("tasks")
        decisions = await bus.history("decisions")

    # Leave out the first six hours, in which no long episode can have ended.
    start = started + LONGEST_S / speed
    busy = sum(max(0, min(last, ended) - max(first, start)) for first, last in spans) / (ended - start)
    trained = {group for each in decisions if isinstance(each, BatchChosen) for group in each.groups}
    dropped = {each.group for each in decisions if isinstance(each, Dropped)}
    # Count the groups that were released early enough to have ended.
    cutoff = min(each.time for each in assignments).timestamp() + (hours - 7) * 3600 / speed
    lengths = {
        each.group: list(map(length_s, episode_samplings(each.sampling, GROUP_SIZE)))
        for each in assignments
        if each.time.timestamp() < cutoff
    }
    sampled = np.concatenate(list(lengths.values()))
    kept = np.concatenate([[], *(lengths[group] for group in trained & lengths.keys())])
    cells = [f"{busy:.0%}", f"{len(lengths)}", f"{len(dropped & lengths.keys())}"]
    cells += [f"{kept.mean() / 60:.0f} of {sampled.mean() / 60:.0f} min"]
    cells += [f"{(kept > 3 * 3600).mean():.1%} of {(sampled > 3 * 3600).mean():.1%}"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


async def main(folder: Path, speed: float, hours: float) -> None:
    model = make_talker(folder / "model", [["a"]])
    tasks = write_tasks(folder / "tasks.jsonl")
    print(
        "| Rule | Trainer busy | Groups | Dropped | Mean length, trained of sampled | Over 3 hours |\n|---"
        + "|--:" * 5
        + "|"
    )
    async with start_broker(folder / "broker", None, lambda _: None) as broker:
        for number, (name, own) in enumerate(ARMS.items()):
            settings = [f"model.name={model}", f"tasks.file={tasks}", "model.device=cpu", "steps=100000", *own]
            settings += [f"kafka.bootstrap_servers={broker.address}", f"name=arm-{number}", "tasks.rest_after=0"]
            settings += [f"store.url={folder}/store-{number}", f"trainer.local_dir={folder}/disk-{number}"]
            settings += [
                f"trainer.batch_groups={BATCH_GROUPS}",
                f"sampling.group_size={GROUP_SIZE}",
                "trainer.threads=1",
            ]
            settings += [f"trainer.straggler_wait_s={300 / speed}", f"trainer.group_timeout_s={3600 / speed}"]
            settings += ["rollout.concurrent_groups=200"]
            await measure(name, load_config(None, settings), speed, hours)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed", type=float, default=500, help="simulated seconds in a real one")
    parser.add_argument("--hours", type=float, default=16)
    given = parser.parse_args()
    silence_logs()
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, Path(scratch), given.speed, given.hours)

"""A live run to send faults into: `swe-events run`, and beside it two engines and a second worker."""

import json
import random
import re
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import psutil

from swe_events.launcher.launches import COMMAND
from swe_events.runs.child_process import ChildProcess, free_ports
from swe_events.runs.folder import RunFolder
from tests.link import Link
from tests.tiny import prompt

ROLES = ("broker", "trainer", "feeder", "rollout", "controller", "engine-0", "engine-1", "second-worker")
GROUPS, GROUP_SIZE = 2, 4
DIVERGENCE_TRIGGER = "CHAOS_DIVERGENCE_TRIGGER"
_PATIENCE_S = 240
_HARNESS = json.dumps(["python", "-S", str(Path(__file__).with_name("harness.py")), "{prompt}"])
_SETTINGS = [
    f'agent.harnesses=[{{name = "one turn", weight = 2}}, {{name = "three turns", command = {_HARNESS}}}]',
    *(f"trainer.batch_groups={GROUPS}", f"sampling.group_size={GROUP_SIZE}", "eval.samples=0", "model.device=cpu"),
    *("trainer.learning_rate=3e-5", "trainer.threads=1", "trainer.checkpoint_every_s=20", "trainer.buffer_batches=2"),
    *("trainer.incomplete_timeout_s=10", "trainer.straggler_wait_s=5", "weights.snapshot_every=20"),
    *("kafka.session_timeout_s=3", "kafka.task_partitions=4", "engine.probe_timeout_s=2", "engine.max_pause_s=3"),
    "trainer.on_divergence=skip_batch",
]


class Stalled(Exception):
    pass


def write_tasks(path: Path) -> Path:
    """No policy can pass them all, so the weights never come to rest."""
    noise = random.Random(0)
    tests = ([{"call": "f(7)", "expect": noise.choice([7, 1, 3])}] for _ in range(300))
    tasks = ({"id": f"task-{n}", "prompt": prompt("f", "ab"), "tests": each} for n, each in enumerate(tests))
    path.write_text("".join(json.dumps(task | {"max_new_tokens": 4}) + "\n" for task in tasks))
    return path


class Stage:
    def __init__(self, folder: Path, logs: Path, settings: list[str], link: Link | None, env: dict[str, str]) -> None:
        """With a `link`, the store is behind it."""
        self.folder, self.link, self._logs, self._env = RunFolder(folder), link, logs, env
        self._ports = free_ports(2)
        self.divergence_trigger = Path(env[DIVERGENCE_TRIGGER])
        self.engine_urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        self._settings = [f"--set={each}" for each in (*_SETTINGS, *settings)]
        self._others: dict[str, ChildProcess] = {}
        self._arguments: dict[str, tuple[str, ...]] = {}
        self._run: ChildProcess

    async def start(self, steps: int) -> None:
        for number, port in enumerate(self._ports):
            if (name := f"engine-{number}") not in self._others:
                options = [f"--set=engine.port={port}", "--set=engine.threads=1"]
                self._others[name] = self._child(name, "engine", *self._settings, *options)
        urls = f"--set=engine.urls={json.dumps(self.engine_urls)}"
        self.folder.live_config_file.unlink(missing_ok=True)
        self._run = self._child("run", "run", "--dir", str(self.folder.path), f"--steps={steps}", *self._settings, urls)
        await self._until(self.folder.live_config_file.exists)
        self._others["second-worker"] = self._child("second-worker", "rollout", str(self.folder.path))

    @property
    def step(self) -> int:
        return max(map(int, re.findall(r"^ *(\d+)/\d+ ", self.output, re.MULTILINE)), default=0)

    @property
    def output(self) -> str:
        return (self._logs / "run.log").read_text()

    def find(self, role: str) -> psutil.Process | None:
        """None while it is between lives."""
        with suppress(psutil.Error):
            if child := self._others.get(role):
                return psutil.Process(child.pid) if child.exit_code is None else None
            word = "kafka.Kafka" if role == "broker" else role
            return next((each for each in psutil.Process(self._run.pid).children() if word in each.cmdline()), None)
        return None

    async def next_step(self) -> None:
        step = self.step
        await self._until(lambda: self.step > step)

    async def kill_the_run(self) -> None:
        """Its next broker has another address, so the second worker goes too."""
        for child in (self._others.pop("second-worker"), self._run):
            await child.stop(0)
        await anyio.sleep(1)

    async def finish(self) -> None:
        await self._until(lambda: self._run.exit_code == 0)

    async def revive(self) -> None:
        """As a cluster would, whatever the exit code."""
        while True:
            for name, child in self._others.items():
                if child.exit_code is not None and self.folder.is_live:
                    self._others[name] = self._child(name, *self._arguments[name])
            if (self._run.exit_code or 0) > 0 and self._run.exit_code != 128 + signal.SIGTERM:
                raise Stalled(f"the run stopped; its last words:\n{self.output[-1500:]}")
            await anyio.sleep(0.5)

    async def stop(self) -> None:
        for child in (*self._others.values(), self._run):
            await child.stop(0)

    async def _until(self, condition) -> None:
        with anyio.move_on_after(_PATIENCE_S):
            while not condition():
                if self._run.exit_code is not None and not condition():
                    break
                await anyio.sleep(0.1)
            else:
                return
        raise Stalled(f"the run stopped or stalled; its last words:\n{self.output[-1500:]}")

    def _child(self, name: str, *arguments: str) -> ChildProcess:
        self._arguments[name] = arguments
        return ChildProcess(name, [*COMMAND, *arguments], self._logs / f"{name}.log", self._env)


@asynccontextmanager
async def staged(stage: Stage, steps: int) -> AsyncIterator[Stage]:
    try:
        await stage.start(steps)
        async with anyio.create_task_group() as keepers:
            keepers.start_soon(stage.revive)
            yield stage
            keepers.cancel_scope.cancel()
    finally:
        await stage.stop()

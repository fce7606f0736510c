"""Sends seeded faults into live runs, and checks each run afterwards. It needs bubblewrap, for a disk it can fill."""

import argparse
import itertools
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import anyio

from benchmarks.chaos.checks import violations
from benchmarks.chaos.faults import DISK_BYTES, deck
from benchmarks.chaos.stage import DIVERGENCE_TRIGGER, Stage, staged, write_tasks
from swe_events.config import load_config
from swe_events.logs import silence_logs
from swe_events.store import open_store
from swe_events.weights.chain import latest_version
from tests.link import Link
from tests.seaweed import BUCKET, s3_server
from tests.tiny import make_model

_ENDLESS, _LAST_STEPS = 10**6, 8
_DIVERGING = f"""
import os, sys
if "trainer" in sys.orig_argv:
    from swe_events.trainer.learner import Learner

    def find_divergence(learner, settings, real=Learner.find_divergence):
        if os.path.exists(trigger := os.environ["{DIVERGENCE_TRIGGER}"]):
            os.unlink(trigger)
            learner.before_update()
            for master in learner.masters.values():
                master.data.mul_(1e30)
            learner.round_masters()
        return real(learner, settings)

    Learner.find_divergence = find_divergence
"""
_NO_DEDUPLICATION = """
from swe_events.trainer.batching.buffer import Buffer
Buffer.has_use_for = lambda *_: True
"""


async def torment(stage: Stage, dice: random.Random, count: int, only: list[str], dealt: Counter[str]) -> int:
    """Faults come in bursts that overlap, and the run must take a step after each. Returns its length."""
    faults = (each for each in deck(dice, bool(stage.link)) if not only or each[0] in only)
    faults = itertools.islice(faults, count)
    await stage.next_step()
    while burst := list(itertools.islice(faults, dice.randint(1, 8))):
        print(f"  step {stage.step}: {', '.join(name for name, _ in burst)}", flush=True)
        with anyio.fail_after(300):
            async with anyio.create_task_group() as dealing:
                for name, fault in burst:
                    dealing.start_soon(fault, stage, random.Random(dice.random()))
                    dealt[name] += 1
                    await anyio.sleep(dice.uniform(0, 1))
        await stage.next_step()
    await stage.kill_the_run()
    steps = latest_version(open_store(load_config(stage.folder.path))) + _LAST_STEPS
    await stage.start(steps)
    await stage.finish()
    return steps


async def main(given: argparse.Namespace) -> bool:
    disk, dealt, started, passed = given.folder / "disk", Counter[str](), time.monotonic(), True
    model, tasks = make_model(given.folder / "model"), write_tasks(given.folder / "tasks.jsonl")
    (model / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    (given.folder / "sitecustomize.py").write_text(_DIVERGING + _NO_DEDUPLICATION * given.without_deduplication)
    search_path = os.pathsep.join(filter(None, [str(given.folder), os.environ.get("PYTHONPATH")]))
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": search_path, DIVERGENCE_TRIGGER: str(given.folder / "diverge")}
    for number in range(given.runs):
        settings, link = [f"model.name={model}", f"tasks.file={tasks}", f"seed={given.seed + number}"], None
        count, logs = len(range(number, given.faults, given.runs)), given.folder / f"logs-{number}"
        divergences_before = dealt["divergence"]
        with ExitStack() as services:
            if number % 2 == 0:
                link = services.enter_context(closing(Link(services.enter_context(s3_server()))))
                settings += [f"store.url=s3://{BUCKET}/chaos", f"store.endpoint_url={link.url}"]
            print(f"Run {number}: {count} faults, with the store {'on S3' if link else 'on its disk'}", flush=True)
            try:
                async with staged(Stage(disk / "run", logs, settings, link, environment), _ENDLESS) as stage:
                    steps = await torment(stage, random.Random(f"{given.seed}/{number}"), count, given.only, dealt)
                    async for violation in violations(stage, steps, dealt["divergence"] > divergences_before):
                        print(f"  FAILED: {violation}")
                        passed = False
            finally:
                shutil.copytree(disk / "run" / "logs", logs, dirs_exist_ok=True)
                shutil.rmtree(disk / "run")
    print(f"{dealt.total()} faults in {time.monotonic() - started:.0f} s: {dict(sorted(dealt.items()))}")
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--runs", type=int, default=2, help="that share the faults; every other one has an S3 store")
    parser.add_argument("--seed", type=int, default=0, help="decides the faults, their order and their lengths")
    parser.add_argument("--only", action="append", default=[], metavar="FAULT", help='such as "kill -9 trainer"')
    parser.add_argument("--without-deduplication", action="store_true", help="to see the checks fail")
    parser.add_argument("--folder", type=Path, help="keeps the logs; by default, a new temporary one")
    given = parser.parse_args()
    given.folder = (given.folder or Path(tempfile.mkdtemp(prefix="swe-events-chaos-"))).resolve()
    if not (given.folder / "disk").is_mount():
        (given.folder / "disk").mkdir(parents=True, exist_ok=True)
        small_disk = ["--size", str(DISK_BYTES), "--tmpfs", str(given.folder / "disk")]
        again = [sys.executable, "-m", "benchmarks.chaos", *sys.argv[1:], f"--folder={given.folder}"]
        os.execvp("bwrap", ["bwrap", "--die-with-parent", "--dev-bind", "/", "/", *small_disk, *again])
    if shutil.disk_usage(given.folder / "disk").total > DISK_BYTES:
        sys.exit(f"{given.folder / 'disk'} is a mounted disk of over {DISK_BYTES >> 20} MiB; choose another --folder")
    print(f"Logs in {given.folder}")
    silence_logs()
    sys.exit(not anyio.run(main, given))

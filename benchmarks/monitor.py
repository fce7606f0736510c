"""How soon the dashboard is usable on a long made-up log, how fast it searches, and the monitor's memory.

uv run python -m benchmarks.monitor --dir runs/long    # the logs are written once, and kept there
"""

import argparse
import random
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import anyio
import anyio.to_thread
import httpx
import psutil

from benchmarks.made_up import made_up_group
from benchmarks.rig import memory_mb
from swe_events.bus import join_run
from swe_events.config import Config, load_config
from swe_events.config.loading import to_toml
from swe_events.events import Costs, Trajectory
from swe_events.runs.broker import start_broker
from swe_events.runs.child_process import free_ports
from tests.browser import open_page
from tests.harness import COMMAND
from tests.long_episodes import make_segment
from tests.story import Story

GROUPS, SIZE, WORDS, TASKS = 8, 8, 20_000, 5000
SEARCHES = {
    "none": {},
    "by reward": {"sort": "reward", "order": "asc"},
    "a task, by length": {"task": "task-4217", "sort": "tokens"},
    "set, ending and reward, by task": {
        "task_set": "a",
        "finish_reason": "length",
        "max_reward": 0.5,
        "sort": "task_id",
    },
    "a rule that none broke": {"rule": "none"},
    "a rare word": {"text": "word19999"},
    "a word in all, by reward": {"text": "return", "sort": "reward"},
}
# Playwright's own wait looks only every half second, after its first few tries.
WAIT_UNTIL_SHOWN = """async (selector) => {
    const deadline = performance.now() + 30_000;
    while (!document.querySelector(selector)) {
        if (performance.now() > deadline) throw new Error(`${selector} was not shown within 30 s`);
        await new Promise(requestAnimationFrame);
    }
    await new Promise(requestAnimationFrame);
}"""


def in_segments(trajectory: Trajectory, count: int) -> Trajectory:
    """Cut a trajectory into segments that each repeat the one before, as under a harness that rewrites its context."""
    if count == 1:
        return trajectory
    tokens = trajectory.segments[0].token_ids
    ends = [max(1, len(tokens) * number // count) for number in range(count + 1)]
    segments = [make_segment(tokens[:end], [0] * start + [1] * (end - start)) for start, end in pairwise(ends)]
    return trajectory.model_copy(update={"segments": segments, "schema_version": 2})


async def write_log(config: Config, episodes: int, tokens: int, segments: int) -> None:
    """Episodes share their tokens, and differ in everything that is searched. They have no keep-sets."""
    rng = random.Random(0)
    async with join_run(config, "trainer") as bus:
        story = Story(bus.run_id, groups=GROUPS, size=SIZE)
        events = made_up_group(bus.run_id, 0, [0] * SIZE, tokens, 50_000, 4)
        templates = [in_segments(event, segments) for event in events if isinstance(event, Trajectory)]
        await bus.publish(*story.start(steps := -(-episodes // (GROUPS * SIZE))))
        for _ in range(steps):
            batch = [variant(template, group, rng) for group in story.batch().groups for template in templates]
            await bus.publish(*batch, *story.take(reward=rng.random()))


def variant(template: Trajectory, group: int, rng: random.Random) -> Trajectory:
    words = " ".join(f"word{rng.randrange(WORDS)}" for _ in range(12))
    task = {"task_id": f"task-{group % TASKS}", "task_set": "ab"[group % 2]}
    outcome = {"reward": rng.random(), "completion": f"return {words}", "finish_reason": rng.choice(["stop", "length"])}
    place = {"id": f"{group}-a-{template.index}", "group": group, "costs": Costs(sampled_tokens=rng.randrange(1, 9999))}
    return template.model_copy(update=task | outcome | place)


@contextmanager
def monitor_of(config_file: Path) -> Iterator[tuple[str, psutil.Popen]]:
    command = [*COMMAND, "monitor", str(config_file), f"--set=monitor.port={free_ports(1)[0]}"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as monitor:
        try:
            yield monitor.stdout.readline().split()[-1], monitor
        finally:
            monitor.terminate()


def first_start(config_file: Path) -> str:
    started = time.monotonic()
    with monitor_of(config_file) as (url, monitor):
        while not (run := httpx.get(f"{url}/api/overview", timeout=600).json()["run"]) or not run["ledger"]:
            time.sleep(1)
        peak_mb = memory_mb(monitor.pid, "VmHWM")
    return (
        f"{run['ledger']['produced']:,} episodes indexed in {time.monotonic() - started:.0f} s; peak {peak_mb:.0f} MB"
    )


def later_start(config_file: Path) -> str:
    """Times count from the start of the monitor's process. The browser is open already."""
    with open_page() as page:
        started, times = time.monotonic(), {}
        with monitor_of(config_file) as (url, monitor):
            page.goto(url)
            page.evaluate(WAIT_UNTIL_SHOWN, "#reward canvas")
            times["curves"] = time.monotonic() - started
            page.locator("#reward .u-over").click()
            page.evaluate(WAIT_UNTIL_SHOWN, "[data-episode]")
            times["a step"] = time.monotonic() - started
            page.locator("[data-episode]").first.click()
            page.evaluate(WAIT_UNTIL_SHOWN, ".token.sampled")
            times["a token"] = time.monotonic() - started
            for name, search in SEARCHES.items():
                times[name] = httpx.get(f"{url}/api/search", params=search).raise_for_status().elapsed.total_seconds()
            peak_mb = memory_mb(monitor.pid, "VmHWM")
    return ", ".join(f"{name} {took:.2f} s" for name, took in times.items()) + f"; peak {peak_mb:.0f} MB"


async def main(folder: Path, sizes: list[int], tokens: int, segments: int, keeps_index: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    async with start_broker(folder, None, print) as broker:
        for episodes in sizes:
            own = folder / str(episodes)
            settings = [f"store.url={own / 'store'}", f"monitor.index_dir={own / 'index'}"]
            config = load_config(None, [*settings, f"kafka.bootstrap_servers={broker.address}"])
            if not (config_file := own / "benchmark.toml").exists():
                await write_log(config, episodes, tokens, segments)
            config_file.write_text(to_toml(config, own))
            if not keeps_index:
                shutil.rmtree(own / "index", ignore_errors=True)
                print(await anyio.to_thread.run_sync(first_start, config_file), flush=True)
            print(f"The index has {sum(file.stat().st_size for file in (own / 'index').iterdir()) / 1e6:.0f} MB")
            for _ in range(3):
                print(await anyio.to_thread.run_sync(later_start, config_file), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, required=True)
    parser.add_argument("--episodes", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--segments", type=int, default=1)
    parser.add_argument("--keep-index", action="store_true", help="measure only the later starts")
    options = parser.parse_args()
    anyio.run(main, options.dir.resolve(), options.episodes, options.tokens, options.segments, options.keep_index)

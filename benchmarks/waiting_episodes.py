"""A worker's cost for one turn, and the bytes that record it, while it holds many episodes that wait.

The worker is the real one, with a sandbox and a journal for each episode. Half of the waiting ones are in a command
that sleeps, and half in a request that the engine, which is another process, never answers.
"""

import argparse
import multiprocessing
import tempfile
import time
from pathlib import Path

import anyio
import psutil

from swe_events.bus import Bus, join_run
from swe_events.config import load_config
from swe_events.engines.pool import open_engine_pool
from swe_events.events import Sampling
from swe_events.events.task import Task
from swe_events.logs import silence_logs
from swe_events.rollout.agents.factory import open_agent
from swe_events.rollout.worker import run_worker
from swe_events.runs.broker import start_broker
from swe_events.runs.child_process import free_ports
from swe_events.service.draining import Drain
from tests.builders import assignment
from tests.harness import running, served_engine
from tests.talker import bash_call, make_talker

TURNS = 200
NEVER_ANSWERED = 7
"""A request's limit on new tokens, by which the engine knows it."""


def serve_engine(settings: list[str], model: Path) -> None:
    def holding(app):
        async def hold_or_answer(scope, receive, send):
            messages = [await receive()]
            if f'"max_new_tokens":{NEVER_ANSWERED},'.encode() in messages[0].get("body", b""):
                await anyio.sleep_forever()

            async def receive_again():
                return messages.pop() if messages else await receive()

            await app(scope, receive_again, send)

        return hold_or_answer

    async def serve() -> None:
        async with served_engine(load_config(None, settings), model, wrap=holding):
            await anyio.sleep_forever()

    silence_logs()
    raise_file_limit()
    anyio.run(serve)


def raise_file_limit() -> None:
    _, most = psutil.Process().rlimit(psutil.RLIMIT_NOFILE)
    psutil.Process().rlimit(psutil.RLIMIT_NOFILE, (most, most))


async def release(bus: Bus, group: int, size: int, setup: str = "", max_new_tokens: int = 8) -> None:
    repository = {"files": {"a": "a\n"}, "setup": setup, "verifier": {"command": "true", "by_exit_code": True}}
    sampling = Sampling(temperature=1, top_p=0.9, top_k=8, max_new_tokens=max_new_tokens, seed=group)
    await bus.publish(assignment(group, bus.run_id, Task(id="t", prompt="p", repository=repository), size, sampling))


async def one_episode(bus: Bus, group: int) -> str:
    """The worker's CPU time for a turn, and the size of an early and a late turn's record."""
    sizes = []
    async with bus.read("turns", from_end=True, wait_ms=10) as reader:
        await release(bus, group, 1)
        async for record in reader.follow():
            if record.event.group == group and record.event.turns in (10, TURNS - 10):
                sizes.append(
                    (time.process_time(), bus.store.size(f"episodes/{group}/turns/0/{record.event.turns:06d}"))
                )
            if record.event.group == group and record.event.turn is None:
                break
    (first_s, early), (last_s, late) = sizes
    return f"{1000 * (last_s - first_s) / (TURNS - 20):.1f} ms | {early}, {late}"


async def main(folder: Path, counts: list[int]) -> None:
    model = make_talker(folder / "model", [bash_call("echo hello")], context=65536)
    [port] = free_ports(1)
    settings = [f"engine.port={port}", "engine.max_total_tokens=65536", "model.device=cpu", "engine.threads=1"]
    engine = multiprocessing.get_context("spawn").Process(target=serve_engine, args=(settings, model), daemon=True)
    engine.start()
    async with start_broker(folder / "broker", None, lambda _: None) as broker:
        settings += [
            f"kafka.bootstrap_servers={broker.address}",
            f"store.url={folder}/store",
            f"agent.max_turns={TURNS}",
        ]
        settings += ["sandbox.max_workspaces=9999", "sandbox.max_commands=9999", "rollout.concurrent_groups=9999"]
        config = load_config(None, [*settings, "agent.tool_timeout_s=9999", "agent.timeout_s=9999"])
        async with (
            join_run(config, "rollout") as bus,
            open_engine_pool(config, model) as engine_pool,
            open_agent(config, engine_pool, None) as agent,
            running(run_worker, agent, bus, config, Drain()),
        ):
            print("| Waiting | CPU for a turn | Bytes of turns 10 and 190 | Worker's memory |\n|--:|--:|--:|--:|")
            for number, count in enumerate(counts):
                half = (count - [0, *counts][number]) // 2
                if half:
                    await release(bus, 3 * number + 1, half, setup="sleep 9999")
                    await release(bus, 3 * number + 2, half, max_new_tokens=NEVER_ANSWERED)
                while sum(each.name() == "sleep" for each in psutil.Process().children(recursive=True)) < count // 2:
                    await anyio.sleep(2)
                await anyio.sleep(3)
                assert sum(each.name() == "bwrap" for each in psutil.Process().children()) == count
                cost = await one_episode(bus, 3 * number)
                print(f"| {count:,} | {cost} | {psutil.Process().memory_info().rss / 1e6:.0f} MB |", flush=True)
    engine.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, nargs="+", default=[0, 100, 1000])
    silence_logs()
    with tempfile.TemporaryDirectory() as scratch:
        anyio.run(main, Path(scratch), parser.parse_args().waiting)

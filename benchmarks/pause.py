"""How long a weight update holds up generation, as a streaming client sees it.

The engine goes back and forth between two consecutive versions, by each way of updating in turn. The pause is the gap
between the last token of one version and the first of the next, less the median gap between other tokens.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio
import httpx
import orjson

from benchmarks.rig import Chain, service, wait_for_version
from benchmarks.versions import LEARNING_RATES, consecutive_versions
from swe_events.engines.client import EngineClient, connect_engines
from swe_events.engines.updating import EngineUpdater
from swe_events.logs import silence_logs
from swe_events.stack.child import free_ports
from swe_events.store.folder import FolderStore
from swe_events.weights.chain import fetch_from
from swe_events.weights.host_copy import HostCopy

_TOKENS_AROUND = 6


async def gaps_around(engine: EngineClient, update: Callable[[], Awaitable[object]]) -> tuple[float, list[float]]:
    """The gap in which the version changed, and the gaps before the update began."""
    arrivals: list[tuple[float, str]] = []
    body = {"input_ids": [504], "sampling_params": {"max_new_tokens": 500, "ignore_eos": True}, "stream": True}
    async with (
        anyio.create_task_group() as tasks,
        httpx.AsyncClient(timeout=60, trust_env=False) as http,
        http.stream("POST", f"{engine.url}/generate", json=body) as response,
    ):
        async for line in response.aiter_lines():
            if line:
                arrivals.append((time.perf_counter(), orjson.loads(line[6:])["meta_info"]["weight_version"]))
                if arrivals[-1][1] != arrivals[0][1]:
                    break
                if len(arrivals) == _TOKENS_AROUND:
                    tasks.start_soon(update)
    gaps = [later[0] - earlier[0] for earlier, later in itertools.pairwise(arrivals)]
    await anyio.sleep(0.3)  # The engine notices that we hung up.
    return gaps[-1], gaps[: _TOKENS_AROUND - 1]


async def measure(engine: EngineClient, learning_rate: float, rounds: int, scratch: Path) -> dict[str, float]:
    """Median gaps in seconds."""
    base, new = consecutive_versions(learning_rate)
    store, copy, updater = FolderStore(scratch / "store"), HostCopy(scratch / "staging"), EngineUpdater(engine)
    chain = Chain(store, "benchmark", base)
    copy.load_snapshot(chain.manifest, fetch_from(store))
    await updater.catch_up(copy, audit=True)

    async def patch() -> None:
        update = await updater.catch_up(copy, audit=False)
        assert update and not update.audited, "the patch fell back to a full load"

    async def reload() -> None:
        await engine.pause()
        await engine.load_folder(copy.model_folder, chain.manifest.version)
        await engine.resume()
        updater.version = chain.manifest.version

    gaps: dict[str, list[float]] = {"token": [], "reload": [], "patch": []}
    for turn in range(2 * rounds):
        # Two of a kind at a time, so that patches also follow patches, as in a run.
        update = reload if turn % 4 < 2 else patch
        copy.stage_delta(chain.publish(base if turn % 2 else new), fetch_from(store))
        gap, ordinary = await gaps_around(engine, update)
        copy.discard_patches()
        gaps[update.__name__].append(gap)
        gaps["token"] += ordinary
    copy.stage_delta(chain.publish(new), fetch_from(store))
    assert (await updater.catch_up(copy, audit=True)) is not None
    return {kind: statistics.median(values) for kind, values in gaps.items()}


async def main(rounds: int) -> None:
    print("| Engine | Rate | Gap: ordinary | reload | patch | Pause: reload | patch | Ratio of pauses | of gaps |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for label, spare in (("in place", "false"), ("spare copy", "true")):
        [port] = free_ports(1)
        settings = [f"engine.port={port}", "engine.threads=1", f"engine.spare_weights={spare}", "model.device=cpu"]
        with service("engine", *settings):
            async with connect_engines([f"http://127.0.0.1:{port}"], 120, admin=True) as [engine]:
                await wait_for_version(engine, None)
                for learning_rate in LEARNING_RATES:
                    with tempfile.TemporaryDirectory() as scratch:
                        token, reload, patch = (await measure(engine, learning_rate, rounds, Path(scratch))).values()
                    times = " | ".join(
                        f"{1e3 * each:.1f} ms" for each in (token, reload, patch, reload - token, patch - token)
                    )
                    ratios = f"{(patch - token) / (reload - token):.2f} | {patch / reload:.2f}"
                    print(
                        f"| {label} | {learning_rate:g} | {times} | {ratios} |",
                        flush=True,
                    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="updates of each kind, an even number")
    silence_logs()
    anyio.run(main, parser.parse_args().rounds)

"""How long a weight update holds up generation, as a streaming client sees it.

While one request streams, the engine goes back and forth between two consecutive versions, by patches and by reloads.
"""

import argparse
import itertools
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import anyio
import httpx
import orjson

from benchmarks.rig import Chain, service, wait_for_version
from benchmarks.versions import LEARNING_RATES, consecutive_versions
from swe_events.engines.client import EngineClient, connect_engines
from swe_events.engines.sglang.updater import patch_local_engine
from swe_events.logs import silence_logs
from swe_events.runs.child_process import free_ports
from swe_events.store.folder import FolderStore
from swe_events.weight_sync.host_copy import HostCopy
from swe_events.weights.chain import fetch_from
from swe_events.weights.patch import Patches

Arrival = tuple[float, str]


def make_patches(base: Path, new: Path, scratch: Path) -> dict[Path, Path]:
    """The patch that leads to each of the two folders from the other."""
    store, copy = FolderStore(scratch / "store"), HostCopy(scratch / "staging")
    chain = Chain(store, "benchmark", base)
    copy.load_snapshot(chain.manifest, fetch_from(store))
    for folder in (new, base):
        copy.stage_delta(chain.publish(folder), fetch_from(store))
    shutil.rmtree(copy.model_folder)
    patches = copy.patches_from(0)
    assert patches
    return dict(zip((new, base), patches.paths, strict=True))


async def trajectory_reader(lines: AsyncIterator[str]) -> AsyncIterator[Arrival]:
    async for line in lines:
        if line:
            yield time.perf_counter(), orjson.loads(line.removeprefix("data: "))["meta_info"]["weight_version"]


async def watch_update(tokens: AsyncIterator[Arrival], update: Callable[[], Awaitable[None]]) -> dict[str, float]:
    """Each update is compared with the ordinary gaps just before and after it, as the machine's speed drifts."""
    seen = [await anext(tokens), await anext(tokens)]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(update)
        while seen[-2][1] == seen[0][1]:
            seen.append(await anext(tokens))
    before, *during, after = (later[0] - earlier[0] for earlier, later in itertools.pairwise(seen))
    ordinary = (before + after) / 2
    return {"gap": during[-1], "pause": during[-1] - ordinary, "lost": sum(during) - len(during) * ordinary}


async def measure(engine: EngineClient, learning_rate: float, rounds: int, scratch: Path) -> dict[str, float]:
    """Medians, in seconds."""
    folders = consecutive_versions(learning_rate)
    patches, samples = make_patches(*folders, scratch), defaultdict(list)
    await engine.load_folder(folders[0], version := 0)
    expected = await engine.checksums()

    async def patch() -> None:
        wanted = Patches(paths=[patches[folders[version % 2]]], base_version=str(version - 1))
        samples["engine"].append(await patch_local_engine(engine, wanted, version))

    async def reload() -> None:
        await engine.pause()
        await engine.load_folder(folders[version % 2], version)
        await engine.resume()

    body = {"input_ids": [504], "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}, "stream": True}
    async with httpx.AsyncClient(timeout=60, trust_env=False) as http:
        for _ in range(rounds):
            async with http.stream("POST", f"{engine.url}/generate", json=body) as response:
                tokens = trajectory_reader(response.aiter_lines())
                for update in [reload] * 4 + [patch] * 6:
                    version += 1
                    for name, seconds in (await watch_update(tokens, update)).items():
                        samples[f"{update.__name__} {name}"].append(seconds)
    assert await engine.checksums() == expected, "the patches did not lead back to the first version"
    return {name: statistics.median(values) for name, values in samples.items()}


async def main(rounds: int) -> None:
    print("| Engine | Rate | Gap | Pause | Ratio of pauses | Patch, by the engine's clock | All time lost |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for label, spare in (("In place", "false"), ("Spare copy", "true")):
        [port] = free_ports(1)
        settings = [f"engine.port={port}", "engine.threads=1", f"engine.spare_weights={spare}", "model.device=cpu"]
        with service("engine", *settings):
            async with connect_engines([f"http://127.0.0.1:{port}"], 120, admin=True) as [engine]:
                await wait_for_version(engine, None)
                for learning_rate in LEARNING_RATES:
                    with tempfile.TemporaryDirectory() as scratch:
                        times = await measure(engine, learning_rate, rounds, Path(scratch))
                    gap, pause, lost = (
                        f"{1e3 * times[f'patch {name}']:.1f} / {1e3 * times[f'reload {name}']:.1f}"
                        for name in ("gap", "pause", "lost")
                    )
                    ratio, engine_ms = times["patch pause"] / times["reload pause"], 1e3 * times["engine"]
                    print(f"| {label} | {learning_rate:g} | {gap} | {pause} | {ratio:.2f} | {engine_ms:.1f} | {lost} |")
    print("Milliseconds, as patch / reload.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10, help="each has four reloads and six patches")
    silence_logs()
    anyio.run(main, parser.parse_args().rounds)

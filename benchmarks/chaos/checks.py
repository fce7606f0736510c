"""What must hold after a run, whatever was done to it."""

import json
from collections import Counter
from collections.abc import AsyncIterator

import anyio

from benchmarks.chaos.stage import GROUPS, Stage
from swe_events.engines.client import connect_engines
from swe_events.launcher.launches import COMMAND
from swe_events.runs.locating import watch
from swe_events.runs.status import read_status


async def violations(stage: Stage, steps: int, has_diverged: bool) -> AsyncIterator[str]:
    async with watch(stage.folder.path, (), lambda _: None) as bus:
        status, taken = await read_status(bus), await bus.history("steps")
        produced = {each.id: each for each in await bus.history("trajectories")}
        checksums = {each.checksum for each in await bus.history("weights")}
        repair = await anyio.run_process([*COMMAND, "store", "repair", stage.folder.path, "--json"], check=False)
        replay = await anyio.run_process([*COMMAND, "replay", stage.folder.path, "--verify", "--json"], check=False)
    ledger = status["ledger"]
    print(f"  {steps} steps, {len(checksums)} distinct versions, {status['dead_letters']} dead letters, {ledger}")
    if repair.returncode:
        yield f"the store cannot be repaired: {repair.stderr.decode()[-300:]}"
    else:
        print(f"  Rebuilt afterwards: {dict(Counter(each['kind'] for each in json.loads(repair.stdout)['repaired']))}")
    if has_diverged and not ledger["dropped"].get("diverged"):
        yield "a step diverged, but no batch was dropped for it"
    batches = {(step.step, tuple(step.trajectory_ids)) for step in taken}
    if sorted(step for step, _ in batches) != list(range(1, steps + 1)):
        yield "a step is missing, or has two batches"
    if ledger["produced"] != ledger["trained"] + ledger["waiting"] + sum(ledger["dropped"].values()):
        yield "the ledger does not balance"
    trained = Counter(name for _, names in batches for name in names)
    attempts = {(produced[name].group, produced[name].attempt) for name in trained}
    turns = Counter(len(produced[name].turns) for name in trained)
    print(f"  Trained episodes by their turns: {dict(turns)}")
    if not turns[3] or not turns.keys() <= {0, 3}:
        yield "no episode of three turns was trained, or one lost or repeated a turn"
    if max(trained.values()) > 1 or not len(attempts) == len(dict(attempts)) == GROUPS * steps:
        yield "a trajectory or a group was trained twice"
    async with connect_engines(stage.engine_urls, 60, admin=True) as engines:
        first, second = [(await engine.checksums())[0].by_name for engine in engines]
    served = [(each["version"], each["checksum"], each["audited"]) for each in status["engines"]]
    if first != second or served != [(steps, status["checksum"], True)] * 2:
        yield f"the engines are not all at the last version, bit for bit: {served}"
    if replay.returncode or [each["matches"] for each in json.loads(replay.stdout)["steps"]] != [True] * steps:
        yield f"replay --verify fails: {(replay.stdout[-300:] + replay.stderr).decode()}"

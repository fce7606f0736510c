"""The faults. Each returns once it has been dealt and, if it lasts a while, lifted."""

import itertools
import random
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from functools import partial

import anyio
import anyio.to_thread
import psutil
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.errors import KafkaError

from benchmarks.chaos.stage import ROLES, Stage
from swe_events.bus.clients import broker_deadline, kafka_client
from swe_events.config import load_config
from swe_events.events.wire import TOPICS
from swe_events.runs.locating import config_of
from swe_events.store import MissingObject, open_retrying_store
from swe_events.store.keys import manifest_key, numbered_keys

Fault = Callable[[Stage, random.Random], Awaitable[None]]
Raw = tuple[str, bytes | None, list[tuple[str, bytes]]]

DISK_BYTES = 600 << 20
_USED = ("tasks", "trajectories", "masks", "decisions", "steps", "weights", "status")


async def kill(role: str, stage: Stage, _: random.Random) -> None:
    await _signal(stage, role, signal.SIGKILL)


async def freeze(role: str, stage: Stage, dice: random.Random) -> None:
    victim = await _signal(stage, role, signal.SIGSTOP)
    try:
        await anyio.sleep(dice.uniform(0.5, 6))
    finally:
        with suppress(psutil.NoSuchProcess):
            victim.resume()


async def cut_the_store(stage: Stage, dice: random.Random) -> None:
    with stage.link.cut():
        await anyio.sleep(dice.uniform(1, 12))


async def fill_the_disk(stage: Stage, dice: random.Random) -> None:
    """It keeps taking whatever others free, and never writes more than `DISK_BYTES`."""
    ballast = stage.folder.path.parent / f"ballast-{dice.random()}"
    try:
        with ballast.open("wb", buffering=0) as file, anyio.move_on_after(dice.uniform(1, 4)):
            while True:
                for size in (1 << 20, 1 << 12):
                    with suppress(OSError):
                        while file.tell() + size <= DISK_BYTES:
                            file.write(bytes(size))
                await anyio.sleep(0.02)
    finally:
        ballast.unlink(missing_ok=True)


async def send_garbage(stage: Stage, dice: random.Random) -> None:
    """Noise, and real records that are cut short."""
    values = [None, b"{}", b"[" * 5000, b'{"run_id": "\xff"}', b"SEKS\x01\x00\x02\x00" + dice.randbytes(40)]
    noise = [(topic, dice.choice([*values, dice.randbytes(300)]), []) for topic in TOPICS]
    torn = [
        (topic, value[: dice.randrange(len(value))], headers)
        for topic, value, headers in await _latest(stage, 1)
        if value
    ]
    await _send(stage, noise + torn)


async def send_oversized(stage: Stage, dice: random.Random) -> None:
    """One that fills a batch, one that unpacks to twenty times that, and one that names a huge, absent payload."""
    absent = [("ce_dataref", b"payloads/" + dice.randbytes(16).hex().encode())]
    records = [(dice.randbytes(1_000_000), []), (bytes(20_000_000), []), (b'{"size": 99999999999999}', absent)]
    await _send(stage, [(dice.choice(TOPICS), *each) for each in records])


async def send_duplicates(stage: Stage, dice: random.Random) -> None:
    records = await _latest(stage, 40)
    await _send(stage, dice.sample(records, len(records) // 2))


async def damage(folder: str, how: str, stage: Stage, dice: random.Random) -> None:
    """Truncate or delete the newest object in one of the store's folders, which is what is about to be read."""
    store = open_retrying_store(load_config(stage.folder.path))

    def spoil() -> None:
        numbered = numbered_keys(store, folder)
        newest = [key for key, number in numbered.items() if number == max(numbered.values())]
        # Workers and every trainer start from version 0's manifest, so only `run` itself can rebuild that.
        if keys := sorted(set(newest) - {manifest_key(0)}):
            key = dice.choice(keys)
            with suppress(MissingObject):
                if how == "deleted":
                    store.delete(key)
                else:
                    store.put(key, store.get(key, 0, 40))

    await anyio.to_thread.run_sync(spoil)


async def diverge(stage: Stage, _: random.Random) -> None:
    """Have the trainer's next new step blow its weights up."""
    stage.divergence_trigger.touch()


def deck(dice: random.Random, has_link: bool) -> Iterator[tuple[str, Fault]]:
    """Every fault comes up once before any comes up again."""
    faults: dict[str, Fault] = {f"kill -9 {role}": partial(kill, role) for role in ROLES}
    faults |= {f"SIGSTOP {role}": partial(freeze, role) for role in ROLES}
    faults |= {"full disk": fill_the_disk, "garbage": send_garbage, "oversized": send_oversized}
    faults |= {"duplicates": send_duplicates} | ({"store outage": cut_the_store} if has_link else {})
    faults |= {"divergence": diverge}
    for folder, how in itertools.product(("deltas", "snapshots", "checkpoints", "manifests"), ("truncated", "deleted")):
        faults[f"{how} {folder}"] = partial(damage, folder, how)
    while True:
        yield from dice.sample(list(faults.items()), len(faults))


async def _signal(stage: Stage, role: str, number: int) -> psutil.Process:
    """To a role that is down, as soon as it is back."""
    while True:
        with suppress(psutil.NoSuchProcess):
            if victim := stage.find(role):
                victim.send_signal(number)
                return victim
        await anyio.sleep(0.1)


async def _latest(stage: Stage, count: int) -> list[Raw]:
    """Each try has a new client, so that it does not matter what a broker's restart did to the last one."""
    config = config_of(stage.folder.path)
    with broker_deadline(config.kafka):
        while True:
            with suppress(KafkaError), anyio.move_on_after(20):
                async with kafka_client(AIOKafkaConsumer, config.kafka, fetch_max_wait_ms=10) as consumer:
                    return [record for topic in _USED for record in await _end_of(consumer, config.name, topic, count)]
            await anyio.sleep(0.2)


async def _end_of(consumer: AIOKafkaConsumer, run_name: str, topic: str, count: int) -> list[Raw]:
    partition = TopicPartition(f"{run_name}.{topic}", 0)
    consumer.assign([partition])
    consumer.seek(partition, max(0, (await consumer.end_offsets([partition]))[partition] - count))
    fetched = (await consumer.getmany(timeout_ms=1000, max_records=count)).get(partition, [])
    return [(topic, each.value, list(each.headers)) for each in fetched]


async def _send(stage: Stage, records: list[Raw]) -> None:
    config = config_of(stage.folder.path)
    options = {"enable_idempotence": True, "compression_type": "zstd", "max_request_size": 1 << 25}
    while records:
        with suppress(KafkaError):  # The broker has its own troubles.
            async with kafka_client(AIOKafkaProducer, config.kafka, **options) as producer:
                while records:
                    topic, value, headers = records[-1]
                    await producer.send_and_wait(f"{config.name}.{topic}", value, b"chaos", 0, headers=headers)
                    records.pop()

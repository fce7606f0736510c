"""Check the run's Kafka topics (together, its log), and that they and the object store belong to the same run."""

import secrets
from functools import partial
from typing import Any

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from swe_events.bus.clients import kafka_client
from swe_events.bus.records import MAX_INLINE_BYTES
from swe_events.bus.topics import KEEP_FOR_EVER, WORK_QUEUE_TOPICS, create_topics, existing_topics, wanted_topics
from swe_events.config import Config
from swe_events.config.settings import KafkaConfig
from swe_events.doctor.blocking import in_thread, working_store
from swe_events.doctor.findings import Check, Findings
from swe_events.events import wire
from swe_events.store import Store
from swe_events.store.identity import RunIdentity, find_identity
from swe_events.weights.chain import latest_version

_RECORD_BYTES = MAX_INLINE_BYTES + 100_000
"""The size of the largest record that a run writes, with room for its key and headers."""


async def check_topics(
    config: Config, admin: Any, brokers: int, broker_settings: dict[str, str], findings: Findings
) -> None:
    """Check that the topics can be created or have the right settings, and belong to the same run as the store.

    `admin` is an aiokafka admin client, and `brokers` the number of brokers in the cluster.
    """
    store = await working_store(config, findings.timeout_s / 2)
    identity = None
    try:
        identity = await in_thread(partial(find_identity, store)) if store else None
    except Exception:  # The `store` checks report this error.
        store = None
    name = config.name or (identity.name if identity else secrets.token_hex(8))
    present: dict[str, Any] = {}
    with findings.check("topics", f"let this user create and describe the topics {name}.*") as check:
        wanted = wanted_topics(config.kafka, name, brokers)
        known = await existing_topics(admin)
        present = {topic.name: known[topic.name] for topic in wanted if topic.name in known}
        for topic, settings in (await settings_of(admin, ConfigResourceType.TOPIC, list(present))).items():
            _check_topic(config.kafka, topic, present[topic], settings, check)
        missing = [topic for topic in wanted if topic.name not in present]
        if missing:
            limit = int(broker_settings.get("message.max.bytes", _RECORD_BYTES))
            if limit < _RECORD_BYTES:
                check.fail(
                    f"new topics would take records of only {limit:,} bytes",
                    f"raise message.max.bytes on the brokers to {_RECORD_BYTES:,} or more",
                )
            if missing[0].replication_factor <= brokers:  # Otherwise the `replication` check has already failed.
                await create_topics(admin, missing, validate_only=True)
        check.ok(f"{name}.* keep everything, and take large records" if present else "they can be created")
    if store is None:
        findings.skip("the store cannot be read", "log")
        return
    with findings.check("log", f"let this user read the topics {name}.*") as check:
        await _check_log(config.kafka, store, identity, name, present, check)


async def settings_of(admin: Any, kind: Any, names: list[str]) -> dict[str, dict[str, str]]:
    """The Kafka settings of each named topic or broker. One that we lack permission to describe maps to {}."""
    responses = await admin.describe_configs([ConfigResource(kind, name) for name in names])
    return {
        name: {key: value for key, value, *_ in entries if value is not None}
        for response in responses
        for _, _, _, name, entries in response.resources
    }


def _check_topic(
    config: KafkaConfig, topic: str, partitions: list[Any], settings: dict[str, str], check: Check
) -> None:
    """Check an existing topic's retention, record size limit, replicas and partition count."""

    def alter(changes: str) -> str:
        return f"kafka-configs.sh --alter --topic {topic} --add-config {changes}"

    if not settings:
        check.warn(f"we may not read the settings of {topic}", "have its retention.ms and retention.bytes set to -1")
        return
    wrong = [key for key, value in KEEP_FOR_EVER.items() if settings.get(key, value) != value]
    if wrong:
        check.fail(
            f"{topic} has {', '.join(f'{key}={settings[key]}' for key in wrong)}, so Kafka would delete the run's log",
            alter(",".join(f"{key}={KEEP_FOR_EVER[key]}" for key in wrong)),
        )
    limit = int(settings.get("max.message.bytes", _RECORD_BYTES))
    if limit < _RECORD_BYTES:
        check.fail(f"{topic} takes records of only {limit:,} bytes", alter(f"max.message.bytes={_RECORD_BYTES}"))
    needed = int(settings.get("min.insync.replicas", 1))
    replicas = min(len(partition["replicas"]) for partition in partitions)
    # A partition with no leader counts as having no replica in sync.
    in_sync = min(len(partition["isr"]) * (partition["leader"] >= 0) for partition in partitions)
    if needed > replicas:
        check.fail(
            f"{topic} has min.insync.replicas={needed}, and replicas for only {replicas}",
            alter(f"min.insync.replicas={min(2, replicas)}"),
        )
    elif in_sync < needed:
        check.fail(f"{topic} takes no writes, with {in_sync} in sync and {needed} needed", "start the missing brokers")
    elif needed < min(2, replicas):
        check.warn(f"{topic} acknowledges a record that only one broker has", alter("min.insync.replicas=2"))
    elif in_sync < replicas:
        check.warn(f"{topic} has {in_sync} of its {replicas} replicas in sync", "start the missing brokers")
    if topic.partition(".")[2] not in WORK_QUEUE_TOPICS:
        if len(partitions) > 1:
            check.fail(f"{topic} has {len(partitions)} partitions, and so no one order", "give the run another name")
    elif len(partitions) < config.task_partitions:
        check.warn(
            f"{topic} was made for {len(partitions)} workers, fewer than kafka.task_partitions",
            f"kafka-topics.sh --alter --topic {topic} --partitions {config.task_partitions}",
        )


async def _check_log(
    config: KafkaConfig, store: Store, identity: RunIdentity | None, name: str, topics: dict[str, Any], check: Check
) -> None:
    """Check that no topic has lost its oldest records, and that the log and the store belong to the same run.

    `name` is the run's name, and `topics` maps each existing topic to its partitions' metadata. The check joins no
    consumer group, and commits no offset.
    """
    # Read the store's newest weight version before the log, so that on a live run the log already has its records.
    version = await in_thread(lambda: latest_version(store))
    topic_partitions = [
        TopicPartition(topic, partition["partition"])
        for topic, partitions in topics.items()
        for partition in partitions
    ]
    decisions = TopicPartition(f"{name}.decisions", 0)
    source = None  # The `ce_source` header of the first record in `decisions`. It names the run that wrote the record.
    async with kafka_client(AIOKafkaConsumer, config, enable_auto_commit=False, fetch_max_wait_ms=50) as consumer:
        starts = await consumer.beginning_offsets(topic_partitions)
        ends = await consumer.end_offsets(topic_partitions)
        if ends.get(decisions, 0) > starts.get(decisions, 0):
            consumer.assign([decisions])
            consumer.seek(decisions, starts[decisions])
            while not (fetched := await consumer.getmany(timeout_ms=200, max_records=1)):
                pass
            source = dict(fetched[decisions][0].headers).get("ce_source", b"").decode(errors="replace")
    for topic in sorted({partition.topic for partition, start in starts.items() if start}):
        check.fail(
            f"the oldest records of {topic} are gone, so the run cannot be replayed, and perhaps not resumed",
            "export its weights, and start a new run from them under another name",
        )
    if source and wire.is_of_another_run(source, identity.run_id if identity else None):
        check.fail(
            f"the topics {name}.* belong to a run with another store",
            "give this run another name, or set store.url to that run's store",
        )
    elif source is None and identity and identity.name == name and version:
        check.fail(
            f"the store holds trained versions, but {name}.decisions has no record of them",
            "set kafka.bootstrap_servers to the brokers that this run began on",
        )
    check.ok("it goes with the store, and starts at its first record" if source else "no run has written to it yet")

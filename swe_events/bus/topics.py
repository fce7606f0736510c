"""Creating a run's topics so that the broker never deletes any of the log."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import structlog
from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import (
    ClusterAuthorizationFailedError,
    KafkaConnectionError,
    KafkaError,
    NodeNotReadyError,
    NoError,
    TopicAlreadyExistsError,
    TopicAuthorizationFailedError,
    UnknownTopicOrPartitionError,
    for_code,
)

from swe_events.bus.clients import broker_deadline, kafka_client
from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError
from swe_events.events.wire import TOPICS
from swe_events.retry import Result, Retry

log = structlog.get_logger(__name__)

_NOT_ALLOWED = (TopicAuthorizationFailedError, ClusterAuthorizationFailedError)
KEEP_FOR_EVER = {"retention.ms": "-1", "retention.bytes": "-1", "cleanup.policy": "delete"}
WORK_QUEUE_TOPICS = ("tasks", "candidates")
"""The topics with several partitions, to divide among workers. Other topics have one, to keep their records ordered."""
LATER_TOPICS = ("turns", "heartbeats", "incidents")
"""The topics that a run of release 0.1.0 lacks until it resumes. They then read as empty."""


async def ensure_topics(kafka: KafkaConfig, run_name: str) -> None:
    """Create any of the run's topics that are missing, and check that all of them keep their records for ever."""

    async def ensure(admin: Any) -> None:
        cluster = await admin.describe_cluster()
        wanted = wanted_topics(kafka, run_name, len(cluster["brokers"]))
        known = await existing_topics(admin)
        # Ask only for the missing ones: a broker checks the right to create before it looks at what exists.
        if missing := [topic for topic in wanted if topic.name not in known]:
            await create_topics(admin, missing)
        while not await _retention_is_confirmed(admin, [topic.name for topic in wanted]):
            await anyio.sleep(0.1)

    await _as_admin(kafka, ensure)


async def _as_admin(kafka: KafkaConfig, ask: Callable[[Any], Awaitable[Result]]) -> Result:
    """Call `ask` with an admin client, and again with a new one if the broker restarts meanwhile."""

    async def attempt() -> Result:
        async with kafka_client(AIOKafkaAdminClient, kafka) as admin:
            return await ask(admin)

    with broker_deadline(kafka):
        return await Retry((KafkaConnectionError, NodeNotReadyError)).call_async(attempt)


def replication_factor_for(brokers: int, kafka: KafkaConfig) -> int:
    """The replication factor for a Kafka cluster with this many brokers."""
    return kafka.replication_factor or min(3, brokers)


def wanted_topics(kafka: KafkaConfig, run_name: str, brokers: int) -> list[Any]:
    """The run's topics as aiokafka `NewTopic`s, with their partitions, replicas and retention."""
    replicas = replication_factor_for(brokers, kafka)
    configs = KEEP_FOR_EVER | {"min.insync.replicas": str(min(2, replicas))}
    partitions = {topic: kafka.task_partitions if topic in WORK_QUEUE_TOPICS else 1 for topic in TOPICS}
    return [
        NewTopic(f"{run_name}.{topic}", count, replicas, topic_configs=configs) for topic, count in partitions.items()
    ]


async def create_topics(admin: Any, wanted: list[Any], *, validate_only: bool = False) -> None:
    """Create the topics that do not exist yet. With `validate_only`, only check that the broker would allow it."""
    response = await admin.create_topics(wanted, validate_only=validate_only)
    for name, code, *message in response.topic_errors:
        if for_code(code) in _NOT_ALLOWED:
            raise RunError(
                f"this user may not create topics, and cannot see {', '.join(topic.name for topic in wanted)}; have "
                "them made with retention.ms=-1 and retention.bytes=-1, and let this user read and write them"
            )
        if for_code(code) not in (NoError, TopicAlreadyExistsError):
            raise RunError(f"Kafka would not create topic {name}: {for_code(code).__name__} {message}")


async def add_partitions(kafka: KafkaConfig, topic: str, count: int) -> None:
    """Raise a topic's number of partitions to `count`. Raises `RunError` if the broker refuses."""
    async with kafka_client(AIOKafkaAdminClient, kafka) as admin:
        with broker_deadline(kafka):
            try:
                await admin.create_partitions({topic: NewPartitions(count)})
            except KafkaError as error:
                raise RunError(
                    f"Kafka would not add partitions ({type(error).__name__}); "
                    f"have this run: kafka-topics.sh --alter --topic {topic} --partitions {count}"
                ) from error


async def existing_topics(admin: Any) -> dict[str, list[Any]]:
    """Every topic on the broker, with its partitions.

    All topics are listed, because on many brokers asking for a missing topic by name creates it with default retention.
    """
    return {entry["topic"]: entry["partitions"] for entry in await admin.describe_topics()}


async def partitions_of(kafka: KafkaConfig, topics: list[str]) -> list[Any]:
    """Every partition of these topics. Raises `RunError` if a topic does not exist."""
    known = await _as_admin(kafka, existing_topics)
    for topic in topics:
        if not known.get(topic) and topic.rpartition(".")[2] not in LATER_TOPICS:
            raise RunError(f"Kafka at {kafka.bootstrap_servers} has no topic {topic}; is this the run's broker?")
    return [TopicPartition(topic, entry["partition"]) for topic in topics for entry in known.get(topic, ())]


async def _retention_is_confirmed(admin: Any, topics: list[str]) -> bool:
    """Check the topics' retention. Return False if a topic is not visible yet, and raise if it would lose records.

    A topic that someone else created may have the broker's defaults.
    """
    resources = [ConfigResource(ConfigResourceType.TOPIC, topic) for topic in topics]
    for response in await admin.describe_configs(resources):
        for code, message, _, topic, entries in response.resources:
            if for_code(code) is UnknownTopicOrPartitionError:
                return False
            if for_code(code) in _NOT_ALLOWED:
                log.info("retention unchecked: this user may not describe the topic's configs", topic=topic)
            elif code:
                raise RunError(f"Kafka would not describe topic {topic}: {for_code(code).__name__} {message}")
            for key, value, *_ in entries:
                if KEEP_FOR_EVER.get(key, value) != value:
                    raise RunError(
                        f"topic {topic} has {key}={value}, so Kafka would delete the run's log; "
                        f"set it to {KEEP_FOR_EVER[key]}, or choose another name for the run"
                    )
    return True

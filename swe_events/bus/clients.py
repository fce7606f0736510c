"""Starting and stopping aiokafka's clients so that neither can hang or leak."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio
from aiokafka.errors import KafkaError

from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError

CONNECT_TIMEOUT_S = 8
CLOSE_TIMEOUT_S = 3


class BrokerUnreachable(RunError):
    def __init__(self, kafka: KafkaConfig) -> None:
        super().__init__(
            f"no answer from Kafka at {kafka.bootstrap_servers}; start the broker, or correct kafka.bootstrap_servers"
        )


@asynccontextmanager
async def kafka_client(kind: type, kafka: KafkaConfig, **options: Any) -> AsyncIterator[Any]:
    if kafka.bootstrap_servers is None:
        raise RunError("kafka.bootstrap_servers is not set; name a broker, or let `swe-events run` start one")
    client = kind(bootstrap_servers=kafka.bootstrap_servers, **options)
    try:
        try:
            with anyio.fail_after(CONNECT_TIMEOUT_S):
                await client.start()
        except (TimeoutError, KafkaError, OSError, ValueError) as error:
            raise BrokerUnreachable(kafka) from error
        yield client
    finally:
        # Unshielded, a cancelled stop leaks connections; with no deadline, it waits for a dead broker for ever.
        closing = asyncio.ensure_future(client.stop() if hasattr(client, "stop") else client.close())
        with anyio.CancelScope(shield=True):
            await asyncio.wait([closing], timeout=CLOSE_TIMEOUT_S)
        if not closing.cancel():
            with suppress(asyncio.CancelledError):
                closing.exception()


@contextmanager
def broker_deadline(kafka: KafkaConfig) -> Iterator[None]:
    """aiokafka retries without limit, so every wait for the broker goes inside one of these."""
    with anyio.move_on_after(kafka.timeout_s) as scope:
        yield
    if scope.cancelled_caught:
        raise BrokerUnreachable(kafka)

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaConnectionError, RequestTimedOutError

from swe_events.bus import join_run
from swe_events.launcher.incidents import incident_log
from tests.consumers.driving import history
from tests.harness import eventually

pytestmark = pytest.mark.anyio


def fail_once(monkeypatch, client, method, error):
    """Returns a list that holds each call that went through."""
    real, failures, calls = getattr(client, method), [error], []

    async def call(*arguments, **options):
        if failures:
            raise failures.pop()
        calls.append(await real(*arguments, **options))
        return calls[-1]

    monkeypatch.setattr(client, method, call)
    return calls


async def test_joining_a_run_outlasts_a_connection_that_closes(make_kafka_config, monkeypatch):
    calls = fail_once(monkeypatch, AIOKafkaAdminClient, "describe_configs", KafkaConnectionError())
    async with join_run(make_kafka_config(), "run"):
        assert calls


async def test_incident_that_meets_a_kafka_error_is_sent_again(make_kafka_config, monkeypatch):
    async with join_run(config := make_kafka_config(), "run") as bus:
        fail_once(monkeypatch, AIOKafkaAdminClient, "describe_cluster", RequestTimedOutError())
        sent = fail_once(monkeypatch, AIOKafkaProducer, "send", RequestTimedOutError())
        async with incident_log(config, bus.run_id) as record:
            record("broker", "restarted", "It was killed")
            await eventually(lambda: sent)
    assert {each.detail for each in await history(config, "incidents")} == {"It was killed"}

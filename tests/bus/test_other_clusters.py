"""A broker on which we may only read and write, and more workers than partitions."""

import anyio
import pytest
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.protocol.admin import CreateAclsRequest

from swe_events.bus import join_run
from swe_events.bus.clients import kafka_client
from swe_events.bus.heartbeats import heartbeats
from swe_events.bus.security import PASSWORD_VARIABLE
from swe_events.bus.topics import add_partitions, ensure_topics
from swe_events.bus.work_queue import work_on
from swe_events.config import load_config
from swe_events.errors import RunError
from swe_events.events import Assignment
from swe_events.producers import feeder
from swe_events.runs.broker import start_broker
from swe_events.runs.child_process import free_ports
from tests.e2e.watching import assert_trained_once
from tests.harness import cli, running
from tests.story import Story

pytestmark = [pytest.mark.anyio, pytest.mark.integration]

TOPIC, GROUP, READ, WRITE, PREFIXED, ALLOW = 2, 3, 3, 4, 4, 3  # Kafka's codes.
PROPERTIES = """
inter.broker.listener.name=PLAINTEXT
listener.security.protocol.map=CONTROLLER:PLAINTEXT,PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_plaintext.plain.sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
user_team="password";
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
super.users=User:ANONYMOUS
"""


async def test_run_trains_on_ready_made_topics_with_only_read_and_write_rights(
    tiny_model, tiny_tasks, tmp_path, monkeypatch
):
    monkeypatch.setenv(PASSWORD_VARIABLE, "password")
    [port] = free_ports(1)
    login = [f"kafka.bootstrap_servers=127.0.0.1:{port}", "kafka.security_protocol=sasl_plaintext"]
    login += ["kafka.sasl_username=team", "name=ours", "eval.samples=0", "model.device=cpu", "trainer.batch_groups=4"]
    options = ["--model", tiny_model, "--tasks", tiny_tasks, "--steps=2", *(f"--set={each}" for each in login)]
    async with start_broker(tmp_path, None, print, f",SASL_PLAINTEXT://127.0.0.1:{port}", PROPERTIES) as broker:
        as_administrator = load_config(None, [f"kafka.bootstrap_servers={broker.address}"]).kafka
        async with kafka_client(AIOKafkaAdminClient, as_administrator) as admin:
            for resource, operation in ((TOPIC, READ), (TOPIC, WRITE), (GROUP, READ)):
                await admin._send_request(
                    CreateAclsRequest(resource, "ours.", PREFIXED, "User:team", "*", operation, ALLOW)
                )
        with pytest.raises(RunError, match=r"may not create topics, and cannot see ours\.tasks, "):
            await ensure_topics(load_config(None, login).kafka, "ours")
        await ensure_topics(as_administrator, "ours")
        cli("run", "--dir", tmp_path / "run", *options)
        assert_trained_once(tmp_path / "run", 2)
        with pytest.raises(RunError, match=r"have this run: kafka-topics\.sh --alter --topic ours\.tasks"):
            await add_partitions(load_config(None, login).kafka, "ours.tasks", 20)


async def test_run_grows_from_4_to_48_busy_workers(make_kafka_config, tiny_tasks):
    settings = ["kafka.task_partitions=16", "steps=1000", "trainer.batch_groups=48", "trainer.max_staleness=0"]
    config, busy = make_kafka_config(f"tasks.file={tiny_tasks}", *settings), set()

    async def work(number):
        async def handle(_task):
            busy.add(number)

        async with heartbeats(bus, 1, f"worker-{number}"):
            await work_on(bus, Assignment, handle, 1)

    async def release_until(count):
        with anyio.fail_after(120):
            while len(busy) < count:
                busy.clear()
                await bus.publish(*story.take())
                await anyio.sleep(3)

    async with join_run(config, "rollout") as bus, running(feeder.serve, config), anyio.create_task_group() as workers:
        story = Story(bus.run_id, groups=48)
        await bus.publish(*story.start())
        for first, count in ((0, 4), (4, 48)):
            for number in range(first, count):
                workers.start_soon(work, number)
            await release_until(count)
        assert await bus.count_partitions("tasks") == 48
        workers.cancel_scope.cancel()

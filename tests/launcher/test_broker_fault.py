"""The local broker, when a write to one of its memory-mapped files faults, as it does on a full disk."""

import os
import secrets

import anyio
import pytest

from swe_events.bus import join_run
from swe_events.config import load_config
from swe_events.events import Incident
from swe_events.runs.broker import start_broker
from tests.harness import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.integration]


async def test_broker_whose_index_faults_exits_and_then_has_every_record(tmp_path):
    acknowledged = []

    def connect(broker):
        settings = [f"kafka.bootstrap_servers={broker.address}", f"store.url={tmp_path / 'store'}"]
        return join_run(load_config(None, settings), "test")

    async def publish(bus, count):
        for _ in range(count):  # Each is long enough to get an entry in the index.
            incident = Incident(run_id=bus.run_id, service="test", kind="restarted", detail=secrets.token_hex(5000))
            await bus.publish(incident)
            acknowledged.append(incident.id)

    async with start_broker(tmp_path, None, print) as broker, connect(broker) as bus:
        await publish(bus, 3)
        [index] = (tmp_path / "kafka" / "data").glob("*.incidents-0/*.index")
        os.truncate(index, 0)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(publish, bus, 3)
            await eventually(lambda: broker.process.exit_code is not None, 30)
            broker.process.restart()
        assert [incident.id for incident in await bus.history("incidents")] == acknowledged and len(acknowledged) == 6

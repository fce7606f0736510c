import pytest

from swe_events.bus import join_run
from swe_events.events import Dropped, TrainerStarted, VersionPublished
from swe_events.producers import feeder
from tests.harness import running, wait_for_event

pytestmark = pytest.mark.anyio


async def test_restarted_feeder_rebuilds_its_window_and_replaces_a_dropped_group(make_kafka_config, tiny_tasks):
    config = make_kafka_config(f"tasks.file={tiny_tasks}", "trainer.batch_groups=2", "trainer.max_staleness=1")
    async with join_run(config, "test") as bus:
        trainer = {"run_id": bus.run_id, "epoch": 0}
        first = VersionPublished(**trainer, version=0, step=0, manifest_key="", checksum="", delta_bytes=None)
        await bus.publish(TrainerStarted(**trainer, settings={}, environment={}), first)
        async with running(feeder.serve, config):
            await wait_for_event(bus, "tasks", group=3)
        await bus.publish(Dropped(**trainer, group=1, trajectory_ids=[], reason="timeout", replace=True))
        async with running(feeder.serve, config):
            await wait_for_event(bus, "tasks", group=4)
        released = await bus.history("tasks")
    assert sorted(each.group for each in released) == [0, 1, 2, 3, 4]
    assert {(each.task.split, each.sampling.max_new_tokens) for each in released} == {("train", 4)}
    assert len({each.sampling.seed for each in released}) == 5

"""The curves as TensorBoard and an offline Weights & Biases store them."""

import json
import signal
import struct

import pytest
from tensorboardX.proto.event_pb2 import Event as TensorBoardEvent
from wandb.proto.wandb_internal_pb2 import Record as WandbRecord

from swe_events.bus import join_run
from swe_events.config.monitor_settings import MonitorConfig
from swe_events.errors import RunError
from swe_events.monitoring import sinks
from tests.harness import eventually
from tests.monitoring.logs import overview_once, publish_steps
from tests.story import Story

pytestmark = pytest.mark.anyio


def tensorboard_rewards(folder):
    """As TensorBoard reads them: a file's session start discards what came before."""
    rewards = []
    for path in sorted(folder.rglob("events.*"), key=lambda path: path.stat().st_mtime_ns):
        data = path.read_bytes()
        while len(data) >= 12 and len(data) >= 16 + (size := struct.unpack_from("<Q", data)[0]):
            event, data = TensorBoardEvent.FromString(data[12 : 12 + size]), data[16 + size :]
            if event.session_log.status == event.session_log.START:
                rewards = [each for each in rewards if each[0] < event.step]
            rewards += [(event.step, each.simple_value) for each in event.summary.value if each.tag == "reward"]
    return rewards


def wandb_rewards(path):
    """The file is a LevelDB log, and this short one has a single block."""
    data, rows = path.read_bytes()[7:], []
    while data:
        size = struct.unpack_from("<H", data, 4)[0]
        record, data = WandbRecord.FromString(data[7 : 7 + size]), data[7 + size :]
        rows.append({(each.key or each.nested_key[0]): json.loads(each.value_json) for each in record.history.item})
    return [(row["step"], row["reward"]) for row in rows if "reward" in row]


async def test_sinks_get_each_point_once_though_the_monitor_restarts(
    make_kafka_config, start_monitor, tmp_path, monkeypatch
):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    config = make_kafka_config(f"monitor.tensorboard_dir={tmp_path / 'board'}")
    async with join_run(config, "trainer") as bus:
        story, expected = Story(bus.run_id), []
        await bus.publish(*story.start())
        for reward, more in ((0.25, []), (0.75, ["monitor.wandb_project=tests"])):
            await publish_steps(bus, story, 1, reward=reward)
            expected.append((story.step, reward))
            _, process = start_monitor(make_kafka_config(f"monitor.tensorboard_dir={tmp_path / 'board'}", *more))
            await eventually(lambda: tensorboard_rewards(tmp_path / "board") == expected)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 128 + signal.SIGTERM
    assert wandb_rewards(next(tmp_path.glob("wandb/offline-*/*.wandb"))) == expected


async def test_sink_that_fails_is_named_and_the_page_goes_on(make_kafka_config, start_monitor, tmp_path):
    (tmp_path / "file").touch()
    async with join_run(config := make_kafka_config(f"monitor.tensorboard_dir={tmp_path / 'file'}"), "trainer"):
        seen = await overview_once(start_monitor(config)[0], lambda seen: seen["problems"])
    assert seen["problems"][0].startswith("TensorBoard was given up: NotADirectoryError")


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(sinks, "find_spec", lambda _: None)
    with pytest.raises(RunError, match="needs the wandb extra"):
        sinks.sinks_named_in(MonitorConfig(wandb_project="mine"))

import json
import shutil
import zipfile
from pathlib import Path

import anyio
import anyio.to_thread
import pytest

from swe_events.bus import join_run, topics, watch_run
from swe_events.bus.work_queue import tasks_lag
from swe_events.config import load_config
from swe_events.config.loading import with_settings
from swe_events.consumers import trainer
from swe_events.errors import RunError
from swe_events.events import Step, wire
from swe_events.run_state.eval_episodes import read_episodes
from swe_events.runs.checkpoint_index import checkpoint_steps, remove_checkpoints
from swe_events.runs.folder import RunFolder
from swe_events.runs.locating import reach_broker
from swe_events.runs.status import read_status
from swe_events.store import open_store
from swe_events.streams import archiving, restoring, subscribe
from swe_events.streams.archiving import write_archive
from swe_events.streams.restoring import restore_archive
from swe_events.weights.chain import write_version
from tests.builders import assignment, group_events, record_evaluation
from tests.consumers.driving import deliver
from tests.consumers.test_replay import replayed
from tests.harness import cli
from tests.streams.story import saved, send_raw, step

pytestmark = pytest.mark.anyio

GOLDEN = Path(__file__).parent / "golden" / "run.v1.zip"
GOLDEN_CHECKSUM = "8daa4197b16a9d6c5e94944b62d4b91f"
SECRET = "hunter2-secret"


async def whole_log(config):
    async with watch_run(config) as bus, bus.read(*wire.TOPICS) as reader:
        return {(m.topic, m.partition, m.offset): (m.key, m.value, m.headers, m.timestamp) async for m in reader.raw()}


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


async def test_run_of_a_release_without_the_turns_topic_is_read_and_archived(make_kafka_config, tmp_path):
    config = make_kafka_config()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topics, "TOPICS", [topic for topic in wire.TOPICS if topic not in topics.LATER_TOPICS])
        async with join_run(config, "test") as bus:
            await bus.publish(*group_events(0, run_id=bus.run_id))
    async with watch_run(config) as bus:
        assert await bus.history("turns") == [] and (await read_status(bus))["ledger"]["produced"]
    assert not any(topic.endswith(".turns") for topic, *_ in await whole_log(config))
    path = saved(config, tmp_path)
    for command in (["tail", path, "turns", "--from-start"], ["archive", path, "-o", tmp_path / "run.zip"]):
        await anyio.to_thread.run_sync(cli, *command)
    assert members(tmp_path / "run.zip")["log/trajectories"]


async def test_run_on_s3_replays_from_its_archive_alone(make_kafka_config, on_s3, tiny_model, tiny_tasks, tmp_path):
    """Its KL penalty needs the pretrained model, and its checkpoints name records by offset."""
    home = tmp_path / "home"
    model, tasks = shutil.copytree(tiny_model, home / "model"), shutil.copy(tiny_tasks, home)
    config = make_kafka_config(
        *(*on_s3, f"model.name={model}", f"tasks.file={tasks}", f'agent.env=["KEY={SECRET}"]', "steps=3"),
        *("trainer.batch_groups=1", "trainer.kl_weight=0.1", "trainer.checkpoint_every_s=0"),
        *("trainer.keep_checkpoints=2", f'sglang.args=["--api-key", "{SECRET}"]'),
    )
    async with join_run(config, "test") as bus:
        await send_raw(bus, "trajectories", b"\xff\njunk", b"", key=b"\xfe", headers=[("ce_dataref", b"secrets/key")])
        *events, last = group_events(0, run_id=bus.run_id)
        await bus.publish(*events, last.model_copy(update={"completion": "x" * 10**6}), assignment(1, bus.run_id))
        bus.store.put("secrets/key", SECRET.encode())
        held_out = record_evaluation(bus.store, 2)
    await deliver(config, [1, 2])
    await trainer.serve(config)
    written = json.loads(cli("archive", saved(config, home), "-o", tmp_path / "run.zip", "--json").stdout)
    assert (written["step"], written["version"], written["missing_payloads"]) == (3, 3, 0)
    private = (SECRET, config.kafka.bootstrap_servers, config.store.endpoint_url, config.store.url)
    assert not [word for word in private for data in members(tmp_path / "run.zip").values() if word.encode() in data]

    original = await whole_log(config)
    shutil.rmtree(home)
    cli("restore", tmp_path / "run.zip", "--dir", tmp_path / "restored")
    folder = (tmp_path / "restored").rename(tmp_path / "moved")
    async with reach_broker(folder, (), print) as live:
        assert live.store.url == str(folder / "store") and await whole_log(live) == original
        assert [task.to_bytes() for task in read_episodes(open_store(live), 2)] == [held_out.to_bytes()]
        assert [each.matches for each in (await replayed(live, verify=True)).steps] == [True] * 3
        assert [each.matches for each in (await replayed(live, verify=True, first=3)).steps] == [True]


async def test_archive_of_version_1_restores_and_a_subscriber_follows_it_through_a_resume(tmp_path):
    await restore_archive(GOLDEN, tmp_path, print)
    config = load_config(tmp_path)
    assert write_version(open_store(config), 2, tmp_path / "exported").checksum() == GOLDEN_CHECKSUM
    steps = subscribe(tmp_path, Step, follow=True)

    async def next_step():
        return (await anyio.to_thread.run_sync(next, steps, abandon_on_cancel=True)).step

    assert [await next_step(), await next_step()] == [1, 2]
    async with RunFolder(tmp_path).own_broker(None, print) as broker:  # As `run` does. The subscriber must let go.
        async with join_run(with_settings(config, {"kafka.bootstrap_servers": broker.address}), "test") as bus:
            ledger = (await read_status(bus))["ledger"]
            assert (ledger["produced"], ledger["trained"], await tasks_lag(bus)) == (16, 16, 0)
            await bus.publish(step(bus.run_id, 3))
        assert await next_step() == 3
        steps.close()


async def test_archive_holds_nothing_newer_than_its_cut_and_outlasts_clean_up(
    make_kafka_config, tiny_model, tmp_path, monkeypatch
):
    common = [f"model.name={tiny_model}", "trainer.batch_groups=1", "trainer.checkpoint_every_s=0"]
    await deliver(config := make_kafka_config(*common, "steps=2", "trainer.keep_checkpoints=2"), range(3))
    await trainer.serve(config)
    take, read_checkpoint = archiving.LogBounds.take, archiving.read_checkpoint

    def read_and_clean_up(store, number):
        checkpoint = read_checkpoint(store, number)
        remove_checkpoints(store, [1])
        return checkpoint

    async def take_and_train_on(bus):
        cut = await take(bus)
        await trainer.serve(make_kafka_config(*common, "steps=3"))
        return cut

    monkeypatch.setattr(archiving, "read_checkpoint", read_and_clean_up)
    monkeypatch.setattr(archiving.LogBounds, "take", take_and_train_on)
    async with watch_run(config) as bus:
        index = await write_archive(bus, config, tmp_path / "run.zip")
        assert (index.step, index.version, index.records["decisions"], checkpoint_steps(bus.store)) == (2, 2, [3], [3])
        documents = [name for name in members(tmp_path / "run.zip") if name.startswith("store/") and ".json" in name]
        manifests = [f"store/manifests/0000000{n}.json" for n in range(3)]
        assert documents == ["store/checkpoints/00000002/checkpoint.json", *manifests, "store/run.json"]

        monkeypatch.undo()
        next((tmp_path / "store/deltas/00000003").iterdir()).unlink()
        with pytest.raises(RunError, match=r"deltas/00000003.* is not in the store"):
            await write_archive(bus, config, tmp_path / "broken.zip")
    assert not list(tmp_path.glob("*broken*"))


@pytest.mark.parametrize(
    ("horizon", "kept", "steps"), [([], [], [1, 2, 3]), (["store.replay_horizon_steps=1"], [2], [3])]
)
async def test_small_archive_keeps_only_the_checkpoint_that_a_replay_starts_from(
    make_kafka_config, tiny_model, tmp_path, horizon, kept, steps
):
    often = ["trainer.checkpoint_every_s=0", "weights.snapshot_every=2", *horizon]
    await deliver(
        config := make_kafka_config(f"model.name={tiny_model}", "steps=3", "trainer.batch_groups=1", *often), range(3)
    )
    await trainer.serve(config)
    async with watch_run(config) as bus:
        await write_archive(bus, config, tmp_path / "run.zip", small=True)
    shutil.rmtree(tmp_path / "store")
    shutil.unpack_archive(tmp_path / "run.zip", tmp_path)
    assert checkpoint_steps(open_store(config)) == kept
    assert [each.step for each in (await replayed(config, verify=True)).steps if each.matches] == steps


def rewritten(change, compression=zipfile.ZIP_STORED):
    def make(path):
        files = members(GOLDEN)
        change(files)
        with zipfile.ZipFile(path, "w", compression) as archive:
            for name, data in files.items():
                archive.writestr(name, data)

    return make


def with_index(**changes):
    return rewritten(lambda f: f.update({"archive.json": json.dumps(json.loads(f["archive.json"]) | changes)}))


def with_member(name, edit=lambda _: b"x"):
    return rewritten(lambda files: files.update({name: edit(files.get(name))}))


def with_flipped_bit(path):
    data = bytearray(GOLDEN.read_bytes())
    data[data.index(b"SEWS") + 100] ^= 1
    path.write_bytes(data)


def with_huge_member(path):
    shutil.copy(GOLDEN, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.getinfo("store/run.json").file_size = 2**60
        archive.comment = b"so that the directory is written again"


def without(prefix):
    return rewritten(lambda files: files.pop(next(name for name in files if name.startswith(prefix))))


BAD = {
    "absent": (lambda path: None, "cannot read"),
    "truncated": (lambda path: path.write_bytes(GOLDEN.read_bytes()[:-200]), "cut short, or is not a run's archive"),
    "flipped": (with_flipped_bit, "Bad CRC-32"),
    "another-zip": (without("archive.json"), "it has no archive.json"),
    "newer": (with_index(schema_version=2), r"from a newer release \(schema_version"),
    "climbs": (with_member("store/../../outside"), "has no place in a run"),
    "absolute": (with_member("/store/run.json"), "has no place in a run"),
    "code": (with_member("model/module.py"), "has no place in a run"),
    "escapes": (with_member("\x1b[2J"), r"\\x1b\[2J has no place"),
    "name": (with_index(name="../x"), "name: write it as"),
    "settings": (with_index(settings={"steps": -1}), "bad config: steps"),
    "commit": (with_index(commits={"7": {"offset": 1, "note": ""}}), "commits lie beyond"),
    "lost-shard": (without("store/deltas"), "not those that archive.json counts"),
    "short-shard": (rewritten(lambda f: f.update({n: b"" for n in f if "deltas" in n})), "missing or cut short"),
    "lost-record": (with_member("log/steps", lambda log: log.split(b"\n", 2)[2]), "steps has 1 records, where 2"),
    "short-record": (with_member("log/masks", lambda log: log[:-5]), "a record is cut short"),
    "huge-record": (with_member("log/steps", lambda log: log.replace(b'"size":', b'"size":9999999')), "size"),
    "another-store": (with_index(run_id="other"), "its store is not the one"),
    "bzip2": (rewritten(lambda _: None, zipfile.ZIP_BZIP2), "compressed in another way"),
    "bomb": (with_huge_member, "unpacks to 1,152,921,504,606,"),
}


@pytest.mark.parametrize("name", BAD)
async def test_bad_archive_is_refused_and_leaves_nothing(tmp_path, name):
    make, message = BAD[name]
    make(tmp_path / "bad.zip")
    with pytest.raises(RunError, match=message):
        await restore_archive(tmp_path / "bad.zip", tmp_path / "run", print)
    assert {path.name for path in tmp_path.iterdir()} <= {"bad.zip"}


def test_archive_cannot_choose_a_broker_a_store_or_an_interpreter(tmp_path):
    chosen = {
        "kafka.bootstrap_servers": "127.0.0.1:1",
        "store.url": "/",
        "sglang.python": "sh",
        "tasks.import_path": "/",
    }
    with_index(settings=chosen | {"seed": 5, "a.later_key": 1})(tmp_path / "run.zip")
    with zipfile.ZipFile(tmp_path / "run.zip") as archive:
        config = restoring._config(archive, restoring._read_index(archive), tmp_path)
    assert (config.kafka.bootstrap_servers, config.sglang.python, config.tasks.import_path) == (None, None, None)
    assert (config.seed, config.store.url) == (5, str(tmp_path / "store"))


async def test_nothing_that_exists_is_overwritten(story, tmp_path):
    (tmp_path / "kept").write_text("mine")
    with pytest.raises(RunError, match="already exists"):
        await restore_archive(GOLDEN, tmp_path, print)
    assert "already exists" in cli("archive", story, "-o", tmp_path / "kept", check=False).stderr
    assert (tmp_path / "kept").read_text() == "mine"

"""The monitor as a process, on a real broker."""

from contextlib import asynccontextmanager
from pathlib import Path

import pytest
from aiokafka import AIOKafkaProducer

from swe_events.bus import join_run
from swe_events.bus.clients import kafka_client
from swe_events.events import Dropped, KeepSets, Segment, wire
from swe_events.monitoring import drilldown, queries
from swe_events.monitoring.following import FollowedRun
from swe_events.monitoring.index import open_index
from swe_events.monitoring.vocabulary import Vocabulary
from swe_events.runs.status import read_status
from swe_events.service.http import listen
from swe_events.store import open_store
from tests.builders import assignment, episode_events, group_events
from tests.harness import cli, eventually, running
from tests.monitoring.logs import overview_once, publish_steps, record_evaluation
from tests.story import Story
from tests.versions import Versions

pytestmark = pytest.mark.anyio


def curve(overview, name):
    return dict(overview["curves"].get(name, ()))


async def test_monitor_waits_for_a_run_follows_it_and_counts_as_status_does(make_kafka_config, start_monitor):
    http, process = start_monitor(config := make_kafka_config())
    await eventually(lambda: "no run has started" in str(http.get("/api/overview").json()["problems"]))
    assert (http.get("/healthz").status_code, http.get("/api/step?step=1").status_code) == (200, 503)
    async with join_run(config, "trainer") as bus:
        story = Story(bus.run_id)
        await bus.publish(*story.start(), assignment(9, bus.run_id))
        await publish_steps(bus, story, 2)
        drop = {"group": 4, "trajectory_ids": ["4-a-0"], "reason": "stale", "detail": "too old", "replace": False}
        waiting = group_events(4, run_id=bus.run_id)
        await bus.publish(*waiting, *waiting, Dropped(run_id=bus.run_id, epoch=0, **drop))
        async with kafka_client(AIOKafkaProducer, config.kafka) as producer:
            for group in (0, 7):  # Damaged, under the headers of a trajectory that exists and of one that does not.
                named = wire.headers(episode_events(group, 0, run_id=bus.run_id)[-1])
                headers = [(name, text.encode()) for name, text in named.items()]
                await producer.send_and_wait(bus.topic_name("trajectories"), b"{", headers=headers)
            await producer.send_and_wait(bus.topic_name("trajectories"), b"no headers")
        await bus.history("trajectories")  # As the trainer does, which dead-letters them.
        record_evaluation(bus.store, 2, 0.75)
        bus.store.put("evals/damaged.json", b"{")

        ledger = {"produced": 10, "trained": 8, "dropped": {"stale": 1}, "waiting": 1}
        seen = await overview_once(
            http,
            lambda seen: (
                (seen["run"]["ledger"], seen["run"]["dead_letters"]) == (ledger, 3)
                and seen["run"]["tasks_lag"]
                and curve(seen, "held_out")
            ),
        )
        assert (await read_status(bus.read_only))["ledger"] == ledger
        assert (seen["run"]["dead_letters"], seen["run"]["tasks_lag"], curve(seen, "held_out")) == (3, 1, {2: 0.75})
        assert [(drop["group"], drop["detail"]) for drop in seen["run"]["drops"]["rows"]] == [(4, "too old")]
        assert http.get("/api/episode?id=0-a-0").json()["reward"] == 1

        await bus.publish(*story.take(reward=0.125))
        await overview_once(http, lambda seen: curve(seen, "reward").get(3) == 0.125)

    refusals = [
        "step?step=99",
        "step?step=-1",
        f"step?step={'9' * 99}",
        "episode?id=9-z-9",
        "tokens?id=0-a-0&segment=1",
    ]
    assert [http.get(f"/api/{each}").status_code for each in refusals] == [404, 400, 400, 404, 404]
    assert http.get("/api/overview", headers={"host": "rebound.example"}).status_code == 400
    assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()


async def test_second_start_reads_on_from_its_index_and_a_damaged_index_is_built_again(
    make_kafka_config, start_monitor, tmp_path
):
    async with join_run(config := make_kafka_config(), "trainer") as bus:
        story = Story(bus.run_id)
        await bus.publish(*story.start())
        for steps in (2, 4, 6):
            await publish_steps(bus, story, 2)
            http, process = start_monitor(config)
            ledger = {"produced": 4 * steps, "trained": 4 * steps, "dropped": {}, "waiting": 0}
            seen = await overview_once(http, lambda seen, ledger=ledger: seen["run"]["ledger"] == ledger)
            assert list(curve(seen, "reward")) == list(range(1, steps + 1))
            process.kill()
            process.wait()
            for file in (tmp_path / "index").glob("*.sqlite*") if steps == 4 else ():
                file.write_bytes(b"no database" * 1000)


async def test_beyond_loopback_the_data_needs_a_token(make_kafka_config, start_monitor, monkeypatch):
    def statuses(token):
        routes = ("/", "/healthz", "/metrics", "/api/overview", "/api/curves", "/api/search")
        return [http.get(route, headers={"authorization": f"Bearer {token}"}).status_code for route in routes]

    # Another name of this machine's loopback, which the monitor cannot know to be one.
    http, process = start_monitor(make_kafka_config("monitor.host='127.1'"))
    assert (statuses("wrong"), statuses(process.token)) == ([200] * 3 + [401] * 3, [200] * 5 + [503])
    monkeypatch.setenv("SWE_EVENTS_MONITOR_TOKEN", "mine")
    http, _ = start_monitor(make_kafka_config())
    assert (statuses("wrong"), statuses("mine")) == ([200] * 2 + [401] * 4, [200] * 5 + [503])


@asynccontextmanager
async def followed(bus, folder):
    with open_index(folder, bus.run_id) as index:
        run = FollowedRun(bus.read_only, index)
        async with running(run.follow, lambda: None):
            await eventually(lambda: run.indexed_share == 1)
            yield run


async def test_step_lists_episodes_in_the_batchs_order_however_they_arrived(make_kafka_config, tmp_path):
    async with join_run(make_kafka_config(), "rollout") as bus:
        story = Story(bus.run_id)
        await bus.publish(*reversed([event for group in (0, 1) for event in group_events(group, run_id=bus.run_id)]))
        await bus.publish(*story.start(), *story.take())
        async with followed(bus, tmp_path) as run:
            groups = drilldown.step_page(run.index.db, 1, 0)["groups"]
    ids = [[episode["id"] for episode in group["episodes"]] for group in groups]
    assert ids == [["0-a-0", "0-a-1"], ["1-a-0", "1-a-1"]]


async def test_steps_come_in_whole_groups_and_tokens_carry_what_was_recorded(
    make_kafka_config, tiny_model, monkeypatch, tmp_path
):
    monkeypatch.setattr(drilldown, "EPISODES_PER_PAGE", 3)
    monkeypatch.setattr(drilldown, "TOKENS_PER_PAGE", 3)
    async with join_run(make_kafka_config(), "rollout") as bus, followed(bus, tmp_path) as run:
        Versions(bus.store, tiny_model)
        story, db = Story(bus.run_id, groups=3), run.index.db
        await bus.publish(*story.start())
        await publish_steps(bus, story, 1)
        await eventually(lambda: queries.ledger(db)["trained"] == 6 and db.execute("SELECT 1 FROM batches").fetchone())
        pages = [drilldown.step_page(db, 1, start) for start in (0, 4)]
        assert [([each["group"] for each in page["groups"]], page["stop"]) for page in pages] == [([0, 1], 4), ([2], 6)]

        masks, trajectory = episode_events(9, 0, run_id=bus.run_id)
        spans = [{"version": 3, "start": 0, "end": 1}, {"version": 4, "start": 1, "end": 2}]
        second = Segment(token_ids=[3, 5, 15, 9, 2**40], loss_mask=[0, 0, 1, 0, 1], log_probs=[-2, -3], versions=spans)
        keep_sets = KeepSets.from_lists([[5], [2], [15, 1, 2], [1, 2, 3, 4]])
        await bus.publish(
            masks.model_copy(update={"keep_sets": keep_sets}),
            trajectory.model_copy(update={"segments": [*trajectory.segments, second]}),
        )
        await eventually(
            lambda: queries.ledger(db)["waiting"] and len(db.execute("SELECT 1 FROM masks").fetchall()) == 7
        )
        assert [
            each for start in (0, 3) for each in (await drilldown.token_page(run, "9-a-0", 1, start))["tokens"]
        ] == [
            {"id": 3, "text": "def"},
            {"id": 5, "text": " f"},
            {"id": 15, "text": " x", "log_prob": -2, "keep_set": 3, "version": 3},
            {"id": 9, "text": "#"},
            {"id": 2**40, "text": f"[{2**40}]", "log_prob": -3, "keep_set": 4, "version": 4},
        ]


def test_character_that_spans_tokens_is_shown_once_and_whole(make_config, tmp_path):
    from tests.talker import byte_tokenizer, make_talker

    store, model = open_store(make_config()), make_talker(tmp_path / "model", [["Hello"]])
    assert Vocabulary(store).texts([7]) == ["[7]"]
    Versions(store, model)
    assert Vocabulary(store).texts(byte_tokenizer().encode("a€<|im_end|>")) == ["a", "", "", "€", "<|im_end|>"]


def test_taken_port_is_named(kafka, tmp_path):
    (tmp_path / "run.toml").write_text(f'kafka.bootstrap_servers = "{kafka}"')
    with listen("127.0.0.1", 0, "") as taken:
        result = cli("monitor", tmp_path / "run.toml", f"--set=monitor.port={taken.getsockname()[1]}", check=False)
    assert result.returncode == 2 and result.stderr.endswith("choose another monitor.port\n")

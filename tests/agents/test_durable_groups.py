"""Groups that are shared between workers, on a real broker and store, with scripted replies."""

import anyio
import pytest

from swe_events.bus import join_run
from swe_events.bus.work_queue import Superseded
from swe_events.events import Costs, Failure, VersionPublished
from swe_events.models.tokenizer import Tokenizer
from swe_events.producers.feeder import Feeder
from swe_events.rollout.agents.agent import Rollout
from swe_events.rollout.durable import DurableGroup
from swe_events.rollout.grading.score import Score
from swe_events.rollout.proxy.chat import Chat, ChatMessage, Refusal
from swe_events.rollout.proxy.template import ChatTemplate
from swe_events.tasks.splits import load_tasks
from tests.builders import SAMPLING, assignment
from tests.scripted import scripted_session
from tests.talker import make_talker

pytestmark = pytest.mark.anyio


def finished(detail):
    return Rollout(SAMPLING, Score(None, failure=Failure(reason="harness_error", detail=detail)), Costs())


@pytest.fixture
async def bus(make_kafka_config):
    async with join_run(make_kafka_config(), "test") as joined:
        yield joined


async def test_finished_episode_is_never_run_again_whatever_became_of_its_siblings(bus):
    started = []

    async def first_worker(index, _):
        if index:
            while not bus.store.keys("episodes/0/results"):
                await anyio.sleep(0.01)
            raise OSError("its disk broke")
        return finished("first")

    async def second_worker(index, _):
        started.append(index)
        return finished("second")

    group = DurableGroup(bus, assignment(0, bus.run_id))
    with pytest.raises(ExceptionGroup):
        await group.complete(first_worker)
    assert await bus.history("trajectories") == []
    for _ in range(2):
        await group.complete(second_worker)
    assert started == [1] and [each.failure.detail for each in await bus.history("trajectories")] == ["first", "second"]
    assert bus.store.keys("episodes") == ["episodes/0/published"]


async def test_split_group_is_published_whole_by_the_worker_that_finishes_it(bus):
    async def worker(index, _):
        return finished(str(index))

    counts = []
    for index in (2, 0, 1):
        await DurableGroup(bus, assignment(0, bus.run_id, size=3).model_copy(update={"index": index})).complete(worker)
        counts.append(len(await bus.history("trajectories")))
    assert counts == [0, 0, 3]


async def test_worker_that_was_replaced_stops_at_its_next_turn(bus, tmp_path):
    template = ChatTemplate(Tokenizer(make_talker(tmp_path / "model", [["x"]])))
    question = Chat([ChatMessage("user", "a")])
    group = DurableGroup(bus, assignment(0, bus.run_id, size=1))
    first_turn_taken, taken_over, first_has_stopped = anyio.Event(), anyio.Event(), anyio.Event()

    async def first_worker(_, journal):
        session, _ = scripted_session(template, ["One.", "Two."])
        session.journal = journal
        await session.reply(question)
        first_turn_taken.set()
        await taken_over.wait()
        with pytest.raises(Refusal):
            await session.reply(question)
        await session.until_over()

    async def second_worker(_, journal):
        session, _ = scripted_session(template)
        session.journal = journal
        taken_over.set()
        await first_has_stopped.wait()
        return finished((await session.reply(question)).message.content)

    async def take_over():
        await first_turn_taken.wait()
        await group.complete(second_worker)

    async with anyio.create_task_group() as workers:
        workers.start_soon(take_over)
        with pytest.RaisesGroup(Superseded):
            await group.complete(first_worker)
        first_has_stopped.set()
    assert [each.failure.detail for each in await bus.history("trajectories")] == ["One."]
    assert [(each.turns, each.turn and each.turn.content) for each in await bus.history("turns")] == [
        (1, "One."),
        (1, None),
    ]


def test_feeder_spreads_a_split_group_and_completes_one_that_it_released_in_part(make_config, tiny_tasks):
    settings = ["rollout.split_groups=true", "sampling.group_size=4", "trainer.batch_groups=2", "steps=1"]
    config = make_config(f"tasks.file={tiny_tasks}", *settings)

    def released_after(events):
        feeder = Feeder(config, load_tasks(config.tasks), "run")
        version = VersionPublished(
            run_id="run", epoch=0, version=0, step=0, manifest_key="", checksum="", delta_bytes=0
        )
        for event in (version, *events):
            feeder.observe(event)
        return feeder.release()

    released = released_after([])
    assert [each.work_number for each in released] == list(range(8))
    rest = released_after(released[:6])
    assert [(each.id, each.task, each.sampling) for each in rest] == [
        (each.id, each.task, each.sampling) for each in released[6:]
    ]

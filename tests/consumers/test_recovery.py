import random
import shutil
import signal
import subprocess
import threading
import time

import anyio
import pytest

from swe_events.bus import Bus, join_run
from swe_events.bus.work_queue import work_on
from swe_events.config.loading import to_toml
from swe_events.config.settings import TrainerConfig
from swe_events.consumers import trainer
from swe_events.events import Assignment, Costs, TrainerStarted
from swe_events.producers import feeder
from swe_events.runs.checkpoint_index import checkpoint_steps, newest_checkpoint
from swe_events.store.folder import FolderStore
from swe_events.trainer.batching.buffer import Buffer
from swe_events.trainer.checkpoints.checkpointer import Checkpointer
from swe_events.trainer.distributed import Ranks
from swe_events.trainer.rank import TrainerRank
from swe_events.weights.publishing import Publisher
from tests.builders import group_events
from tests.consumers.driving import Crash, deliver, failure_of, history, outcome
from tests.harness import COMMAND, running, wait_for_event

pytestmark = pytest.mark.anyio

EVERY_STEP = ("trainer.checkpoint_share=1", "trainer.checkpoint_every_s=0")
PUBLISH_SEQUENCE = [
    *("decisions 3", "store/deltas/00000003/", "store/manifests/00000003", "weights 3", "steps 3"),
    *("rank-0/checkpoints/00000003/", "rank-0/checkpoints/00000003/checkpoint.json"),
    *("store/checkpoints/00000003/", "store/checkpoints/00000003/checkpoint.json"),
]


async def crash_after(config, monkeypatch, last_effect):
    """Like a killed process, it has no effect after that one, from any thread."""
    died = threading.Event()

    def guarded(write):
        def guard(store, key, data):
            if died.is_set():
                raise Crash
            written = write(store, key, data)
            if last_effect in f"{store.url}/{key}":
                died.set()
            return written

        return guard

    async def publish(bus, event, *more, real=Bus.publish):
        if died.is_set():
            raise Crash
        await real(bus, event, *more)
        if last_effect == f"{event.topic} {getattr(event, 'step', '')}":
            died.set()

    with monkeypatch.context() as patch:
        patch.setattr(Bus, "publish", publish)
        for name in ("put", "put_if_absent"):
            patch.setattr(FolderStore, name, guarded(getattr(FolderStore, name)))
        assert isinstance(await failure_of(config), Crash)


@pytest.mark.parametrize(
    ("last_effect", "settings"),
    [(each, EVERY_STEP) for each in PUBLISH_SEQUENCE]
    + [(each, ["trainer.checkpoint_share=0"]) for each in PUBLISH_SEQUENCE[:5:2]],
)
async def test_crash_after_each_write_of_a_step_changes_nothing(
    configure, undisturbed, monkeypatch, last_effect, settings
):
    config = configure(*settings)
    await deliver(config, range(8))
    await crash_after(config, monkeypatch, last_effect)
    await trainer.serve(config)
    assert await outcome(config) == undisturbed


@pytest.mark.parametrize(("is_damaged", "resumed_after"), [(False, 2), (True, 0)])
async def test_local_checkpoint_is_used_unless_it_is_damaged(
    configure, undisturbed, monkeypatch, is_damaged, resumed_after
):
    config = configure("trainer.checkpoint_share=1")
    await deliver(config, range(8))
    await crash_after(config, monkeypatch, "rank-0/checkpoints/00000002/checkpoint.json")
    for part in config.trainer.local_dir.glob("*/*/checkpoints/*/" + "?" * 32) if is_damaged else ():
        part.write_bytes(part.read_bytes()[:-1] + b"?")
    await trainer.serve(config)
    starts = [each for each in await history(config, "decisions") if isinstance(each, TrainerStarted)]
    assert (starts[-1].resumed_after, await outcome(config)) == (resumed_after, undisturbed)
    assert not list(config.trainer.local_dir.iterdir())


def test_short_steps_are_checkpointed_less_often_than_long_ones(monkeypatch):
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    checkpointer = Checkpointer(TrainerConfig(), None, None, Ranks(None), size=2_000_000_000)
    due = []
    for clock[0] in (5, 60, 600):
        due.append(checkpointer.due())
    assert due == [[], ["disk"], ["disk", "store"]]


@pytest.mark.parametrize("publishing_fails", [False, True])
async def test_next_step_runs_while_a_version_is_published_but_no_checkpoint_passes_it(
    configure, undisturbed, monkeypatch, publishing_fails
):
    config = configure(*EVERY_STEP)
    trained = threading.Event()
    seen = []
    train, publish_next = TrainerRank.train, Publisher.publish_next

    def watched_train(rank, decision, *arguments):
        result = train(rank, decision, *arguments)
        if decision.step == 3:
            trained.set()
        return result

    def slow_publish(publisher, previous, base, weights, step):
        if step == 2:
            seen.append((trained.wait(60), checkpoint_steps(publisher.store)))
            if publishing_fails:
                raise Crash
        return publish_next(publisher, previous, base, weights, step)

    await deliver(config, range(8))
    with monkeypatch.context() as patch:
        patch.setattr(TrainerRank, "train", watched_train)
        patch.setattr(Publisher, "publish_next", slow_publish)
        if publishing_fails:
            assert isinstance(await failure_of(config), Crash)
            assert [step.step for step in await history(config, "steps")] == [1]
            patch.undo()
        await trainer.serve(config)
    assert seen in ([(True, [])], [(True, [1])])
    assert await outcome(config) == undisturbed


async def test_trainer_stopped_with_half_a_batch_read_resumes_from_its_checkpoint(configure, undisturbed):
    config = configure()
    await deliver(config, range(5))
    async with join_run(config, "test") as bus:
        async with running(trainer.serve, config):
            await wait_for_event(bus, "steps", step=2)
            await anyio.sleep(0.5)
        checkpoint = newest_checkpoint(bus.store)
    assert (checkpoint.step, {each.id for each in checkpoint.positions}) == (2, {"4-a-0", "4-a-0.masks"})
    await deliver(config, range(5, 8))
    await trainer.serve(config)
    assert await outcome(config) == undisturbed


async def test_frozen_trainer_that_wakes_after_its_replacement_started_is_fenced(configure, undisturbed, tmp_path):
    config = configure(*EVERY_STEP)
    (tmp_path / "run.toml").write_text(to_toml(config, tmp_path))
    await deliver(config, range(2))
    with subprocess.Popen([*COMMAND, "trainer", tmp_path / "run.toml"], stderr=subprocess.PIPE, text=True) as old:
        try:
            async with join_run(config, "test") as bus:
                await wait_for_event(bus, "steps", step=1)
                old.send_signal(signal.SIGSTOP)
                async with anyio.create_task_group() as replacement:
                    replacement.start_soon(trainer.serve, config)
                    await deliver(config, range(2, 4))
                    await wait_for_event(bus, "steps", step=2)
                    old.send_signal(signal.SIGCONT)
                    last_words = (await anyio.to_thread.run_sync(lambda: old.communicate(timeout=60)))[1]
                    await deliver(config, range(4, 8))
        finally:
            old.kill()
    assert old.returncode == 2 and "a newer trainer (epoch 1) has taken over" in last_words
    assert await outcome(config) == undisturbed


@pytest.mark.parametrize("topic", ["decisions", "steps", "trajectories", "masks"])
async def test_log_that_lost_its_tail_is_named(configure, tmp_path, topic):
    """The topics are copied under another name, one of them without its last records."""
    whole = configure("steps=2")
    await deliver(whole, range(4))
    await trainer.serve(whole)
    shutil.copytree(tmp_path / "store", tmp_path / "copy")
    identity = tmp_path / "copy/run.json"
    identity.write_text(identity.read_text().replace(whole.name, f"{whole.name}-cut"))
    cut = configure(f"name={whole.name}-cut", f"store.url={tmp_path / 'copy'}")
    async with join_run(cut, "test") as bus:
        for each in ("decisions", "steps", "weights", "trajectories", "masks"):
            await bus.publish(*(await history(whole, each))[: -1 if each == topic else None])
        assert checkpoint_steps(bus.store) == [2]
    cause = str(await failure_of(cut))
    assert "lost its tail" in cause and f"{cut.name}.{topic}" in cause


async def test_backlog_waits_in_the_log_and_is_trained_whatever_its_order(configure, undisturbed, monkeypatch):
    config, held, add = configure("trainer.buffer_batches=1"), [], Buffer.add

    def counting(buffer, *arguments):
        is_kept = add(buffer, *arguments)
        held.append(len(buffer.held_record_ids()))
        return is_kept

    monkeypatch.setattr(Buffer, "add", counting)
    async with join_run(config, "test") as bus:
        events = [event for group in range(60) for event in group_events(group, run_id=bus.run_id)] * 2
        await bus.publish(*random.Random(0).sample(events, len(events)))
    await trainer.serve(configure("trainer.buffer_batches=1", "steps=2"))
    await trainer.serve(config)
    assert max(held) == 2 * 2 * 2  # Groups, their episodes, and two records for each.
    assert await outcome(config) == undisturbed | {
        "ledger": {"produced": 120, "trained": 16, "dropped": {}, "waiting": 104}
    }


async def test_lengths_trained_match_lengths_produced_also_after_a_restart(configure, tiny_tasks):
    config = configure(f"tasks.file={tiny_tasks}", "steps=8", "trainer.batch_groups=4", "trainer.max_staleness=1")

    async def roll_out(task):
        length = round(100 ** (task.group * 5 % 8 / 7))
        await anyio.sleep(length / 125)
        events = group_events(task.group, run_id=bus.run_id, version=task.min_version)
        await bus.publish(*(each.model_copy(update={"costs": Costs(sampled_tokens=length)}) for each in events))

    async with (
        join_run(config, "rollout") as bus,
        running(feeder.serve, config),
        running(work_on, bus, Assignment, roll_out, 32),
    ):
        async with running(trainer.serve, config):
            await wait_for_event(bus, "steps", step=3)
        await anyio.sleep(0.3)  # The short ones pile up.
        await trainer.serve(config)
        await anyio.sleep(1)
        lengths = {each.id: each.costs.sampled_tokens for each in await bus.history("trajectories")}
        trained = [lengths[name] for step in await bus.history("steps") for name in step.trajectory_ids]
    assert (min(trained), max(trained)) == (1, 100) and sorted(trained) == sorted(lengths.values())

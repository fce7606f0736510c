import anyio
import pytest

from swe_events.bus import Bus, join_run
from swe_events.consumers import trainer
from swe_events.consumers.trainer import checkpoints
from swe_events.errors import RunError, root_cause
from swe_events.events import BatchChosen, EngineStatus, Step, VersionPublished
from swe_events.stack.status import read_status
from swe_events.store import open_store
from swe_events.weights.chain import read_manifest, write_version
from swe_events.weights.publishing import Fenced, Publisher
from tests.builders import group_events
from tests.harness import running, wait_for_event

pytestmark = pytest.mark.anyio


@pytest.fixture
def configure(make_kafka_config, tiny_model):
    common = ["steps=4", "trainer.batch_groups=2", "trainer.max_staleness=8", "trainer.learning_rate=1e-2"]
    return lambda *overrides: make_kafka_config(f"model.name={tiny_model}", *common, *overrides)


async def deliver(config, groups, **options):
    async with join_run(config, "test") as bus:
        await bus.publish(*(event for group in groups for event in group_events(group, run_id=bus.run_id, **options)))


async def outcome(config):
    async with join_run(config, "test") as bus:
        checkpoint = checkpoints.read(bus.store, checkpoints.steps(bus.store)[-1])
        return {
            "steps": [(step.step, step.trajectory_ids) for step in await bus.history("steps")],
            "versions": [(event.version, event.checksum) for event in await bus.history("weights")],
            "masters_and_optimiser": [part.checksum for part in checkpoint.parts],
            "ledger": (await read_status(bus))["ledger"],
        }


@pytest.fixture
async def undisturbed(configure, tmp_path):
    config = configure(f"name={configure().name}-twin", f"store.url={tmp_path / 'twin'}")
    await deliver(config, range(8))
    await trainer.serve(config)
    return await outcome(config)


async def failure_of(config):
    with pytest.raises(Exception) as raised:
        await trainer.serve(config)
    return root_cause(raised.value)


async def test_duplicates_and_second_attempts_are_trained_once(configure, undisturbed):
    for attempt in "aab":
        await deliver(configure(), range(8), attempt=attempt)
    await trainer.serve(configure("trainer.checkpoint_every_s=0"))
    result = await outcome(configure())
    assert result.pop("ledger") == {"produced": 32, "trained": 16, "dropped": {"superseded": 16}, "waiting": 0}
    assert undisturbed.pop("ledger") == {"produced": 16, "trained": 16, "dropped": {}, "waiting": 0}
    assert result == undisturbed
    assert len({checksum for _, checksum in result["versions"]}) == 5


class Crash(Exception):
    pass


@pytest.mark.parametrize("checkpoint_every_s", [0, 1000])
@pytest.mark.parametrize(
    ("kind", "sent"), [(BatchChosen, True), (VersionPublished, False), (Step, False), (Step, True)]
)
async def test_crash_around_any_event_of_a_step_changes_nothing(
    configure, undisturbed, monkeypatch, kind, sent, checkpoint_every_s
):
    config, publish = configure(f"trainer.checkpoint_every_s={checkpoint_every_s}"), Bus.publish

    async def crashing(bus, event):
        if not (doomed := isinstance(event, kind) and event.step == 3) or sent:
            await publish(bus, event)
        if doomed:
            raise Crash

    await deliver(config, range(8))
    with monkeypatch.context() as patch:
        patch.setattr(Bus, "publish", crashing)
        assert isinstance(await failure_of(config), Crash)
    await trainer.serve(config)
    assert await outcome(config) == undisturbed


async def test_trainer_stopped_with_half_a_batch_read_resumes_from_its_checkpoint(configure, undisturbed):
    config = configure()
    await deliver(config, range(5))
    async with join_run(config, "test") as bus:
        async with running(trainer.serve, config):
            await wait_for_event(bus, "steps", step=2)
        checkpoint = checkpoints.read(bus.store, checkpoints.steps(bus.store)[-1])
    assert (checkpoint.step, {each.id for each in checkpoint.positions}) == (2, {"4-a-0", "4-a-0.masks"})
    await deliver(config, range(5, 8))
    await trainer.serve(config)
    assert await outcome(config) == undisturbed


async def test_trainer_that_was_replaced_is_fenced(configure, undisturbed):
    config, failures = configure(), []

    async def old_trainer():
        failures.append(await failure_of(config))

    await deliver(config, range(2))
    async with join_run(config, "test") as bus, anyio.create_task_group() as trainers:
        trainers.start_soon(old_trainer)
        await wait_for_event(bus, "steps", step=1)
        trainers.start_soon(trainer.serve, config)
        await wait_for_event(bus, "decisions", kind="start", epoch=1)
        await deliver(config, range(2, 8))
    assert isinstance(failures[0], Fenced)
    assert await outcome(config) == undisturbed


async def test_version_is_published_every_k_steps_and_at_the_end(configure):
    config = configure("weights.publish_every=3")
    await deliver(config, range(8))
    await trainer.serve(config)
    async with join_run(config, "test") as bus:
        assert [read_manifest(bus.store, version).step for version in range(3)] == [0, 3, 4]
        assert [step.metrics.staleness for step in await bus.history("steps")] == [0, 1, 2, 3]


async def test_grader_that_always_fails_ends_the_run_with_its_cause(configure):
    await deliver(configure(), range(50), rewards=(None, None))
    failure = await failure_of(configure())
    assert isinstance(failure, RunError)
    assert str(failure) == "50 groups in a row were dropped, the last as reward_error: it raised"


async def test_change_of_model_precision_on_resume_is_refused(configure):
    await deliver(configure(), range(2))
    await trainer.serve(configure("steps=1"))
    assert "model.dtype = bfloat16, which cannot change" in str(await failure_of(configure("model.dtype=float32")))


@pytest.mark.parametrize(("served", "oldest_snapshot"), [(None, 4), (3, 2)])
async def test_clean_up_spares_the_replay_horizon_and_live_versions(configure, on_s3, served, oldest_snapshot):
    settings = [*on_s3, "store.replay_horizon_steps=2", "trainer.checkpoint_every_s=0", "weights.snapshot_every=2"]
    config = configure(*settings, "steps=7")
    await deliver(config, range(16))
    async with join_run(config, "test") as bus:
        await bus.publish(EngineStatus(run_id=bus.run_id, cluster="far", engine="one", version=served, checksum=None))
        await trainer.serve(config)
        assert checkpoints.steps(bus.store) == [5, 6, 7]
        assert min(int(key.split("/")[1]) for key in bus.store.keys("snapshots")) == oldest_snapshot
        await trainer.serve(configure(*settings, "steps=8"))
        assert read_manifest(bus.store).step == 8


@pytest.mark.parametrize("change", ["steps=2", "trainer.max_staleness=1"])
async def test_resume_that_could_never_publish_its_last_steps_is_refused(configure, change):
    await deliver(configure(), range(4))
    async with join_run(configure(), "test") as bus, running(trainer.serve, configure("weights.publish_every=3")):
        await wait_for_event(bus, "steps", step=2)
    assert "resume with steps = 3 or more and trainer.max_staleness = 2" in str(await failure_of(configure(change)))


async def test_version_that_a_replaced_trainer_finishes_late_stands(configure, monkeypatch, tmp_path):
    config, publish_next = configure("steps=2"), Publisher.publish_next

    def crashing(*_):
        raise Crash

    def beaten_to_it(publisher, previous, base, weights, step):
        if step == 1:
            publish_next(publisher, previous, base, base, step)
        return publish_next(publisher, previous, base, weights, step)

    await deliver(config, range(4))
    monkeypatch.setattr(Publisher, "publish_next", crashing)
    assert isinstance(await failure_of(config), Crash)
    monkeypatch.setattr(Publisher, "publish_next", beaten_to_it)
    await trainer.serve(config)
    store = open_store(config)
    first, second, third = (read_manifest(store, version).checksum for version in range(3))
    assert first == second != third == write_version(store, 2, tmp_path / "model").checksum()


OWN_FUNCTIONS = """
def reversed_advantage(rewards):
    return [sum(rewards) / len(rewards) - reward for reward in rewards]

def reversed_loss(log_probs, engine_log_probs, advantages, sequences):
    return (log_probs.detach() - engine_log_probs).exp().clamp(max=2) * advantages * log_probs

def too_few(rewards):
    return rewards[1:]

def one_number(log_probs, engine_log_probs, advantages, sequences):
    return log_probs.sum()
"""


@pytest.fixture
def own_functions(tmp_path):
    (tmp_path / "own_training.py").write_text(OWN_FUNCTIONS)
    return f"tasks.import_path={tmp_path}"


async def test_own_advantage_and_loss_that_cancel_out_train_like_ours(configure, undisturbed, own_functions):
    names = ["trainer.advantage=own_training:reversed_advantage", "trainer.loss=own_training:reversed_loss"]
    await deliver(configure(), range(8))
    await trainer.serve(configure(own_functions, *names))
    assert await outcome(configure()) == undisturbed


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("trainer.advantage=own_training:too_few", "return a finite number for each reward"),
        ("trainer.loss=own_training:one_number", "one loss for each token"),
    ],
)
async def test_faulty_own_function_is_named_and_its_step_is_not_executed_with_another(
    configure, own_functions, setting, cause
):
    await deliver(configure(), range(2))
    assert cause in str(await failure_of(configure(own_functions, setting)))
    assert "step 1 is on record with trainer." in str(await failure_of(configure()))

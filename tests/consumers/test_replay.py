import json

import pytest

from swe_events.bus import join_run, watch_run
from swe_events.config.loading import read_settings, to_toml, with_settings
from swe_events.consumers import trainer
from swe_events.errors import RunError, root_cause
from swe_events.events import Costs, Trajectory, Verdict
from swe_events.rl import schedule
from swe_events.run_state.eval_episodes import read_episodes
from swe_events.runs.forking import check_fork, copy_run
from swe_events.store import open_store
from swe_events.store.identity import claim_identity
from swe_events.trainer.learner import Learner
from swe_events.trainer.replay.plan import ReplayRequest
from swe_events.trainer.replay.runner import replay
from swe_events.weights.chain import read_manifest, write_version
from swe_events.weights.tensor_file import WEIGHTS_FILE, map_tensors
from swe_events.weights.tensors import Weights
from tests.builders import group_events, record_evaluation
from tests.consumers.driving import deliver, history, outcome
from tests.harness import cli

pytestmark = pytest.mark.anyio


async def replayed(config, *overrides, **options):
    changes = read_settings(None, overrides)
    return await replay(
        ReplayRequest(config, with_settings(config, changes), frozenset(changes), **options), lambda _: None
    )


async def trained(config, groups=range(8)):
    await deliver(config, groups)
    await trainer.serve(config)
    return config


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


async def test_run_whose_settings_changed_verifies_and_is_left_as_it_was(configure, tmp_path):
    await trained(configure("steps=2"))
    config = await trained(configure("trainer.learning_rate=1e-3", "weights.publish_every=2"))
    before = files_in(tmp_path / "store"), await history(config, "decisions", "dead-letters", "steps", "weights")
    report = await replayed(config, verify=True)
    assert [(step.step, step.matches) for step in report.steps] == [(1, True), (2, True), (3, None), (4, True)]
    assert before[0] == files_in(tmp_path / "store")
    assert len(before[1]) == len(await history(config, "decisions", "dead-letters", "steps", "weights"))


async def test_verify_names_the_first_step_that_differs(configure, tmp_path):
    config = await trained(configure())
    manifest = tmp_path / "store/manifests/00000003.json"
    manifest.write_text(manifest.read_text().replace(read_manifest(open_store(config), 3).checksum, "0" * 32))
    (tmp_path / "run.toml").write_text(to_toml(config, tmp_path))
    result = cli("replay", tmp_path / "run.toml", "--verify", check=False)
    assert result.returncode == 1 and "Step 3 is the first whose weights differ" in result.stdout
    assert [line.split()[-1] for line in result.stdout.splitlines()[2:5]] == ["same", "same", "other"]


@pytest.mark.parametrize(
    ("arithmetic", "error", "first_difference"), [(1, 0.01, None), (1, 1, 1), (schedule.ARITHMETIC, 0.01, 1)]
)
async def test_only_steps_of_another_arithmetic_are_compared_within_a_tolerance(
    configure, monkeypatch, arithmetic, error, first_difference
):
    exact_step = Learner._optimiser_step

    def longer_step(learner, grad_norm, settings):
        learning_rate = settings.learning_rate * (1 + error)
        exact_step(learner, grad_norm, settings.model_copy(update={"learning_rate": learning_rate}))

    with monkeypatch.context() as recording:
        recording.setattr(schedule, "ARITHMETIC", arithmetic)
        recording.setattr(Learner, "_optimiser_step", longer_step)
        config = await trained(configure("steps=1"))
    report = await replayed(config, verify=True)
    [step] = report.steps
    assert (step.matches, report.first_difference) == (False, first_difference)
    assert step.distance == (pytest.approx(error / (1 + error), abs=0.03) if arithmetic == 1 else None)


async def test_other_settings_give_what_a_run_that_changed_them_there_gives(configure, tmp_path):
    twin = [f"name={configure().name}-twin", f"store.url={tmp_path / 'twin'}"]
    await trained(configure(*twin, "steps=1"))
    changed = await trained(configure(*twin, "steps=3", "trainer.learning_rate=1e-4"))
    config = await trained(configure())
    report = await replayed(config, "trainer.learning_rate=1e-4", first=2, last=3, folder=tmp_path / "new")
    expected = [step.metrics.grad_norm for step in await history(changed, "steps")][1:]
    assert (
        [step.replayed.grad_norm for step in report.steps] == expected != [s.recorded.grad_norm for s in report.steps]
    )
    exported = Weights(map_tensors(tmp_path / "new/model" / WEIGHTS_FILE))
    assert exported.checksum() == read_manifest(open_store(changed)).checksum
    assert json.loads((tmp_path / "new/replay.json").read_text())["first_difference"] == 2


async def test_replay_starts_at_the_horizon_once_older_versions_are_removed(configure):
    pruned = ["store.replay_horizon_steps=1", "trainer.checkpoint_every_s=0", "weights.snapshot_every=2"]
    config = await trained(configure(*pruned))
    assert [(step.step, step.matches) for step in (await replayed(config, verify=True)).steps] == [(4, True)]
    with pytest.raises(Exception) as raised:
        await replayed(config, first=2)
    assert "the run has 4 to 4" in str(root_cause(raised.value))


@pytest.mark.parametrize("key", ["sampling.top_p", "trainer.batch_groups", "trainer.optimizer", "model.name"])
def test_setting_that_cannot_act_on_recorded_batches_is_refused(make_config, key):
    with pytest.raises(RunError, match=f"{key} cannot change"):
        ReplayRequest(make_config(), make_config(), frozenset([key]))


async def test_spike_is_traced_to_its_episode_and_token(configure):
    config = configure("trainer.learning_rate=1e-5", "trainer.importance=off")
    async with join_run(config, "test") as bus:
        for group in range(8):
            *events, last = group_events(group, (1.0, 0.0, 0.0, 500.0 if group == 2 else 0.0), run_id=bus.run_id)
            segment = last.segments[0].model_copy(update={"log_probs": [-1.0, -9.0 if group == 5 else 0.0]})
            await bus.publish(*events, last.model_copy(update={"segments": [segment]}))
    await trainer.serve(config)
    steep, apart = [(await replayed(config, explain=kind)).suspects for kind in ("grad_norm", "kl_mismatch")]
    assert (steep.step, steep.by_grad_norm[0].trajectory_id, steep.by_grad_norm[0].tokens[0].id) == (2, "2-a-3", 5)
    worst = apart.by_kl_mismatch[0]
    assert (apart.step, worst.trajectory_id, worst.tokens[0].text, worst.kl_share > 0.99) == (3, "5-a-3", "\n", True)


async def test_length_penalty_is_on_record_and_a_replay_can_change_it(configure):
    config = configure("length_penalty.mode=alternating", "length_penalty.phase_steps=2")
    async with join_run(config, "test") as bus:
        for event in (event for group in range(8) for event in group_events(group, (1.0, 1.0), run_id=bus.run_id)):
            spent = {"verdict": Verdict(passed=True), "costs": Costs(sampled_tokens=10 + 90 * event.index)}
            await bus.publish(event.model_copy(update=spent if isinstance(event, Trajectory) else {}))
    await trainer.serve(config)
    assert [bool(step.skipped) for step in await history(config, "steps")] == [True, True, False, False]
    assert [step.matches for step in (await replayed(config, verify=True)).steps] == [True] * 4
    assert [step.replayed.grad_norm for step in (await replayed(config, "length_penalty.mode=off")).steps] == [0] * 4


@pytest.mark.parametrize("step", [0, 2])
async def test_fork_goes_on_exactly_as_its_origin_did(configure, undisturbed, tmp_path, step):
    origin = await trained(configure())
    fork = configure(f"name={origin.name}-fork", f"store.url={tmp_path / 'fork'}", "seed=1")
    claim_identity(open_store(fork), fork.name, "origin")
    open_store(origin).put("evals/notes.txt", b"not ours")
    held_out = [record_evaluation(open_store(origin), version) for version in range(4)]
    with pytest.raises(RunError, match="cut off while it was copied"):
        await trainer.serve(fork)
    for _ in range(2):
        async with watch_run(origin) as source, join_run(fork, "fork", is_forking=True) as target:
            await copy_run(source, await check_fork(source, step), step, target)
    assert write_version(open_store(fork), step, tmp_path / "model").checksum() == undisturbed["versions"][step][1]
    assert [task.to_bytes() for task in read_episodes(open_store(fork), None)] == [held_out[step].to_bytes()]
    await trained(fork, range(2 * step, 8))
    assert await outcome(fork) == undisturbed == await outcome(origin)
    assert [each.matches for each in (await replayed(fork, verify=True)).steps] == [True] * 4

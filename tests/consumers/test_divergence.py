import pytest

from swe_events.consumers import trainer
from swe_events.errors import Outage
from swe_events.events import BatchChosen, Diverged
from swe_events.rl.divergence import MAX_TRIES, action_for
from swe_events.store import open_store
from swe_events.trainer.learner import Learner
from swe_events.weights.chain import latest_version
from tests.builders import STEP_SETTINGS
from tests.consumers.driving import deliver, failure_of, history, outcome
from tests.learning import load_learner

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(("rate", "cause"), [("1e30", ""), ("100", "a token's log-prob fell to")])
async def test_diverged_step_is_not_published_and_is_taken_again_at_a_lower_rate(configure, undisturbed, rate, cause):
    config = configure(f"trainer.learning_rate={rate}", "trainer.checkpoint_share=1", "trainer.checkpoint_every_s=0")
    await deliver(config, range(8))
    error = await failure_of(config)
    assert not isinstance(error, Outage) and f"training diverged at step 1: {cause}" in str(error)
    assert latest_version(open_store(config)) == 0 and await history(config, "steps") == []
    await trainer.serve(configure())
    assert await outcome(config) == undisturbed


@pytest.mark.parametrize("action", ["skip_batch", "lower_rate"])
async def test_trainer_goes_back_a_step_by_itself(configure, monkeypatch, action):
    config, updates, update = configure(f"trainer.on_divergence={action}"), [], Learner._optimiser_step

    def third_is_huge(learner, norm, settings):
        updates.append(settings)
        update(learner, norm, settings.model_copy(update={"learning_rate": 1e30}) if len(updates) == 3 else settings)

    monkeypatch.setattr(Learner, "_optimiser_step", third_is_huge)
    await deliver(config, range(10))
    assert isinstance(await failure_of(config), Outage)
    await trainer.serve(config)
    *_, third, _ = (event for event in await history(config, "decisions") if isinstance(event, BatchChosen))
    ledger = (await outcome(config))["ledger"]
    if action == "skip_batch":
        assert (third.groups, third.settings.learning_rate, ledger["dropped"]) == ([6, 7], 1e-2, {"diverged": 4})
    else:
        assert (third.groups, updates[-1].learning_rate, ledger["dropped"]) == ([4, 5], 1e-2 / 4, {})
    assert ledger["trained"] == 16 and ledger["produced"] == 16 + ledger["waiting"] + sum(ledger["dropped"].values())


@pytest.mark.parametrize("factor", [1, 1e4, 1e10, 1e20, 1e30, float("inf")])
def test_weights_that_have_blown_up_are_found_even_where_overflow_gives_zeros(tiny_model, factor):
    learner = load_learner(tiny_model)
    for master in learner.masters.values():
        master.data.mul_(factor)
    learner.round_masters()
    assert (learner.find_divergence(STEP_SETTINGS) is None) == (factor == 1)


def test_trainer_stops_trying_at_a_step_that_always_diverges(configure):
    settings, earlier = configure("trainer.on_divergence=skip_batch").trainer, []
    for _ in range(MAX_TRIES + 2):
        earlier.append(
            Diverged(run_id="", epoch=0, step=3, detail="", action=action_for(3, settings, earlier), peak_rate=1)
        )
    assert [event.action for event in earlier] == ["skip_batch"] * MAX_TRIES + ["stop", "skip_batch"]

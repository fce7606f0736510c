from collections import Counter
from itertools import count

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swe_events.bus import Position, Record
from swe_events.config import load_config
from swe_events.config.settings import TrainerConfig
from swe_events.events import BatchChosen, Dropped, Step, TrainerStarted, Trajectory
from swe_events.events.episodes import DURABLE_ATTEMPT
from swe_events.models.experts import ExpertShape
from swe_events.rl.schedule import step_settings
from swe_events.run_state.ledger import Decisions, Ledger, groups_to_release
from swe_events.trainer.batching.buffer import Buffer
from swe_events.trainer.batching.holders import Holders
from swe_events.trainer.episode import ModelLimits
from tests.builders import STEP_SETTINGS, episode_events, group_events
from tests.learning import ALONE

FRESH = {0: 0}
DENSE = ModelLimits(vocab_size=20, context_length=8)
ROUTES = [[[0, 0], [1, 2]]] * 3
MIXTURE = ModelLimits(20, 8, ExpertShape(layers=2, per_token=2, per_layer=4), routed_layers=[1])


class BufferOfEvents(Buffer):
    """A buffer with the holder of its records."""

    def __init__(self, config, limits):
        self.holders, self.offsets = Holders(None, "run", ALONE, limits), count()
        super().__init__(config, self.holders.find_error)

    def add(self, event, now):
        position = Position(topic=event.topic, partition=0, offset=next(self.offsets), id=event.id)
        return super().add(self.holders._keep(Record(event, position)), now)

    def next_batch(self, *times):
        batch = super().next_batch(*times) or []
        return list(self.holders.own_episodes([episode.records for episode in batch]).values())


def buffer_with(events, limits=DENSE, **settings):
    config = TrainerConfig(**{"batch_groups": 1, "straggler_wait_s": 10, "incomplete_timeout_s": 60} | settings)
    buffer = BufferOfEvents(config, limits)
    for event in events:
        buffer.add(event, 0)
    return buffer


def drain(buffer, now=0, staleness=FRESH):
    """Settle all that the buffer proposes. Returns the drops, and the trained episodes."""
    drops, trained = [], []
    while True:
        if drop := buffer.next_drop(staleness, now, now):
            drops.append(drop)
            buffer.mark_consumed(drop.trajectory_ids, [drop.group] if drop.replace else [])
        elif batch := buffer.next_batch(now, now):
            trained += batch
            buffer.mark_consumed(ids(batch), [episode.trajectory.group for episode in batch])
        else:
            return drops, trained


def ids(episodes):
    return [episode.trajectory.id for episode in episodes]


TWO_ATTEMPTS = [
    *(event for group in range(3) for event in group_events(group, attempt="a", kept=(3,))),
    *(event for group in range(3) for event in group_events(group, attempt="b", kept=(4,))),
]


@given(st.permutations(TWO_ATTEMPTS * 2), st.sets(st.integers(0, len(TWO_ATTEMPTS) * 2)))
def test_one_whole_attempt_is_trained_whatever_the_order_and_repeats(events, decide_after):
    buffer, dropped, trained = buffer_with([]), [], []
    for added, event in enumerate(events, 1):
        buffer.add(event, 0)
        if added in decide_after or added == len(events):
            drops, batch = drain(buffer)
            dropped += [each for drop in drops for each in drop.trajectory_ids]
            trained += batch
    assert Counter(ids(trained) + dropped) == Counter(each.id for each in TWO_ATTEMPTS if isinstance(each, Trajectory))
    assert sorted(Counter((each.trajectory.group, each.trajectory.attempt) for each in trained).values()) == [2, 2, 2]
    assert all(each.keep_sets.hash == each.trajectory.masks_hash for each in trained)
    assert not buffer.held_record_ids() and not buffer.held_positions()


def test_episode_without_its_masks_waits_and_is_then_dropped():
    wrong_masks, trajectory = episode_events(0, 0, kept=(9,))[0], episode_events(0, 0, kept=(8,))[1]
    buffer = buffer_with([wrong_masks, trajectory, *episode_events(0, 1)])
    assert drain(buffer, now=59) == ([], [])
    [drop], trained = drain(buffer, now=61)
    assert (drop.reason, drop.trajectory_ids, drop.replace, trained) == ("incomplete", ["0-a-0", "0-a-1"], True, [])


def test_episode_of_a_mixture_waits_for_its_routing():
    masks, routing, trajectory = episode_events(0, 0, size=1, experts=ROUTES)
    buffer = buffer_with([trajectory, masks], MIXTURE)
    assert drain(buffer) == ([], [])
    buffer.add(routing, 0)
    assert [episode.experts for episode in drain(buffer)[1]] == [routing.experts]


@pytest.mark.parametrize(
    ("experts", "detail"),
    [(None, "no expert"), (ROUTES[1:], "shape"), ([[[0, 0], [0, 0]]] * 3, "twice"), ([[[0, 0], [1, 4]]] * 3, "exist")],
)
def test_episode_whose_routing_cannot_be_replayed_is_dropped(experts, detail):
    [drop], trained = drain(buffer_with(episode_events(0, 0, size=1, experts=experts), MIXTURE))
    assert (drop.reason, detail in drop.detail, trained) == ("invalid", True, [])


def test_failed_episode_is_dropped_and_the_rest_of_its_group_is_trained():
    [drop], trained = drain(buffer_with(group_events(0, (1.0, None, 0.0))))
    assert (drop.reason, drop.trajectory_ids, drop.replace) == ("reward_error", ["0-a-1"], False)
    assert ids(trained) == ["0-a-0", "0-a-2"]


def test_group_whose_episodes_all_failed_is_replaced():
    [drop], trained = drain(buffer_with(group_events(0, (None, None))))
    assert (drop.replace, trained) == (True, [])


@pytest.mark.parametrize(("age", "reasons"), [(2, []), (3, ["stale"])])
def test_staleness_is_bounded(age, reasons):
    drops, _ = drain(buffer_with(group_events(0), max_staleness=2), staleness={0: age})
    assert [drop.reason for drop in drops] == reasons


@pytest.mark.parametrize("options", [{"kept": (20,)}, {"kept": (5,)}, {"version": 9}])
def test_episode_that_would_break_the_step_is_dropped(options):
    drops, trained = drain(buffer_with(group_events(0, **options)))
    assert ({drop.reason for drop in drops}, drops[-1].replace, trained) == ({"invalid"}, True, [])


def test_slow_group_is_awaited_up_to_a_deadline_and_then_given_up():
    buffer = buffer_with(group_events(1), group_timeout_s=100)
    assert drain(buffer, now=0) == drain(buffer, now=9) == ([], [])
    assert ids(drain(buffer, now=11)[1]) == ["1-a-0", "1-a-1"]
    [drop], _ = drain(buffer, now=101)
    assert (drop.group, drop.reason, drop.replace) == (0, "timeout", True)


def test_evaluation_episode_is_never_trained():
    events = [each.model_copy(update={"purpose": "eval"}) for each in group_events(0)]
    assert drain(buffer_with(events)) == ([], [])


def start(epoch):
    return TrainerStarted(run_id="run", epoch=epoch, settings={}, environment={})


def batch(step, epoch, groups, trajectory_ids=()):
    return BatchChosen(
        run_id="run",
        epoch=epoch,
        step=step,
        groups=groups,
        trajectory_ids=trajectory_ids,
        settings=STEP_SETTINGS,
        version=step,
    )


def drop(group, trajectory_ids=()):
    return Dropped(run_id="run", epoch=0, group=group, trajectory_ids=trajectory_ids, reason="stale", replace=True)


def test_repeated_drop_for_equal_rewards_counts_once_in_the_sampled_reward():
    solved = Dropped(
        run_id="run", epoch=0, group=0, trajectory_ids=["0-a-0"], reason="equal_rewards", replace=True, reward=1
    )
    decisions = Decisions()
    for event in (TrainerStarted(run_id="run", epoch=0, settings={}, environment={}), solved, solved):
        decisions.add(event)
    decisions.add(batch(1, 0, [1], ["1-a-0"]))
    assert decisions.reward_before_filtering(1, batch_reward=0) == 0.5


def test_decisions_of_a_replaced_trainer_are_ignored():
    decisions = Decisions()
    log = [start(0), batch(1, 0, [0]), start(1), batch(2, 0, [1]), drop(5), batch(2, 1, [2])]
    assert [decisions.add(event) for event in log] == [True, True, True, False, False, True]
    assert decisions.closed_groups == {0, 2}


def test_ledger_counts_a_batch_as_trained_once_its_step_is_done():
    ledger = Ledger()
    events = [start(0), batch(1, 0, [0], ["0-a-0", "0-a-1"]), drop(1, ["1-a-0", "1-a-1"])]
    for event in events + group_events(0) * 2 + group_events(1) + group_events(2):
        ledger.add(event)
    assert ledger.counts() == {"produced": 6, "trained": 0, "dropped": {"stale": 2}, "waiting": 4}
    ledger.add(Step.model_construct(step=1))
    assert ledger.counts() == {"produced": 6, "trained": 2, "dropped": {"stale": 2}, "waiting": 2}


def test_window_follows_published_weights_and_replaces_dropped_groups():
    config, decisions = load_config(None, ["trainer.batch_groups=2", "trainer.max_staleness=1", "steps=3"]), Decisions()
    assert groups_to_release(config, decisions, published_step=0) == 4
    for event in (start(0), batch(1, 0, [0, 1])):
        decisions.add(event)
    assert groups_to_release(config, decisions, published_step=0) == 4
    assert groups_to_release(config, decisions, published_step=1) == 6
    decisions.add(drop(2))
    assert groups_to_release(config, decisions, published_step=1) == groups_to_release(config, decisions, 3) == 7


def test_long_episode_is_kept_past_the_staleness_bound_and_a_single_turn_is_not():
    events = [*group_events(0, attempt=DURABLE_ATTEMPT), *group_events(1)]
    drops, trained = drain(buffer_with(events), staleness={0: 9})
    assert [(drop.group, drop.reason) for drop in drops] == [(1, "stale")]
    assert {each.trajectory.group for each in trained} == {0}


def test_no_group_times_out_while_episodes_take_turns():
    buffer = buffer_with([])
    assert buffer.next_drop(FRESH, 0, 0) is None
    assert buffer.next_drop(FRESH, 30_000, 30_000, last_turn_at=29_000) is None
    assert buffer.next_drop(FRESH, 33_000, 33_000, last_turn_at=29_000).reason == "timeout"


def test_open_groups_are_released_by_capacity_and_trained_as_they_finish():
    buffer = buffer_with(group_events(70), open_groups=100)
    assert buffer.is_due(70) and {each.trajectory.group for each in buffer.next_batch(0, 0)} == {70}
    released = [
        groups_to_release(load_config(None, ["trainer.open_groups=100", f"steps={steps}"]), Decisions(), 0)
        for steps in (60, 5)
    ]
    assert released == [100, 40]


@pytest.mark.parametrize(
    ("settings", "oldest"),
    [([], 3), (["trainer.open_groups=99"], 0), (["trainer.open_groups=99", "trainer.stale_tokens=mask"], 3)],
)
def test_step_records_the_oldest_version_that_has_a_loss(settings, oldest):
    staleness = {version: 5 - version for version in range(6)}
    assert step_settings(load_config(None, settings), 6, staleness=staleness).oldest_version == oldest

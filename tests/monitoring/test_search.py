"""Searching the index, against the same filters in plain Python."""

import random
from itertools import groupby

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swe_events.events import Costs, Dropped, Verdict
from swe_events.monitoring import queries
from swe_events.monitoring.index import open_index
from tests.builders import group_events
from tests.story import Story


@pytest.fixture(scope="module")
def indexed(tmp_path_factory):
    rng, story, episodes = random.Random(0), Story(), []
    for event in (event for group in range(20) for event in group_events(group) if event.topic == "trajectories"):
        told = {"task_id": rng.choice(["a-1", "a-2", "b%"]), "task_set": rng.choice("xy"), "reward": rng.random()}
        told |= {"completion": rng.choice(["import os", 'say "NEAR" OR not', "os import"])}
        told |= {"costs": Costs(sampled_tokens=rng.randint(1, 99)), "finish_reason": rng.choice(["stop", "length"])}
        episodes.append(
            event.model_copy(update=told | {"verdict": Verdict(passed=False, rule=rng.choice([None, "r"]))})
        )
    drop = Dropped(run_id="run", epoch=0, group=19, trajectory_ids=["19-a-0"], reason="stale", replace=False)
    events = [*story.start(), *story.take(), *episodes, *episodes, *story.take(), drop]
    with open_index(tmp_path_factory.mktemp("index"), "run") as index:
        for offset, event in enumerate(events):
            index.add(event, offset)
        yield index.db, episodes


@pytest.mark.parametrize(
    ("filters", "matches"),
    [
        ({"task": "a-"}, lambda e: e.task_id != "b%"),
        ({"task": "%", "task_set": "x"}, lambda e: e.task_id == "b%" and e.task_set == "x"),
        ({"min_reward": 0.25, "max_reward": 0.5}, lambda e: 0.25 <= e.reward <= 0.5),
        ({"min_tokens": 20, "max_tokens": 60}, lambda e: 20 <= e.costs.sampled_tokens <= 60),
        ({"finish_reason": "length", "rule": "r"}, lambda e: e.finish_reason == "length" and e.verdict.rule),
        ({"outcome": "stale"}, lambda e: e.id == "19-a-0"),
        ({"outcome": "trained"}, lambda e: e.group < 4),
        ({"text": "IMPORT o"}, lambda e: e.completion == "import os"),
        ({"text": '"NEAR" OR'}, lambda e: "NEAR" in e.completion),
    ],
)
def test_filter_finds_exactly_its_episodes_in_order(indexed, filters, matches):
    db, episodes = indexed
    page = queries.search_episodes(db, queries.Search(**filters, sort="reward", order="asc"))
    expected = [episode.id for episode in sorted(filter(matches, episodes), key=lambda episode: episode.reward)]
    assert expected and [row["id"] for row in page["rows"]] == expected and page["total"] == len(expected)


@given(st.text(max_size=20))
def test_any_text_is_only_text(indexed, text):
    assert queries.search_episodes(indexed[0], queries.Search(text=text, task=text))["total"] <= 40


def test_ledger_counts_each_episode_once_whether_its_fate_came_before_or_after_it(indexed):
    assert queries.ledger(indexed[0]) == {"produced": 40, "trained": 8, "dropped": {"stale": 1}, "waiting": 31}


@pytest.mark.parametrize("steps", [599, 600, 1799])
def test_long_curve_keeps_its_last_point_and_the_extremes_of_each_range(tmp_path, steps):
    rng, story = random.Random(steps), Story()
    rewards = {step: rng.random() for step in range(1, steps + 1)}
    with open_index(tmp_path, "run") as index:
        for event in [*story.start(), *(event for reward in rewards.values() for event in story.take(reward=reward))]:
            index.add(event, 0)
        shown = queries.curves(index.db)["reward"]
    ranges = [list(part) for _, part in groupby(rewards, lambda step: step // (1 + steps // 600))]
    kept = {pick(part, key=rewards.get) for part in ranges for pick in (min, max)} | {steps}
    assert shown == [(step, rewards[step]) for step in sorted(kept)]

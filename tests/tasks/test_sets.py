"""Several task sets in one config, and the order in which their tasks are sampled."""

import json
from collections import Counter

import pytest

from swe_events.config import load_config
from swe_events.config.changes import changes_on_resume, training_settings
from swe_events.config.loading import to_settings, to_toml
from swe_events.errors import RunError
from swe_events.runs.folder import RunFolder
from swe_events.tasks.scheduler import TaskScheduler
from swe_events.tasks.splits import load_tasks
from tests.builders import assignment, group_events
from tests.harness import cli


@pytest.fixture
def sets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abc":
        rows = ({"id": n, "prompt": f"Task {n} of {name}.", "tests": "assert f()", "split": "train"} for n in range(10))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return (
        "tasks.sets=[{name='a',file='a.jsonl',weight=6},{name='b',file='b.jsonl',weight=3},{name='c',file='c.jsonl'}]"
    )


def sample(scheduler, groups, rewards_of, log):
    for group in groups:
        task = scheduler.task_for(group)
        episodes = [each for each in group_events(group, rewards_of(task)) if each.topic == "trajectories"]
        events = [assignment(group, task=task), *(each.model_copy(update={"task_id": task.id}) for each in episodes)]
        for event in events[1:]:
            scheduler.observe(event)
        log += events
        yield task


def test_shares_follow_the_weights_in_every_stretch_and_each_set_is_covered(sets):
    config = load_config(None, [sets])
    tasks = list(sample(TaskScheduler(config, load_tasks(config.tasks)), range(1000), lambda _: (1, 0), []))
    for start in range(0, 1000, 50):
        counts = Counter(task.task_set for task in tasks[start : start + 50])
        assert counts == pytest.approx({"a": 30, "b": 15, "c": 5}, abs=2)
    assert len({task.id for task in [each for each in tasks if each.task_set == "c"][:10]}) == 10
    assert {task.id for task in tasks} >= {"0", "b/0", "c/0"}


@pytest.mark.parametrize("order", ["shuffled", "by_signal"])
def test_tasks_with_signal_are_preferred_and_a_restart_changes_nothing(sets, order):
    def rewards_of(task):
        return (1, 0) if task.id[-1] in "01" else (0, 0)

    config, log = load_config(None, [sets, f"tasks.order={order}"]), []
    first, second = (TaskScheduler(config, load_tasks(config.tasks)) for _ in range(2))
    list(sample(first, range(300), rewards_of, log))
    for event in sorted(log, key=lambda event: event.topic):
        second.observe(event)
    later = list(sample(first, range(300, 900), rewards_of, []))
    assert later == list(sample(second, range(300, 900), rewards_of, []))
    share = sum(task.id[-1] in "01" for task in later) / len(later)
    assert share == pytest.approx(2 / (2 + 8 * 0.1), abs=0.06) if order == "by_signal" else share > 0.6


def test_a_list_of_files_makes_equal_sets_that_survive_saving_and_give_way_to_one_file(sets, tmp_path):
    config = load_config(None, ['tasks.file=["a.jsonl", "b.jsonl"]', "tasks.reward_weights.Style=0.5"])
    assert [(each.name, each.weight) for each in config.tasks.sets] == [("a", 1), ("b", 1)]
    (tmp_path / "config.toml").write_text(to_toml(config, tmp_path))
    assert load_config(tmp_path) == config and config.tasks.reward_weights == {"Style": 0.5}
    replaced, _ = RunFolder(tmp_path).resolve_config({"tasks.file": str(tmp_path / "c.jsonl"), "tasks.sets": []})
    assert (
        len(load_tasks(replaced.tasks).train) == 10 and load_config(tmp_path, ["tasks.file=c.jsonl"]).tasks.sets == []
    )
    assert "tasks.reward_weights.Style: 1.0 -> 0.5" in changes_on_resume(
        to_settings(load_config()), to_settings(config)
    )


def test_set_has_its_own_agent_and_its_secrets_are_not_recorded():
    own = "{name='own',builtin='functions',agent={command=['x'],env=['KEY=secret']}}"
    config = load_config(None, ["agent.max_turns=7", f"tasks.sets=[{own},{{name='plain',builtin='repositories'}}]"])
    agents = {name: each.agent for name, each in config.by_set().items()}
    assert (agents["own"].command, agents["own"].max_turns, agents["plain"].command) == (["x"], 7, [])
    assert "secret" not in json.dumps(training_settings(config))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("tasks.sets=[{name='a'}]", "give the set a either a file or a builtin"),
        ("tasks.file=['x/a.jsonl', 'y/a.csv']", "two sets are called a"),
        ("tasks.sets=[{name='a',file='f',weight=0}]", "tasks.sets.0.weight"),
        ("tasks.sets=[{name='a',file='f',agent={turns=1}}]", "the set a has a bad agent: turns"),
        ("agent.command=[x, y]", "agent.command is no valid list .*column"),
    ],
)
def test_bad_set_is_named(override, message):
    with pytest.raises(RunError, match=message):
        load_config(None, [override])


def test_override_may_be_json():
    assert load_config(None, [f"agent.command={json.dumps(['x', '🐍'])}"]).agent.command == ["x", "🐍"]


@pytest.mark.integration
def test_init_writes_a_short_config_for_every_task_file(sets, tiny_model, tmp_path):
    cli("init", "--model", tiny_model, "--tasks=a.jsonl", "--tasks=b.jsonl", "-o", "configs/new.toml")
    config = load_config("configs/new.toml")
    assert len(load_tasks(config.tasks).train) == 20 and config.model.name == str(tiny_model)
    assert len((tmp_path / "configs/new.toml").read_text().splitlines()) < 30
    assert "already exists" in cli("init", "-o", "configs/new.toml", check=False).stderr
    assert cli("--version").stdout == "swe-events 0.1.0\n"

"""Curves, alerts and the bottleneck, from events at chosen times."""

import random

import pytest

from swe_events.config.monitor_settings import MonitorConfig
from swe_events.events import Diverged, Incident
from swe_events.monitoring import queries
from swe_events.monitoring.alerts import alerts_of
from swe_events.monitoring.clusters import clusters_of
from swe_events.monitoring.index import open_index
from swe_events.run_state.diagnosis import diagnose
from swe_events.run_state.timeline import Timeline
from tests.story import Story


class Watched(Story):
    def __init__(self, planned=1000):
        super().__init__(now=1e9)
        self.timeline = Timeline()
        self.add(*self.start(planned))

    def add(self, *events):
        for event in events:
            self.timeline.add(event)

    def train(self, steps, **options):
        for _ in range(steps):
            self.add(*self.take(**options))
        return self

    def alerts(self, after_s=0):
        now = self.now + after_s
        alerts = alerts_of(
            self.timeline, clusters_of(self.timeline, now), self.diagnosis(after_s), MonitorConfig(), now
        )
        return {alert.kind: alert.message for alert in alerts}

    def diagnosis(self, after_s=0, lag=1, alive=(), **workload):
        self.add(*self.heartbeats(*alive, after_s=after_s, **workload))
        return diagnose(self.timeline, lag, self.now + after_s)

    def bottleneck(self, *arguments, **options):
        return self.diagnosis(*arguments, **options).role


@pytest.mark.parametrize("seed", range(10))
def test_curves_are_the_same_however_topics_interleave_and_records_repeat(seed, tmp_path):
    story, rng = Story(now=1e9), random.Random(seed)
    events = [*story.start(), *story.take(reward=0.25), *story.take(wait_s=3, kl_mismatch=None)]
    events += [story.status(1, "west", pause_s=2), story.status(2, "west", pause_s=0.1)]
    topics = {}
    for event in events:
        topics.setdefault(event.topic, []).extend([event] * rng.randint(1, 2))
    with open_index(tmp_path, "run") as index:
        while queues := [queue for queue in topics.values() if queue]:
            index.add(rng.choice(queues).pop(0), 0)
        curves = {curve: dict(points) for curve, points in queries.curves(index.db).items()}
        totals = index.fact("sampled_tokens"), index.fact("delta_bytes")
    assert curves == {
        "reward": {1: 0.25, 2: 0.5},
        "entropy": {1: 1, 2: 1},
        "kl_mismatch": {1: 1e-4},
        "staleness": {1: 1, 2: 1},
        "throughput": {2: 100},
        "delta_bytes": {1: 1001, 2: 1002},
        "pause": {1: 2, 2: 0.25},
    }
    assert totals == (800, 2003)


def test_steady_run_and_one_odd_batch_raise_no_alert():
    assert Watched().train(30).train(1, entropy=0.01, kl_mismatch=1.0).alerts() == {}


def test_falling_entropy_alerts_until_it_has_settled():
    run = Watched().train(20).train(3, entropy=0.4)
    assert run.alerts() == {"falling_entropy": "Entropy fell from 1 to 0.4, and reward did not rise."}
    assert Watched().train(20).train(3, entropy=0.4, reward=0.7).alerts() == {}
    assert run.train(20, entropy=0.4).alerts() == {}


def test_quick_start_raises_no_alert_at_any_step():
    """The figures are those of a real quick start, in thousandths."""
    rewards = """
    234 62 156 328 125 344 203 422 344 438 406 516 406 625 391 375 516 281 734 578 672 828 672 734 703 641 719 781
    484 594 781 844 578 469 906 875 875 469 703 812 578 703 875 812 859 953 781 953 984 953 969 766 797 969 875
    969 984 719 1000 1000
    """
    entropies = """
    739 831 815 675 729 621 664 558 467 577 589 590 479 359 484 431 449 575 206 325 218 130 156 160 199 141 191
    115 214 163 122 56 195 276 62 81 70 288 198 73 180 141 82 57 52 27 110 51 36 35 75 131 71 31 41 30 15 109 18
    77
    """
    run = Watched()
    for reward, entropy in zip(rewards.split(), entropies.split(), strict=True):
        assert run.train(1, reward=int(reward) / 1000, entropy=int(entropy) / 1000).alerts() == {}


@pytest.mark.parametrize(
    ("before", "after", "alerts"), [(1e-4, 0.02, 1), (1e-4, None, 1), (1e-9, 1e-3, 0), (0.01, 0.05, 0)]
)
def test_mismatch_alerts_if_it_rises_steeply_and_matters(before, after, alerts):
    run = Watched().train(20, kl_mismatch=before).train(3, kl_mismatch=after)
    assert list(run.alerts()) == ["rising_mismatch"] * alerts


def test_stall_is_judged_by_the_runs_own_pace():
    quick, slow = Watched().train(6), Watched().train(6, wait_s=599)
    assert (quick.alerts(299), slow.alerts(2999)) == ({}, {})
    assert quick.alerts(360)["stalled_trainer"].startswith("The trainer has taken no step for 6 min. Episodes spend")
    assert list(slow.alerts(3001)) == ["stalled_trainer"]


def test_resumed_run_starts_with_no_stall_but_a_crash_loop_is_one():
    run = Watched().train(6)
    for epoch, later_s in enumerate([86_400, 200, 200], 1):
        run.now += later_s
        run.add(*run.start(epoch=epoch))
        assert list(run.alerts()) == ["stalled_trainer"] * (epoch == 3)


def test_finished_run_has_no_stall_and_no_bottleneck():
    run = Watched(planned=3).train(3)
    assert (run.alerts(10**6), run.bottleneck(10**6)) == ({}, None)


def test_cluster_lags_by_its_oldest_engine_and_a_removed_engine_does_not_count():
    run = Watched().train(2)
    run.add(run.status(2, "west"), run.status(None, "east", "http://gone", error="no longer listed"))
    assert run.train(2, wait_s=59).alerts() == {}
    assert run.train(2, wait_s=59).alerts() == {"lagging_cluster": "Cluster west has lacked version 3 for 3 min."}
    assert [(each.name, each.versions_behind) for each in clusters_of(run.timeline, run.now)] == [
        ("east", 0),
        ("west", 4),
    ]
    run.add(run.status(None, "west", error="refused"))
    assert run.alerts(121) == {"lagging_cluster": "Cluster west has served no version for 2 min."}


@pytest.mark.parametrize(
    ("pace", "role"),
    [
        ({"wait_s": 1, "train_s": 9}, "trainer"),
        ({"wait_s": 9, "train_s": 1, "delivery_s": 9}, "engines"),
        ({"wait_s": 9, "train_s": 1, "delivery_s": 25}, "controller"),
    ],
)
def test_bottleneck_of_a_moving_run_is_its_slowest_role(pace, role):
    assert Watched().train(8, **pace).bottleneck() == role


@pytest.mark.parametrize(
    ("lag", "workload", "role"),
    [
        (3, {}, "engines"),
        (3, {"in_sandboxes": 30}, "sandboxes"),
        (3, {"cpu_share": 0.97}, "rollout"),
        (9, {"tasks": 4}, "rollout"),
        (3, {"in_engines": 0, "in_sandboxes": 0}, "rollout"),
    ],
)
def test_workers_sandboxes_and_engines_are_told_apart(lag, workload, role):
    run = Watched().train(8, wait_s=9)
    assert [run.bottleneck(after_s, lag, **workload) for after_s in (0, 100)] == [role, role]


def test_late_step_waits_for_whoever_has_work_in_hand():
    run = Watched().train(8, train_s=9)
    run.add(*run.heartbeats("feeder", is_last=True))
    assert run.bottleneck(60, lag=0, alive=("trainer", "controller", "rollout")) == "feeder"
    run.add(run.status(7))
    assert run.bottleneck(61) == "controller"
    run.add(run.batch())
    assert (run.diagnosis(62).state, run.bottleneck(62)) == ("waiting", "trainer")


@pytest.mark.parametrize("service", ["trainer", "feeder", "controller", "rollout"])
def test_silent_process_is_named_in_half_a_minute_however_long_steps_take(service):
    run = Watched().train(6, wait_s=3600)
    assert run.diagnosis().state == "running"
    others = {"trainer", "feeder", "controller", "rollout"} - {service}
    found = run.diagnosis(30, alive=others)
    assert (found.state, found.role) == ("blocked", service) and "(host/1) has been silent for 30 s" in found.reason


def test_dead_engine_damaged_store_divergence_and_a_stop_are_each_named():
    run = Watched().train(3)
    run.add(run.status(None, error="engine http://one does not answer"))
    assert (run.bottleneck(), run.diagnosis().reason) == (
        "engines",
        "No engine is current: engine http://one does not answer.",
    )
    run.add(Incident(**run._stamp(1), service="controller", kind="damaged", detail="deltas/3 is truncated"))
    assert run.alerts() == {"stalled_trainer": "No engine can get version 3: deltas/3 is truncated."}
    assert (
        diagnose(run.timeline, 0, run.now + 30).reason == "The run is stopped. The command that started it resumes it."
    )
    run.add(Diverged(**run._stamp(), epoch=0, step=4, detail="it broke", action="stop", peak_rate=1))
    assert diagnose(run.timeline, 0, run.now + 30).reason.startswith("Training diverged at step 4: it broke.")

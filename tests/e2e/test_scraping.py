"""A real Prometheus scrapes a run while it trains."""

import shutil
import signal

import pytest

from tests.e2e.watching import read_to_step
from tests.harness import wait_until
from tests.monitoring.test_prometheus import prometheus

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def test_prometheus_sees_a_live_run_advance(tmp_path, tiny_run, start):
    run = start(*tiny_run, "--dir", tmp_path / "run", "--steps=100000", "--set=eval.samples=0")
    url = next(line.split()[-1] for line in run.stdout if line.startswith("Dashboard at "))
    read_to_step(run, 2)
    with prometheus(tmp_path / "prometheus", url.removeprefix("http://")) as query:
        wait_until(lambda: query("increase(swe_events_steps_total[1m]) > 0"))
        assert query("0 <= swe_events_reward <= 1") and query("swe_events_entropy_nats > 0")
    run.send_signal(signal.SIGINT)
    run.communicate(timeout=60)

"""A real Prometheus, on the shipped config, scrapes a monitor and answers the shipped dashboard."""

import json
import re
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx
import pytest

from schemas.generate import ROOT
from swe_events.bus import join_run
from swe_events.events import DeadLetter
from swe_events.runs.child_process import free_ports
from tests.harness import eventually
from tests.monitoring.logs import overview_once, publish_steps, record_evaluation
from tests.story import Story

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")]

DASHBOARD = json.loads((ROOT / "infra/grafana/dashboards/swe-events.json").read_text())


@contextmanager
def prometheus(folder, target):
    """Only the target's address and the clocks differ from what is shipped."""
    shutil.copytree(ROOT / "infra/prometheus", folder)
    for path in folder.iterdir():
        path.write_text(
            path.read_text().replace("monitor:8600", target).replace(": 10s", ": 1s").replace(": 5m", ": 1s")
        )
    address = f"127.0.0.1:{free_ports(1)[0]}"
    command = [
        "prometheus",
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        f"--web.listen-address={address}",
    ]
    with subprocess.Popen(command, cwd=folder) as server, httpx.Client(base_url=f"http://{address}/api/v1") as http:

        def query(expression):
            with suppress(httpx.TransportError):
                if (reply := http.get("/query", params={"query": expression})).status_code != 503:
                    return reply.raise_for_status().json()["data"]["result"]
            return []

        try:
            yield query
        finally:
            server.kill()


def test_promtool_accepts_the_config_and_its_rules():
    result = subprocess.run(
        ["promtool", "check", "config", ROOT / "infra/prometheus/prometheus.yml"], capture_output=True
    )
    assert result.returncode == 0 and b"6 rules found" in result.stdout


async def test_every_dashboard_query_has_data_and_every_alert_can_fire(make_kafka_config, start_monitor, tmp_path):
    async with join_run(config := make_kafka_config(), "trainer") as bus:
        story = Story(bus.run_id, now=time.time() - 1000)
        await bus.publish(*story.start(), story.status(0, 'we"st\n\\'))
        await publish_steps(bus, story, 10)
        await publish_steps(bus, story, 3, entropy=0.1, kl_mismatch=0.5, reward=0.375)
        record_evaluation(bus.store, 13, 0.75)
        http, monitor = start_monitor(config)
        await overview_once(http, lambda seen: seen["run"]["ledger"] and "held_out" in str(seen["curves"]))
        metrics = http.get("/metrics").text
        linted = subprocess.run(["promtool", "check", "metrics"], input=metrics, capture_output=True, text=True)
        assert (linted.returncode, linted.stdout + linted.stderr) == (0, "")
        documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text()))
        assert set(re.findall(r"# TYPE swe_events_(\w+)", metrics)) <= documented

        with prometheus(tmp_path / "prometheus", http.base_url.netloc.decode()) as query:

            def firing():
                return {each["metric"]["alertname"] for each in query('ALERTS{alertstate="firing"}')}

            await eventually(lambda: query("rate(swe_events_steps_total[1m])"))
            [variable] = DASHBOARD["templating"]["list"]
            series, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
            [name] = {each["metric"][label] for each in query(series)}
            answers = {
                (panel["title"], target["refId"]): [
                    each["value"][1] for each in query(target["expr"].replace("$run", name))
                ]
                for panel in DASHBOARD["panels"]
                for target in panel["targets"]
            }
            assert name == config.name and [key for key, values in answers.items() if not values] == []
            shown = [answers[title, "A"] for title in ("Step", "Reward", "Held-out pass rate", "Delta size")]
            assert shown == [["13"], ["0.375"], ["0.75"], ["1013"]]

            kinds = ("EntropyFalling", "MismatchRising", "TrainerStalled", "ClusterLagging")
            await eventually(lambda: firing() == {f"SweEvents{kind}" for kind in kinds})
            place = {"source_topic": "tasks", "partition": 0, "offset": 0}
            await bus.publish(DeadLetter(run_id=bus.run_id, consumer="rollout", **place, reason="", size=0, excerpt=""))
            await eventually(lambda: "SweEventsDeadLetters" in firing())
            monitor.kill()
            await eventually(lambda: "SweEventsMonitorBlind" in firing())

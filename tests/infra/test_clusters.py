"""The Kubernetes files' own commands, environments, configs and secrets, as local processes."""

import json
import os
import secrets
import shutil
import tomllib
from pathlib import Path

import pytest
import tomli_w
import yaml

from swe_events.config import load_config
from swe_events.store import open_store
from tests.bus.test_security import PASSWORD, secured  # noqa: F401
from tests.contract.servers import CPU_ENVIRONMENT, PYTHON, needs_sglang
from tests.infra.containers import PLAIN_HTTP, Network
from tests.infra.kubelet import Cluster
from tests.infra.tools import INFRA, add_option, render_kustomization

pytestmark = pytest.mark.heavy

STEPS = 5
TINY_RUN = {
    **{"model.name": "/tiny", "tasks.file": "tasks.jsonl", "kafka.ca_file": "ca.pem", "kafka.task_partitions": 4},
    **{"trainer.batch_groups": 4, "trainer.learning_rate": 1e-3},
}
ENGINE_SECRETS = {"east": {"admin-key": "of-east", "engine-key": "for-sampling"}, "west": {"admin-key": "of-west"}}
MODEL_VOLUME = """
apiVersion: batch/v1
kind: Job
metadata: {name: any}
spec:
  template:
    spec:
      containers: [{name: service, volumeMounts: [{name: tiny, mountPath: /tiny}]}]
      volumes: [{name: tiny, persistentVolumeClaim: {claimName: tiny}}]
"""


@pytest.fixture
def deploy(tmp_path, secured, on_s3, tiny_tasks):  # noqa: F811
    """Edits `run/` and `clusters/` as a user would, and yields each cluster. Most get the `cpu` option."""

    def deploy(network, model, names, settings, patches=(), unchanged=()):
        folder = shutil.copytree(INFRA / "kubernetes", tmp_path / "kubernetes")
        given = dict(each.split("=") for each in [*secured["login"], *on_s3])
        run = tomllib.loads((folder / "run" / "run.toml").read_text())
        run["name"] += f"-{secrets.token_hex(4)}"  # The tests share a broker.
        for dotted, value in (given | TINY_RUN | settings).items():
            section, _, key = dotted.rpartition(".")
            (run.setdefault(section, {}) if section else run)[key] = value
        (folder / "run" / "run.toml").write_text(tomli_w.dumps(run))
        shared = yaml.safe_load((folder / "run" / "kustomization.yaml").read_text())
        for file in (tiny_tasks, given["kafka.ca_file"]):
            shared["configMapGenerator"][0]["files"].append(Path(shutil.copy(file, folder / "run")).name)
        shared["patches"] += [{"patch": MODEL_VOLUME, "target": {"kind": "Job"}}, *patches]
        (folder / "run" / "kustomization.yaml").write_text(yaml.dump(shared))
        for name in names:
            if name not in unchanged:
                add_option(folder / "clusters" / name, "cpu")
            logins = {
                "kafka": {"username": given["kafka.sasl_username"], "password": PASSWORD},
                "store": {key: os.environ[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")},
            } | ({} if name == "trainer" else {"engines": ENGINE_SECRETS[name]})
            yield Cluster(network, render_kustomization(folder / "clusters" / name), logins, {"tiny": model})

    return deploy


def status_at(network, version, controllers, feeder):
    last = f'"version": {version}, "checksum"'
    network.wait_until(lambda: all(last in pod.service.log.read_text() for pod in controllers))
    return json.loads(feeder.service.execute("swe-events", "status", "/etc/swe-events/services.toml", "--json").stdout)


def status_without_a_key(engine_pod):
    return PLAIN_HTTP.get(f"http://{engine_pod.address}:30000/model_info").status_code


def test_trainer_and_two_rollout_clusters_train_and_end_on_the_same_weights(tmp_path, deploy, tiny_model):
    with Network(tmp_path) as network:
        home, *rollouts = deploy(network, tiny_model, ["trainer", "east", "west"], {"steps": STEPS})
        assert home.workloads.keys() == {"trainer", "feeder", "monitor", "doctor"}
        assert rollouts[0].workloads.keys() == {"engines", "controller", "workers", "doctor"}

        workers, controllers = ([each.start(name) for each in rollouts] for name in ("workers", "controller"))
        monitor = home.start("monitor")
        network.wait_until(lambda: all(pod.probe("livenessProbe") == {200} for pod in [*workers, *controllers]))
        assert all(pod.probe("readinessProbe") == {503} for pod in [*workers, *controllers])  # There is no version yet.

        trainer = home.start("trainer")
        network.wait_until(trainer.is_ready)
        engines = [each.start("engines") for each in rollouts]
        network.wait_until(lambda: all(pod.is_ready() for pod in [*engines, *controllers, *workers, monitor]))
        assert [status_without_a_key(pod) for pod in engines] == [401, 200]
        doctors = [each.start("doctor").service for each in (home, rollouts[0])]
        feeder = home.start("feeder")
        network.wait_until(feeder.is_ready)
        network.wait_until(lambda: all(each.exit_code == 0 for each in [trainer.service, *doctors]))
        assert "0 failed, 0 with a warning" in doctors[0].log.read_text()
        assert "takes our admin key" in doctors[1].log.read_text()

        status = status_at(network, STEPS, controllers, feeder)
        assert (status["step"], status["ledger"]["trained"]) == (STEPS, STEPS * 32)
        assert {(each["cluster"], each["engine"], each["version"], each["checksum"]) for each in status["engines"]} == {
            (cluster.namespace, f"http://{pod.address}:30000", STEPS, status["checksum"])
            for cluster, pod in zip(rollouts, engines, strict=True)
        }
        assert all("group published" in pod.service.log.read_text() for pod in workers)
        assert all(pod.delete() == {143} for pod in [*workers, *controllers, *engines, feeder, monitor])


def on_cpu_sglang():
    """The shipped command, with the flags that win over its GPU ones."""
    flags = ["--tp-size=1", "--dtype=float32", "--device=cpu", "--attention-backend=torch_native", "--sleep-on-idle"]
    flags += ["--context-length=2048", "--max-total-tokens=8192"]
    variables = CPU_ENVIRONMENT | {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}
    engine = "/spec/template/spec/containers/1"
    changes = [{"op": "replace", "path": f"{engine}/args/3", "value": PYTHON}]
    changes += [{"op": "add", "path": f"{engine}/args/-", "value": flag} for flag in flags]
    changes += [
        {"op": "add", "path": f"{engine}/env/-", "value": {"name": k, "value": v}} for k, v in variables.items()
    ]
    return {"patch": json.dumps(changes), "target": {"kind": "Deployment", "name": "engines"}}


def on_two_machines():
    container = {"name": "service", "env": [{"name": "PET_NNODES", "value": "2"}]}
    spec = {"completions": 2, "parallelism": 2, "template": {"spec": {"containers": [container]}}}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "trainer"}, "spec": spec}
    return {"patch": json.dumps(job), "target": {"kind": "Job", "name": "trainer"}}


@needs_sglang
@pytest.mark.timeout(900)
def test_real_sglang_serves_a_trainer_on_two_machines_that_is_deleted_midway(tmp_path, deploy, tiny_mixture):
    settings, patches = {"steps": 8, "controller.sglang_plugin": True}, [on_cpu_sglang(), on_two_machines()]
    with Network(tmp_path) as network:
        home, east = deploy(network, tiny_mixture, ["trainer", "east"], settings, patches, unchanged=["east"])
        machines = [home.start("trainer", index) for index in range(2)]
        engines, controller, workers = map(east.start, ["engines", "controller", "workers"])
        network.wait_until(lambda: all(pod.is_ready() for pod in [*machines, engines, controller, workers]))
        assert status_without_a_key(engines) == 401
        doctor = east.start("doctor").service
        network.wait_until(lambda: doctor.exit_code == 0)
        assert "keep-sets, experts and versions" in doctor.log.read_text()

        feeder = home.start("feeder")
        network.wait_until(lambda: '"step": 1' in machines[0].service.log.read_text())
        for pod in machines:
            pod.service.ask_to_stop()
        assert all(pod.delete() != {0} for pod in machines)  # Or else the Job would count as complete.
        assert open_store(load_config(feeder.service.localise("/etc/swe-events/services.toml"))).keys("checkpoints")
        for pod in machines:
            pod.service.restart()
        network.wait_until(lambda: all(pod.service.exit_code == 0 for pod in machines))
        status = status_at(network, 8, [controller], feeder)
        assert [(each["version"], each["checksum"]) for each in status["engines"]] == [(8, status["checksum"])]

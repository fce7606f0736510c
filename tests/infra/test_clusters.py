"""The Kubernetes files' own commands, environments, configs and secrets, as local processes."""

import json
import os
import shutil
import tomllib
from pathlib import Path

import tomli_w
import yaml

from tests.bus.test_security import PASSWORD, secured  # noqa: F401
from tests.infra.containers import Network
from tests.infra.kubelet import Cluster
from tests.infra.tools import INFRA, add_option, render_kustomization

STEPS = 5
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


def edit_as_a_user_would(folder, settings, files):
    """Only `run/` and `clusters/` change."""
    run = tomllib.loads((folder / "run" / "run.toml").read_text())
    for dotted, value in settings.items():
        section, _, key = dotted.rpartition(".")
        (run.setdefault(section, {}) if section else run)[key] = value
    (folder / "run" / "run.toml").write_text(tomli_w.dumps(run))
    shared = yaml.safe_load((folder / "run" / "kustomization.yaml").read_text())
    shared["configMapGenerator"][0]["files"] += [Path(shutil.copy(file, folder / "run")).name for file in files]
    shared["patches"].append({"patch": MODEL_VOLUME, "target": {"kind": "Job"}})
    (folder / "run" / "kustomization.yaml").write_text(yaml.dump(shared))
    for cluster in (folder / "clusters").iterdir():
        add_option(cluster, "cpu")


def test_trainer_and_two_rollout_clusters_train_and_end_on_the_same_weights(
    tmp_path,
    secured,  # noqa: F811
    on_s3,
    tiny_model,
    tiny_tasks,
):
    given = dict(each.split("=") for each in [*secured["login"], *on_s3])
    settings = given | {"steps": STEPS, "model.name": "/tiny", "tasks.file": "tasks.jsonl", "kafka.ca_file": "ca.pem"}
    settings |= {"trainer.batch_groups": 4, "trainer.learning_rate": 1e-3, "kafka.task_partitions": 4}
    folder = shutil.copytree(INFRA / "kubernetes", tmp_path / "kubernetes")
    edit_as_a_user_would(folder, settings, [tiny_tasks, given["kafka.ca_file"]])
    secrets = {
        "kafka": {"username": given["kafka.sasl_username"], "password": PASSWORD},
        "store": {key: os.environ[key] for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")},
    }
    with Network(tmp_path) as network:

        def cluster(name, **own):
            objects = render_kustomization(folder / "clusters" / name)
            return Cluster(network, objects, secrets | own, {"tiny": tiny_model})

        home = cluster("trainer")
        rollouts = [cluster(name, engines={"admin-key": f"key-of-{name}"}) for name in ("east", "west")]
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
        doctors = [each.start("doctor").service for each in (home, rollouts[0])]
        feeder = home.start("feeder")
        network.wait_until(feeder.is_ready)
        network.wait_until(lambda: all(each.exit_code == 0 for each in [trainer.service, *doctors]))
        assert "0 failed, 0 with a warning" in doctors[0].log.read_text()
        assert "takes our admin key" in doctors[1].log.read_text()

        last = f'"version": {STEPS}, "checksum"'
        network.wait_until(lambda: all(last in pod.service.log.read_text() for pod in controllers))
        status = json.loads(
            feeder.service.execute("swe-events", "status", "/etc/swe-events/services.toml", "--json").stdout
        )
        assert (status["step"], status["ledger"]["trained"]) == (STEPS, STEPS * 32)
        assert {(each["cluster"], each["engine"], each["version"], each["checksum"]) for each in status["engines"]} == {
            (cluster.namespace, f"http://{pod.address}:30000", STEPS, status["checksum"])
            for cluster, pod in zip(rollouts, engines, strict=True)
        }
        assert all("group published" in pod.service.log.read_text() for pod in workers)
        assert all(pod.delete() == {143} for pod in [*workers, *controllers, *engines, feeder, monitor])

"""The Kubernetes files, rendered by kustomize and judged by a real API server."""

import copy
import os
import shutil
from pathlib import Path

import pytest
import yaml

from swe_events.config import load_config
from swe_events.config.task_settings import SandboxConfig
from swe_events.rollout.workspace.pods import pod_manifest
from tests.harness import wait_until
from tests.infra.api_server import api_server
from tests.infra.kubelet import PROBES, by_name
from tests.infra.tools import INFRA, Invalid, add_option, render_kustomization

CLUSTERS = sorted(path.name for path in (INFRA / "kubernetes" / "clusters").iterdir())
ROLLOUT_CLUSTERS = [name for name in CLUSTERS if name != "trainer"]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("api")) as api:
        yield api


@pytest.fixture(scope="module")
def rendered():
    return {name: render_kustomization(INFRA / "kubernetes" / "clusters" / name) for name in CLUSTERS}


def config_of(objects, folder):
    [config_map] = by_name(objects, "ConfigMap").values()
    for name, text in config_map["data"].items():
        (folder / name).write_text(text)
    return load_config(folder / "services.toml")


def pod_of(objects, workload):
    return by_name(objects, "Deployment", "Job")[workload]["spec"]["template"]["spec"]


def is_keda(thing):
    return thing["apiVersion"].startswith("keda.sh/")


def apply(api, objects, namespace):
    """Also each workload's pod, which is what the namespace's security standard is enforced on."""
    for thing in copy.deepcopy(objects):
        thing["metadata"]["name" if thing["kind"] == "Namespace" else "namespace"] = namespace
        if not is_keda(thing) or api.knows(thing):
            api.create(thing)
        if template := thing.get("spec", {}).get("template"):
            api.create({"apiVersion": "v1", "kind": "Pod", "metadata": thing["metadata"], "spec": template["spec"]})


@pytest.mark.parametrize(
    ("cluster", "option"),
    [*((name, None) for name in CLUSTERS), ("trainer", "cpu"), ("east", "cpu"), ("east", "workspaces")],
)
def test_api_server_takes_every_object_and_pod(api, tmp_path, cluster, option):
    folder = shutil.copytree(INFRA / "kubernetes", tmp_path / "copy") / "clusters" / cluster
    if option:
        add_option(folder, option)
    objects = render_kustomization(folder)
    apply(api, objects, f"{cluster}-{option}".lower())
    assert ("nvidia.com/gpu: " in yaml.dump(objects)) == (option != "cpu")
    assert ("Unconfined" in yaml.dump(objects)) == (option == "workspaces")


@pytest.mark.parametrize(
    ("number", "change", "complaint"),
    [
        (1, {"terminationGracePeriod": 1}, "unknown field"),
        (2, {"volumes": []}, r"volumeMounts.*Not found"),
        (3, {"securityContext": {"runAsUser": 0}}, "PodSecurity"),
    ],
)
def test_mistake_would_be_noticed(api, rendered, number, change, complaint):
    pod_of(objects := copy.deepcopy(rendered["east"]), "workers").update(change)
    with pytest.raises(Invalid, match=complaint):
        apply(api, objects, f"mistake-{number}")


def test_api_server_takes_a_workspaces_pod_in_its_namespace(api):
    namespace, *others = yaml.safe_load_all((INFRA / "kubernetes" / "workspace-pods.yaml").read_text())
    pod = pod_manifest("one", "docker.io/a/b", SandboxConfig(), user="1000", cpus=0.5, env={"A": "b"})
    pod["metadata"] |= {"namespace": namespace["metadata"]["name"]}
    # In a cluster, a controller makes this.
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": pod["metadata"] | {"name": "default"}}
    for thing in (namespace, *others, account, pod):
        api.create(thing)
    [online] = [each["spec"] for each in others if each["metadata"]["name"] == "online"]
    assert online["podSelector"]["matchLabels"].keys() == pod["metadata"]["labels"].keys()


@pytest.mark.skipif("KEDA_SOURCE" not in os.environ, reason="KEDA_SOURCE names no checkout of KEDA")
def test_scaler_fits_kedas_own_definitions(api, rendered):
    for kind in ("scaledobjects", "triggerauthentications"):
        api.create(yaml.safe_load(Path(os.environ["KEDA_SOURCE"], f"config/crd/bases/keda.sh_{kind}.yaml").read_text()))
    objects = copy.deepcopy(rendered["east"])
    wait_until(lambda: all(map(api.knows, objects)))
    apply(api, objects, "keda")
    by_name(objects, "ScaledObject")["workers"]["spec"]["maxReplicas"] = 3
    with pytest.raises(Invalid, match="maxReplicas"):
        apply(api, objects, "keda-mistake")


def test_scalers_watch_this_runs_workers_and_share_its_partitions(rendered, tmp_path):
    most_workers = 0
    for objects in (rendered[name] for name in ROLLOUT_CLUSTERS):
        config, scaler = config_of(objects, tmp_path), by_name(objects, "ScaledObject")["workers"]["spec"]
        [trigger] = scaler["triggers"]
        assert trigger["metadata"] == {
            "bootstrapServers": config.kafka.bootstrap_servers,
            "tls": "enable" if config.kafka.security_protocol.endswith("ssl") else "disable",
            "sasl": config.kafka.sasl_mechanism.replace("-sha-", "_sha"),
            "topic": f"{config.name}.tasks",
            "consumerGroup": f"{config.name}.rollout",
            "offsetResetPolicy": "earliest",
            "lagThreshold": str(config.rollout.concurrent_groups * len(ROLLOUT_CLUSTERS)),
        }
        assert trigger["authenticationRef"]["name"] in by_name(objects, "TriggerAuthentication")
        assert "replicas" not in by_name(objects, "Deployment")[scaler["scaleTargetRef"]["name"]]["spec"]
        most_workers += scaler["maxReplicaCount"]
    assert most_workers <= config.kafka.task_partitions


def test_grace_periods_outlast_draining(rendered, tmp_path):
    drain_s = config_of(rendered["east"], tmp_path).rollout.drain_s
    assert pod_of(rendered["east"], "workers")["terminationGracePeriodSeconds"] >= drain_s + 20
    trainer = pod_of(rendered["trainer"], "trainer")
    [shutdown] = [word for word in trainer["containers"][0]["args"] if word.startswith("--shutdown-timeout=")]
    assert trainer["terminationGracePeriodSeconds"] > int(shutdown.partition("=")[2])


def test_every_lasting_container_is_probed(rendered):
    for objects in rendered.values():
        for name in by_name(objects, "Deployment", "Job").keys() - {"doctor"}:
            for container in pod_of(objects, name)["containers"]:
                assert container.keys() >= set(PROBES[:2] if container["name"] == "engine" else PROBES)


def test_no_secret_is_shipped_and_workers_get_no_admin_key(rendered):
    assert not any(by_name(objects, "Secret") for objects in rendered.values())
    assert "admin-key" not in yaml.dump(pod_of(rendered["east"], "workers"))

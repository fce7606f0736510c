"""Does with processes what a cluster does with the pods of rendered manifests."""

import re

import httpx

from swe_events.runs.child_process import free_ports
from tests.infra.containers import PLAIN_HTTP, Container

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
[_RENDEZVOUS_PORT] = free_ports(1)


def by_name(objects, *kinds):
    return {each["metadata"]["name"]: each for each in objects if each["kind"] in kinds}


class Cluster:
    def __init__(self, network, objects, secrets, claims):
        """`secrets` are those that the user creates, and `claims` has a folder for each volume claim."""
        self.network, self.objects, self.secrets, self.claims = network, objects, secrets, claims
        [self.namespace] = by_name(objects, "Namespace")
        self.workloads = by_name(objects, "Deployment", "Job")
        self.names = {}
        for name, service in by_name(objects, "Service").items():
            selector = service["spec"]["selector"].items()
            [(workload, pod)] = [
                (workload, each["spec"]["template"])
                for workload, each in self.workloads.items()
                if selector <= each["spec"]["template"]["metadata"]["labels"].items()
            ]
            self.names[name] = self.address(workload, 0)
            if pod["spec"].get("subdomain") == name:
                self.names[f"{workload}-0.{name}"] = self.address(workload, 0)

    def address(self, workload, index):
        return self.network.address_of(f"{self.namespace}/{workload}-{index}")

    def start(self, workload, index=0):
        return Pod(self, workload, index)


class Pod:
    def __init__(self, cluster, workload, index):
        self._cluster, self._name = cluster, f"{cluster.namespace}/{workload}-{index}"
        self.spec = cluster.workloads[workload]["spec"]["template"]["spec"]
        self.address = cluster.address(workload, index)
        self._fields = {"metadata.namespace": cluster.namespace, "status.podIP": self.address, _INDEX: str(index)}
        self._volumes = {each["name"]: self._volume(each) for each in self.spec["volumes"]}
        for container in map(self._start, self.spec.get("initContainers", [])):
            cluster.network.wait_until(lambda container=container: container.exit_code == 0)
        self.containers = {each["name"]: self._start(each) for each in self.spec["containers"]}
        self.service = self.containers["service"]

    def probe(self, kind):
        """Each probed container's HTTP status (200 for a command that succeeds), or None where nothing answers."""
        replies = []
        for container in (each for each in self.spec["containers"] if kind in each):
            if command := container[kind].get("exec"):
                failed = self.containers[container["name"]].execute(*command["command"]).returncode
                replies.append(None if failed else 200)
                continue
            get = container[kind]["httpGet"]
            [port] = [each["containerPort"] for each in container["ports"] if each["name"] == get["port"]]
            try:
                replies.append(PLAIN_HTTP.get(f"http://{self.address}:{port}{get['path']}").status_code)
            except httpx.TransportError:
                replies.append(None)
        return set(replies)

    def is_ready(self):
        return all(self.probe(kind) == {200} for kind in PROBES)

    def delete(self):
        grace_s = self.spec.get("terminationGracePeriodSeconds", 30)
        return {container.stop(grace_s) for container in self.containers.values()}

    def _volume(self, volume):
        if claim := volume.get("persistentVolumeClaim"):
            return self._cluster.claims[claim["claimName"]]
        folder, files = self._cluster.network.volume(f"{self._name}/{volume['name']}"), {}
        if "configMap" in volume:
            files = by_name(self._cluster.objects, "ConfigMap")[volume["configMap"]["name"]]["data"]
        elif "secret" in volume:
            files = self._secret(volume["secret"]["secretName"], volume["secret"])
        for name, text in files.items():
            (folder / name).write_text(text)
        return folder

    def _secret(self, name, reference):
        return self._cluster.secrets.get(name, {}) if reference.get("optional") else self._cluster.secrets[name]

    def _environment(self, spec):
        environment = {}
        for reference in (each["secretRef"] for each in spec.get("envFrom", [])):
            environment |= self._secret(reference["name"], reference)
        for variable in spec.get("env", []):
            if "value" in variable:
                environment[variable["name"]] = variable["value"]
            elif field := variable["valueFrom"].get("fieldRef"):
                environment[variable["name"]] = self._fields[field["fieldPath"]]
            else:
                reference = variable["valueFrom"]["secretKeyRef"]
                secret = self._secret(reference["name"], reference)
                if reference["key"] in secret or not reference.get("optional"):
                    environment[variable["name"]] = secret[reference["key"]]
        return environment

    def _start(self, spec):
        assert "command" not in spec, "it would replace the image's init process"
        aliases = self._cluster.names | {"0.0.0.0": self.address}
        container = Container(self._cluster.network, f"{self._name}/{spec['name']}", aliases)
        for mount in spec["volumeMounts"]:
            is_config = any("configMap" in each and each["name"] == mount["name"] for each in self.spec["volumes"])
            (container.mount_copy if is_config else container.mount)(mount["mountPath"], self._volumes[mount["name"]])
        environment = self._environment(spec)
        command = [re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], word) for word in spec["args"]]
        # torch takes this port on every address, so a pod's own does not keep it apart.
        return container.start([word.replace("=29400", f"={_RENDEZVOUS_PORT}") for word in command], environment)

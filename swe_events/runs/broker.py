"""Run a single Apache Kafka broker (KRaft mode) on loopback, with its data in a run's folder."""

import base64
import secrets
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio
import anyio.to_thread

from swe_events.bus.clients import BrokerUnreachable, probe
from swe_events.config.settings import KafkaConfig
from swe_events.errors import RunError
from swe_events.files import write_text
from swe_events.runs.child_process import ChildProcess, free_ports
from swe_events.runs.downloads import Say, infra_text
from swe_events.runs.java import find_java
from swe_events.runs.kafka_jars import kafka_jars

START_TIMEOUT_S = 120
# The broker shares its machine with a trainer, so these JVM options favour a quick start and little CPU and memory.
_JAVA_OPTIONS = [
    *("-Xmx768m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"),
    *("-Djava.net.preferIPv4Stack=true", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"),
]
# On a full disk, a write to a memory-mapped index faults. Kafka would stay up, and refuse that partition's records for
# good. So the JVM exits instead, and Kafka rebuilds the index when it is started again.
_EXIT_ON_INDEX_FAULT = [
    *("-XX:+UnlockDiagnosticVMOptions", "-XX:-CreateCoredumpOnCrash", "-XX:+SuppressFatalErrorMessage"),
    *("-XX:AbortVMOnException=java.lang.InternalError", "-XX:AbortVMOnExceptionMessage=unsafe memory access"),
]


@dataclass(frozen=True)
class Broker:
    """A local Kafka broker: its `host:port` and its process."""

    address: str
    process: ChildProcess


@asynccontextmanager
async def start_broker(
    folder: Path, maven_mirror: str | None, say: Say, more_listeners: str = "", more_properties: str = ""
) -> AsyncIterator[Broker]:
    """Run a broker until the block ends, downloading Kafka and Java first if they are missing.

    Data goes in `folder/kafka` and logs in `folder/logs`. `more_listeners` is appended to the `listeners` property, so
    it starts with a comma. `more_properties` holds whole lines for `broker.properties`.
    """
    jars = await anyio.to_thread.run_sync(kafka_jars, maven_mirror, say, abandon_on_cancel=True)
    classpath = ":".join(map(str, jars))
    java = await anyio.to_thread.run_sync(find_java, say, abandon_on_cancel=True)
    command = [str(java), *_JAVA_OPTIONS, *_EXIT_ON_INDEX_FAULT, "-cp", classpath]
    home = folder.resolve() / "kafka"
    port, controller_port = free_ports(2)
    properties = home / "broker.properties"
    write_text(
        properties,
        infra_text("broker.properties")
        + f"controller.quorum.voters=1@127.0.0.1:{controller_port}\n"
        + f"listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}{more_listeners}\n"
        + more_properties
        # Use a path relative to the broker's working directory: Kafka would split an absolute one at any comma.
        + "log.dirs=data\n",
    )
    if not (home / "data" / "meta.properties").exists():
        await _format_storage(command, properties)
    process = ChildProcess("broker", [*command, "kafka.Kafka", properties], folder / "logs" / "kafka.log", cwd=home)
    try:
        broker = Broker(f"127.0.0.1:{port}", process)
        await _wait_until_serving(broker)
        yield broker
    finally:
        await process.stop(grace_s=8)


async def _format_storage(java: list[str], properties: Path) -> None:
    """Initialise the data folder with a new cluster id, which KRaft requires before the first start.

    `java` is the command that starts the JVM with Kafka's classpath.
    """
    cluster_id = base64.urlsafe_b64encode(secrets.token_bytes(16)).decode().rstrip("=")
    command = [*java, "kafka.tools.StorageTool", "format", f"--cluster-id={cluster_id}", "-c", str(properties)]
    result = await anyio.run_process(command, check=False, stderr=subprocess.STDOUT, cwd=properties.parent)
    if result.returncode:
        output = " ".join(result.stdout.decode(errors="replace").split())[:200]
        raise RunError(f"Kafka could not format {properties.parent} ({output}); check the disk and Java")


async def _wait_until_serving(broker: Broker) -> None:
    with anyio.move_on_after(START_TIMEOUT_S):
        while broker.process.exit_code is None:
            try:
                return await probe(KafkaConfig(bootstrap_servers=broker.address))
            except BrokerUnreachable:
                await anyio.sleep(0.2)
    raise broker.process.failure()

"""Real SGLang and Dynamo processes, if `tests/contract/run` has installed them."""

import os
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx
import pytest

from swe_events.config.loading import with_settings
from swe_events.engines.dynamo import WORKER_ROUTES
from swe_events.stack import launches
from swe_events.stack.child import Child, free_ports

PYTHON = os.environ.get("SWE_EVENTS_TEST_SGLANG")
needs_sglang = pytest.mark.skipif(not PYTHON, reason="tests/contract/run installs SGLang and runs this")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
CPU_ENVIRONMENT = {"TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}


async def wait_for(child, url, text=""):
    async with httpx.AsyncClient(trust_env=False) as http:
        with anyio.fail_after(280):
            while child.exit_code is None:
                with suppress(httpx.HTTPError):
                    if text in (await http.get(url)).raise_for_status().text:
                        return
                await anyio.sleep(0.5)
    raise child.failure()


@asynccontextmanager
async def started(name, command, environment, logs):
    child = Child(name, command, logs / f"{name}.log", environment | CPU_ENVIRONMENT)
    try:
        yield child
    finally:
        await child.stop(grace_s=0)


def _launch(config, model, port, ranks, flags):
    config = with_settings(
        config, {"sglang.python": PYTHON, "sglang.args": list(flags), "engine.max_total_tokens": 16384}
    )
    return launches.sglang("sglang", config, model, f"http://127.0.0.1:{port}", ["cpu"] * ranks)


@asynccontextmanager
async def sglang_server(config, model, logs, ranks=1, flags=()):
    """Started as `run` would start it. Yields its address."""
    [port] = free_ports(1)
    launch = _launch(config, model, port, ranks, flags)
    async with started("sglang", launch.command, launch.environment, logs) as child:
        await wait_for(child, f"http://127.0.0.1:{port}/ready")
        yield f"http://127.0.0.1:{port}"


def dynamo_environment(logs):
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    return dict.fromkeys(hosts, "127.0.0.1") | {"DYN_FILE_KV": str(logs / "kv"), "DYN_SGLANG_ENABLE_GENERATE": "1"}


def dynamo_frontend(port, logs):
    flags = ["--discovery-backend=file", "--http-host=127.0.0.1", f"--http-port={port}"]
    return started("frontend", [PYTHON, "-m", "dynamo.frontend", *flags], dynamo_environment(logs), logs)


def dynamo_worker(config, model, port, logs):
    launch = _launch(config, model, free_ports(1)[0], 1, ["--discovery-backend=file", "--served-model-name=policy"])
    flags = launch.command[launch.command.index("sglang.launch_server") + 1 :]
    flags += [f"--engine-route={route}={method}" for route, method in WORKER_ROUTES.items()]
    environment = launch.environment | dynamo_environment(logs) | {"DYN_SYSTEM_PORT": str(port)}
    return started(
        f"worker-{port}", [PYTHON, "-P", Path(__file__).with_name("dynamo_worker.py"), *flags], environment, logs
    )

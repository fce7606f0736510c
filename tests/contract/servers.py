"""Real SGLang and Dynamo processes, if `tests/contract/run` has installed them."""

import os
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import anyio
import httpx
import pytest

from swe_events.config.loading import with_settings
from swe_events.engines.dynamo import WORKER_ROUTES
from swe_events.launcher import launches
from swe_events.runs.child_process import ChildProcess, free_ports
from tests.infra.tools import program

_VENV = os.environ.get("SWE_EVENTS_TEST_SGLANG")
PYTHON, PYTHON_OF_DYNAMO = f"{_VENV}/bin/python", f"{_VENV}-of-dynamo/bin/python"
needs_sglang = pytest.mark.skipif(not _VENV, reason="tests/contract/run installs SGLang and runs this")

os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# With a NCCL library in reach, two CPU ranks would try to use it.
CPU_ENVIRONMENT = {"SGLANG_NCCL_SO_PATH": "/absent", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1"}
CPU_ENVIRONMENT |= {"TRITON_INTERPRET": "1"}  # Runs SGLang's own Triton kernels, slowly, for the flags below.

# SGLang's torch attention cannot prefill latent attention, and has no sinks. Its recurrent prefix cache needs a GPU.
_TRITON_PREFILL = "--prefill-attention-backend=triton"
FLAGS = {
    "kimi_k2": [_TRITON_PREFILL],
    "kimi_k25": [_TRITON_PREFILL, "--disable-multimodal"],
    "gpt_oss": ["--attention-backend=triton"],
    "gemma4": ["--attention-backend=triton", "--disable-multimodal"],
    **{name: ["--disable-radix-cache"] for name in ("qwen3_next", "nemotron_h", "granitemoehybrid", "kimi_linear")},
    **{name: ["--disable-radix-cache", "--disable-multimodal"] for name in ("qwen3_5", "qwen3_5_moe")},
}
# Sizes that SGLang's code takes for granted. They are the real models'.
_LATENT_HEADS = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
# On a CPU it pads each rank's share of an expert to 32 rows.
_WIDE_EXPERTS = {"moe_intermediate_size": 64}
SHAPES = {
    **dict.fromkeys(("kimi_k2", "kimi_k25"), _LATENT_HEADS | _WIDE_EXPERTS),
    **dict.fromkeys(("glm4_moe", "gemma4", "kimi_linear"), _WIDE_EXPERTS),
    **{name: _WIDE_EXPERTS | {"shared_expert_intermediate_size": 64} for name in ("qwen3_next", "qwen3_5_moe")},
    "nemotron_h": _WIDE_EXPERTS | {"n_groups": 8, "moe_shared_expert_intermediate_size": 64},
    "granitemoehybrid": {"mamba_n_groups": 8},
    # Its Triton kernels leave out the window's oldest token when they decode, so no request here may fill the window.
    "gpt_oss": {"sliding_window": 128},
}


async def wait_for(child, url, text=""):
    async with httpx.AsyncClient(trust_env=False) as http:
        with anyio.fail_after(400):
            while child.exit_code is None:
                with suppress(httpx.HTTPError):
                    if text in (await http.get(url)).raise_for_status().text:
                        return
                await anyio.sleep(0.5)
    raise child.failure()


@asynccontextmanager
async def started(name, command, environment, logs):
    child = ChildProcess(name, command, logs / f"{name}.log", environment | CPU_ENVIRONMENT)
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
async def sglang_on_two_machines(config, model, logs, flags):
    """Two servers of one rank each, which form one engine. Yields the address of the first."""
    *ports, rendezvous = free_ports(3)
    async with AsyncExitStack() as stack:
        children = []
        for number, port in enumerate(ports):
            own = ["--nnodes=2", f"--node-rank={number}", f"--dist-init-addr=127.0.0.1:{rendezvous}"]
            launch = _launch(config, model, port, 2, [*flags, *own])
            child = started(f"machine-{number}", launch.command, launch.environment, logs)
            children.append(await stack.enter_async_context(child))
        await wait_for(children[0], f"http://127.0.0.1:{ports[0]}/ready")
        yield f"http://127.0.0.1:{ports[0]}"


@asynccontextmanager
async def sglang_server(config, model, logs, ranks=1, flags=(), script=None):
    """Started as `run` would start it, or through a `script`. Yields its address."""
    [port] = free_ports(1)
    launch = _launch(config, model, port, ranks, flags)
    if script:
        launch.command[2:4] = [str(script)]
    async with started("sglang", launch.command, launch.environment, logs) as child:
        await wait_for(child, f"http://127.0.0.1:{port}/ready")
        yield f"http://127.0.0.1:{port}"


@asynccontextmanager
async def dynamo_discovery(logs):
    """Yields the environment of a process that joins this Dynamo deployment."""
    clients, peers = (f"http://127.0.0.1:{port}" for port in free_ports(2))
    flags = [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}", f"--listen-peer-urls={peers}"]
    hosts = ("DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST", "DYN_SYSTEM_HOST")
    settings = {"ETCD_ENDPOINTS": clients, "DYN_EVENT_PLANE": "zmq", "DYN_SGLANG_ENABLE_GENERATE": "1"}
    async with started("etcd", [program("etcd"), f"--data-dir={logs / 'etcd'}", *flags], {}, logs) as child:
        await wait_for(child, f"{clients}/health", "true")
        yield dict.fromkeys(hosts, "127.0.0.1") | settings


def dynamo_frontend(port, discovery, logs):
    command = [PYTHON, "-m", "dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={port}"]
    return started("frontend", command, discovery, logs)


def dynamo_worker(config, model, port, discovery, logs, *, pinned):
    launch = _launch(config, model, free_ports(1)[0], 1, ["--served-model-name=policy"])
    flags = launch.command[launch.command.index("sglang.launch_server") + 1 :]
    flags += [
        f"--engine-route={route}={method}" for route, method in list(WORKER_ROUTES.items())[: 2 if pinned else None]
    ]
    fixed = [PYTHON, "-P", Path(__file__).with_name("dynamo_worker.py")]
    program = [PYTHON_OF_DYNAMO, "-m", "dynamo.sglang"] if pinned else fixed
    environment = launch.environment | discovery | {"DYN_SYSTEM_PORT": str(port)}
    return started(f"worker-{port}", [*program, *flags], environment, logs)

"""Build the command and environment of each process that `swe-events run` starts.

The live config is the run's config plus the addresses chosen at start-up. A slot is a GPU's number, or "cpu".
"""

import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from swe_events.config import Config
from swe_events.config.loading import as_overrides
from swe_events.config.section import Slot
from swe_events.errors import SUPERVISED
from swe_events.models.cores import LOCK_VARIABLE
from swe_events.models.experts import expert_shape
from swe_events.models.hub import read_config
from swe_events.monitoring.address import GENERATED_TOKEN
from swe_events.runs.folder import RunFolder
from swe_events.service.admin_key import admin_key

COMMAND = (sys.executable, "-P", "-m", "swe_events")
_LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_SGLANG_KEEP_SET_CAP = 4096


class Launch(NamedTuple):
    """How to start one process. `environment` is added to `os.environ`. `log` names a file in the run's `logs/`."""

    name: str
    command: list[str]
    environment: dict[str, str]
    log: str


def service(name: str, folder: RunFolder) -> Launch:
    """The launch of `swe-events NAME` on the run's live config."""
    environment = {
        SUPERVISED: "1",
        "TMPDIR": str(folder.scratch),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "OPENBLAS_NUM_THREADS": "1",
        # Make idle OpenMP threads sleep. Spin-waiting would take cores from the other services.
        "OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY", "PASSIVE"),
        # Micro-batches of many sizes would fragment a GPU's memory.
        "PYTORCH_CUDA_ALLOC_CONF": os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
        LOCK_VARIABLE: str(folder.scratch / "cores.lock"),
    }
    return Launch(name, [*COMMAND, name, str(folder.live_config_file.resolve())], environment, f"{name}.jsonl")


def worker(folder: RunFolder) -> Launch:
    """The launch of a rollout worker. On shutdown it drops unfinished episodes, since the engine is stopping too."""
    launch = service("rollout", folder)
    return launch._replace(command=[*launch.command, "--set=rollout.drain_s=0"])


def feeder(folder: RunFolder, last_step: int) -> Launch:
    """The launch of the feeder, which publishes tasks. It publishes none past `last_step`, so training pauses there."""
    launch = service("feeder", folder)
    return launch._replace(command=[*launch.command, f"--set=steps={last_step}"])


def sft(config: Config, config_file: Path, source: Path) -> Launch:
    """The launch of `swe-events sft` on `source`, under `torchrun` if `devices.trainer` is set."""
    command = [*COMMAND, "sft", str(source), f"--output={config.sft.dir}", f"--config={config_file}"]
    launch = Launch("sft", command, {SUPERVISED: "1", "TMPDIR": str(config_file.parent)}, "sft.log")
    return on_ranks(launch, config) if config.devices.trainer else launch


def monitor(folder: RunFolder, port: int, token: str | None) -> Launch:
    """The launch of the monitor. The port is a flag, not in the live config, so a second monitor can use another."""
    launch = service("monitor", folder)
    environment = launch.environment | ({GENERATED_TOKEN: token} if token else {})
    return launch._replace(command=[*launch.command, f"--set=monitor.port={port}"], environment=environment)


def trainer(config: Config, folder: RunFolder) -> Launch:
    """The launch of the trainer, under `torchrun` if `devices.trainer` is set."""
    launch = service("trainer", folder)
    if not config.trainer.local_dir:
        local_dir = str(folder.path.resolve() / "checkpoints")
        launch.command.append(f"--set=trainer.local_dir={json.dumps(local_dir, ensure_ascii=False)}")
    return on_ranks(launch, config) if config.devices.trainer else launch


def on_ranks(launch: Launch, config: Config) -> Launch:
    """Wrap a single-process launch in `torchrun`, with one rank for each device in `devices.trainer`."""
    slots = config.devices.trainer
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={len(slots)}", "--no-python"]
    # Rendezvous through a new temporary file at each start, which needs no port.
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-endpoint=", "--local-addr=127.0.0.1"]
    environment = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": str(config.trainer.threads or 1)}
    environment["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(math.ceil(config.trainer.stop_grace_s))
    return launch._replace(
        command=[*torchrun, *rendezvous, *launch.command, f"--set=model.device={_device_type(slots)}"],
        environment=launch.environment | environment | _LOOPBACK_ONLY | _visible_devices(slots),
    )


def engines(config: Config, folder: RunFolder, model: Path) -> list[Launch]:
    """The launches of the inference engines: SGLang servers, the local engine, or none if they already run.

    `config` is the live config, which has a URL for each SGLang server in `devices.engines`.
    """
    if config.devices.engines:
        servers = enumerate(zip(config.engine.urls, config.devices.engines, strict=True))
        return [sglang(f"engine-{number}", config, model, url, slots) for number, (url, slots) in servers]
    if config.engine.urls:
        return []
    launch = service("engine", folder)
    overrides = as_overrides({"model.name": model, "sft.steps": 0})
    return [launch._replace(command=[*launch.command, *(f"--set={override}" for override in overrides)])]


def sglang(name: str, config: Config, model: Path, url: str, slots: Sequence[Slot]) -> Launch:
    """The launch of an SGLang server on `url`'s port, tensor-parallel over `slots`."""
    flags = [f"--model-path={model}", "--host=127.0.0.1", f"--port={urlsplit(url).port}", f"--tp-size={len(slots)}"]
    # Let SGLang return more than top-k candidate ids for each token: on a GPU, tied probabilities can add more.
    flags += [f"--sampling-mask-max-tokens={max(_SGLANG_KEEP_SET_CAP, 2 * config.sampling.top_k)}"]
    if expert_shape(read_config(model)):
        flags += ["--enable-return-routed-experts", "--disable-shared-experts-fusion"]
    if config.model.trust_remote_code:
        flags += ["--trust-remote-code"]
    environment = (
        {"SGLANG_ADMIN_API_KEY": admin_key(), "SGLANG_HOST_IP": "127.0.0.1"} | _LOOPBACK_ONLY | _visible_devices(slots)
    )
    if _device_type(slots) == "cpu":
        flags += ["--device=cpu", "--dtype=float32", "--attention-backend=torch_native", "--sleep-on-idle"]
        flags += [f"--max-total-tokens={config.engine.max_total_tokens}"]
        environment |= {"SGLANG_USE_CPU_ENGINE": "1", "OMP_NUM_THREADS": str(config.engine.threads or 1)}
        if len(slots) > 1:  # Bind all ranks to the same cores. By default SGLang needs a NUMA node for each rank.
            cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[: config.engine.threads or 1]))
            environment["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join([cores] * len(slots))
    else:
        flags += [f"--dtype={config.model.dtype}"]
        if set(slots) & set(config.devices.trainer):  # SGLang would fill the GPU with its KV cache.
            flags += [f"--max-total-tokens={max(config.engine.max_total_tokens, config.agent.context_tokens or 0)}"]
    command = [config.sglang.python or sys.executable, "-P", "-m", "sglang.launch_server", *flags, *config.sglang.args]
    return Launch(name, command, environment, f"{name}.log")


def _device_type(slots: Sequence[Slot]) -> str:
    return "cpu" if "cpu" in slots else "cuda"


def _visible_devices(slots: Sequence[Slot]) -> dict[str, str]:
    """CUDA_VISIBLE_DEVICES for these slots. If that variable is already set, GPU numbers are indexes into its list."""
    visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else None
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(visible[slot] if visible else str(slot) for slot in slots if slot != "cpu")
    }

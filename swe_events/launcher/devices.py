"""Check the device map (the `devices` config section) before anything is downloaded or started.

The map gives each inference engine and the trainer a list of slots, one for each rank: a GPU's number, or "cpu".
"""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from swe_events.config import Config
from swe_events.config.section import Slot
from swe_events.errors import RunError
from swe_events.runs.downloads import Say

_GB = 1e9
_TIMEOUT_S = 120


def check_devices(config: Config, model_folder: Path, say: Say) -> None:
    """Raise unless the device map is complete, its GPUs exist, SGLang is installed if needed, and the model should fit.

    The memory estimates are shown through `say`. `model_folder` needs only the model's config.json.
    """
    if config.engine.urls and config.devices.engines:
        raise RunError("engine.urls names engines that already run, and devices.engines starts some; unset one")
    devices = config.devices
    takes_first_gpu = config.model.device in ("auto", "cuda")
    on_gpus = any(slot != "cpu" for slots in (*devices.engines, devices.trainer) for slot in slots)
    if on_gpus and takes_first_gpu and not (devices.trainer and (devices.engines or config.engine.urls)):
        missing = "engines" if devices.trainer else "trainer"
        raise RunError(
            f"the device map has no {missing}, which would take GPU 0; set devices.{missing} or model.device"
        )
    if config.devices.engines:
        _check_sglang_is_installed(config.sglang.python or sys.executable)
    capacities = {slot: _capacity(slot) for slots in (*devices.engines, devices.trainer) for slot in slots}
    if not capacities or not devices.check_memory:
        return
    totals = Counter[Slot]()
    for role, slots, size in _memory_needs(config, model_folder, say):
        say(f"Memory for {role}: about {size / _GB:.3g} GB a rank, on {', '.join(map(_name, dict.fromkeys(slots)))}")
        for slot in slots:
            totals[slot] += size
    for slot, size in totals.items():
        if size > capacities[slot]:
            raise RunError(
                f"{_name(slot)} has {capacities[slot] / _GB:.3g} GB, and would need about {size / _GB:.3g}; "
                "find a layout that fits with `swe-events plan`, or set devices.check_memory = false"
            )


def _memory_needs(config: Config, model_folder: Path, say: Say) -> Iterator[tuple[str, Sequence[Slot], int]]:
    """Each role of the device map, its slots, and the bytes that it needs on each."""
    from swe_events.models.building import empty_model, loading
    from swe_events.planning.dry_run import CannotPlan, trainer_memory
    from swe_events.planning.plan import as_on_gpu, engine_bytes, reserve_bytes

    with loading(model_folder):
        model = empty_model(model_folder, trust_remote_code=config.model.trust_remote_code)
    context = max(config.trainer.micro_batch_tokens, config.agent.context_tokens or 0)
    for number, slots in enumerate(config.devices.engines):
        size = engine_bytes(config, model, context, on_gpu="cpu" not in slots) // len(slots)
        yield f"engine {number}", slots, int(size + reserve_bytes(size))
    if slots := config.devices.trainer:
        on_gpu = "cpu" not in slots
        simulated = as_on_gpu(config) if on_gpu else config
        try:
            memory = trainer_memory(simulated, model_folder, len(slots), context, on_gpu=on_gpu, timeout_s=_TIMEOUT_S)
        except CannotPlan as error:
            say(f"No estimate of the trainer's memory: {error}")
        else:
            yield "the trainer", slots, int(memory.peak + reserve_bytes(memory.peak))


def _check_sglang_is_installed(python: str) -> None:
    probe = "import importlib.util, sys; sys.exit(not all(map(importlib.util.find_spec, ['sglang', 'sgl_kernel'])))"
    try:
        subprocess.run([python, "-P", "-c", probe], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise RunError(
            f"devices.engines needs SGLang, and {python} has none; install SGLang there, or set sglang.python"
        ) from error


def _capacity(slot: Slot) -> int:
    """The device's total memory in bytes. Raises if there is no such GPU."""
    import torch

    if slot == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    count = torch.cuda.device_count()
    if slot >= count:
        raise RunError(f"the device map names GPU {slot}, and this machine has {count}; GPUs are numbered from 0")
    return int(torch.cuda.get_device_properties(slot).total_memory)


def _name(slot: Slot) -> str:
    return "the CPU" if slot == "cpu" else f"GPU {slot}"

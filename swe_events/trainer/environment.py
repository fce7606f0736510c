"""The libraries and hardware that must be the same for a repeated training step to give bit-identical weights."""

from importlib.metadata import version

import torch

from swe_events.trainer.distributed import Ranks


def environment(ranks: Ranks) -> dict[str, str]:
    """This trainer's library versions and hardware, recorded so that a replay whose weights differ can say why."""
    described = {name: version(name) for name in ("swe-events", "transformers")} | {
        "torch": str(torch.__version__),
        "device": str(ranks.device),
        "cpu": torch.backends.cpu.get_cpu_capability(),
        "threads": str(torch.get_num_threads()),
        "ranks": f"{ranks.replicas} x {ranks.size // ranks.replicas}",
    }
    if ranks.context.size > 1:
        described["ranks"] += f", context parallel over {ranks.context.size}"
    if ranks.expert_mesh:
        described["ranks"] += f", expert parallel over {ranks.expert_mesh['expert'].size()}"
    if ranks.device.type == "cuda":
        described["gpu"] = torch.cuda.get_device_name(ranks.device)
    return described

"""Dividing a model over the trainer's ranks, and only then giving it memory.

FSDP2 shards every parameter, and gathers a layer while it runs. With expert parallelism, a rank gathers only its own
experts, and `transformers` sends each token to the ranks of the experts that it chose.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from swe_events.errors import RunError
from swe_events.models.building import allocate
from swe_events.models.layers import decoder_layers
from swe_events.trainer.distributed import Ranks

Result = TypeVar("Result")


class Root(nn.Module):
    """Wraps any computation on the model in a module call, so that FSDP gathers the embeddings and the head for it.

    The trainer uses the embeddings and the head without calling the model's own `forward`.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[PreTrainedModel], Result]) -> Result:
        return compute(self.model)


def shard(model: PreTrainedModel, ranks: Ranks, gathered_dtype: torch.dtype | None) -> Root:
    """Shard a model that has no memory yet, and allocate this rank's part. Layers are gathered in `gathered_dtype`."""
    root = Root(model)
    if not ranks.mesh:
        allocate(root, ranks.device)
        return root
    precision = MixedPrecisionPolicy(gathered_dtype, torch.float32, cast_forward_inputs=False)
    units = [(module, ranks.mesh) for module in (*decoder_layers(model), root)]
    if ranks.expert_mesh:
        mesh = ranks.expert_mesh[("replica", "expert_shard") if ranks.replicas > 1 else "expert_shard"]
        units[:0] = [(experts, mesh) for experts in _divide_experts(model, ranks.expert_mesh)]
    for module, mesh in units:
        fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
    buffers = dict(root.named_buffers(remove_duplicate=False))
    root.to_empty(device=ranks.device)
    for name, buffer in root.named_buffers(remove_duplicate=False):
        buffer.copy_(buffers[name])
    return root


def divisible_experts(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The modules of stacked experts that `transformers` can divide over ranks, by name."""
    modules = model.named_modules()
    return {
        name: module
        for name, module in modules
        if hasattr(module, "_is_expert_parallel") and not any(child.state_dict() for child in module.children())
    }


def _divide_experts(model: PreTrainedModel, mesh: DeviceMesh) -> list[nn.Module]:
    """Give each rank of the mesh's `expert` axis its share of every layer's experts. Returns the experts' modules."""
    try:
        from transformers.distributed.expert_parallel import apply_expert_parallelism
    except ImportError as error:
        raise RunError("this transformers lacks expert parallelism; install 5.27 or later") from error

    groups = mesh["expert"].size()
    modules = divisible_experts(model)
    if not modules:
        raise RunError("the model has no stacked experts to divide; unset trainer.expert_parallel")
    plan = {}
    for name, experts in modules.items():
        for key, parameter in experts.named_parameters():
            if len(parameter) % groups:
                raise RunError(
                    f"trainer.expert_parallel = {groups} does not divide the model's {len(parameter)} experts; "
                    "choose a number that does"
                )
            plan[f"{name}.{key}"] = "grouped_gemm"
        plan[name] = "ep_dispatch_experts"
    apply_expert_parallelism(model, mesh["expert"], mesh["tensor"], plan, "all_to_all")
    return list(modules.values())

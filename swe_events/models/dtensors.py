"""Working with a DTensor of which each rank holds consecutive rows. Each function also takes a plain tensor.

FSDP2 shards a parameter by rows. Expert parallelism first divides stacked experts among groups of ranks.
"""

import functools
import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta


def local(tensor: Tensor) -> Tensor:
    """This rank's rows, as a detached view."""
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def sharded_like(model_tensor: Tensor, rows: Tensor) -> Tensor:
    """The inverse of `local`: wrap this rank's `rows`, of any width, in a DTensor sharded like `model_tensor`."""
    if not isinstance(model_tensor, DTensor):
        return rows
    whole = torch.empty(len(model_tensor), *rows.shape[1:], device="meta")
    spec = DTensorSpec(
        model_tensor.device_mesh, model_tensor.placements, TensorMeta(whole.shape, whole.stride(), rows.dtype)
    )
    return DTensor(rows, spec, requires_grad=False)  # `from_local` would move offloaded rows to the GPU.


def first_row(tensor: Tensor) -> int:
    """The index, in the whole tensor, of this rank's first row."""
    return _rows_by_rank(tensor.device_mesh, len(tensor))[dist.get_rank()].start if isinstance(tensor, DTensor) else 0


def first_element(tensor: Tensor) -> int:
    """The index, in the whole flattened tensor, at which this rank's shard starts."""
    return first_row(tensor) * math.prod(tensor.shape[1:])


def elements_by_rank(tensor: DTensor) -> dict[int, range]:
    """The elements of the flattened tensor that each rank of this replica holds, in rising order."""
    width = math.prod(tensor.shape[1:])
    rows = _rows_by_rank(tensor.device_mesh, len(tensor))
    return {rank: range(own.start * width, own.stop * width) for rank, own in rows.items() if own}


def expert_groups(tensor: Tensor) -> int:
    """The number of groups of ranks that a tensor of stacked experts is divided among. 1 for any other tensor."""
    return _expert_groups(tensor.device_mesh) if isinstance(tensor, DTensor) else 1


def _expert_groups(mesh: DeviceMesh) -> int:
    return dict(zip(mesh.mesh_dim_names or (), mesh.shape, strict=True)).get("expert", 1)


@functools.cache
def _rows_by_rank(mesh: DeviceMesh, rows: int) -> dict[int, range]:
    ranks = mesh.mesh[mesh.get_local_rank("replica")] if "replica" in (mesh.mesh_dim_names or ()) else mesh.mesh
    groups = ranks.reshape(-1, _expert_groups(mesh)).T.tolist()
    per_group = rows // len(groups)
    per_rank = -(-per_group // len(groups[0]))
    return {
        rank: range(number * per_group, (number + 1) * per_group)[place * per_rank :][:per_rank]
        for number, group in enumerate(groups)
        for place, rank in enumerate(group)
    }

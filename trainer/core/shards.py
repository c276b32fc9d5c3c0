"""Tensors whose rows are split over the ranks, as FSDP2 keeps them. Each function leaves any other tensor as it is."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")  # Importing DTensor would slow every start.


def own_part(tensor: Any) -> Tensor:
    """This rank's rows. They share the tensor's memory, and are outside autograd."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local().detach()


def whole(tensor: Any) -> Tensor:
    """Every rank must call it."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor


def is_split_by_rows(tensor: Any) -> bool:
    *across_groups, within_group = tensor.placements
    return within_group.is_shard(0) and all(each.is_replicate() for each in across_groups)


def mesh_of(values: Iterable[Any]) -> Any:
    """How the ranks share the first of these that is sharded. None if none is."""
    return next((value.device_mesh for value in values if is_sharded(value)), None)


def place_in_group(mesh: "DeviceMesh") -> tuple[int, int]:
    """Which of how many shards this rank holds."""
    return mesh.get_local_rank(mesh.ndim - 1), mesh.size(mesh.ndim - 1)


def own_rows(rows: int, mesh: "DeviceMesh") -> range:
    number, count = place_in_group(mesh)
    size = math.ceil(rows / count)
    return range(rows)[number * size : (number + 1) * size]


def cut_own_rows(tensor: Tensor, mesh: "DeviceMesh") -> Tensor:
    """A view of the rows of a whole tensor that this rank would keep."""
    rows = own_rows(len(tensor), mesh)
    return tensor[rows.start : rows.stop]


def from_own_part(part: Tensor, shape: torch.Size, mesh: "DeviceMesh") -> Tensor:
    from torch.distributed.tensor import DTensor, Replicate, Shard

    placements = [*[Replicate()] * (mesh.ndim - 1), Shard(0)]
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part.to(mesh.device_type), mesh, placements, shape=shape, stride=strides)


def on_all_shards(flags: list[bool], tensors: Iterable[Tensor]) -> list[bool]:
    """Whether each flag, which says something of this rank's part of the tensors, holds on every rank."""
    sharded = next(filter(is_sharded, tensors), None)
    if sharded is None:
        return flags
    votes = torch.tensor(flags, dtype=torch.uint8, device=sharded.device)
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return votes.bool().tolist()

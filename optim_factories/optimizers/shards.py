"""Plain tensors and DTensors alike: local parts, and sums over the whole tensor."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

_DOT_CHUNK = 1 << 20
_DOT_WORTHWHILE = 1 << 14


def local(tensor: Tensor) -> Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def locals_of(tensors: list[Tensor]) -> list[Tensor]:
    """The local parts of tensors that share one layout."""
    return [local(tensor) for tensor in tensors] if isinstance(tensors[0], DTensor) else tensors


def layout_of(tensor: Tensor) -> Hashable:
    return (tensor.device_mesh, tensor.placements) if type(tensor) is DTensor else None


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(full: Tensor, like: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank holds whole."""
    if isinstance(like, DTensor) and not isinstance(full, DTensor):
        return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
    return full


def wrap_like(part: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor):
        return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return part


def placed_like(grad: Tensor, param: Tensor) -> Tensor:
    """Tensor parallelism can leave a gradient as partial sums."""
    if isinstance(grad, DTensor) and isinstance(param, DTensor) and grad.placements != param.placements:
        return grad.redistribute(placements=param.placements)
    return grad


def sum_over_shards(partial: Tensor, like: Tensor) -> Tensor:
    if isinstance(like, DTensor):
        for dim, placement in enumerate(like.placements):
            if not placement.is_replicate():
                dist.all_reduce(partial, group=like.device_mesh.get_group(dim))
    return partial


def square_sums(tensors: list[Tensor]) -> Tensor:
    """The sum of squares of each local tensor, in at least fp32. The tensors share a device and dtype."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    large = [i for i, t in enumerate(tensors) if t.numel() >= _DOT_WORTHWHILE] if tensors[0].is_cpu else []
    if not large or dtype.is_complex:
        return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype)).square_()
    # On CPU, torch's norm is slower than a dot product and is off by 0.1% at 16M elements.
    small = sorted(set(range(len(tensors))).difference(large))
    sums = torch.zeros(len(tensors), dtype=dtype)
    if small:
        sums[small] = square_sums([tensors[index] for index in small])
    sums[large] = torch.tensor([_dot_with_itself(tensors[index], dtype) for index in large], dtype=dtype)
    return sums


def _dot_with_itself(tensor: Tensor, dtype: torch.dtype) -> float:
    pieces = (piece.to(dtype) for piece in tensor.reshape(-1).split(_DOT_CHUNK))
    return sum(torch.dot(piece, piece).item() for piece in pieces)


def global_norm(grads: Sequence[Tensor]) -> Tensor:
    alike = defaultdict(list)
    for grad in grads:
        dense = grad.coalesce().values() if grad.is_sparse else grad
        alike[dense.device, dense.dtype, layout_of(dense)].append(dense)
    totals = [sum_over_shards(square_sums(locals_of(same)).sum(), same[0]) for same in alike.values()]
    return torch.stack([total.to(totals[0].device) for total in totals]).sum().sqrt()

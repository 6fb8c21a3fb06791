"""How Megatron cuts each parameter: along a dimension over tensor ranks, and then flat over data ranks."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor

from optim_factories.core.declarations import Shape
from optim_factories.groups.layouts import layout_of
from optim_factories.groups.parameters import Entry
from optim_factories.hosts.mcore.descriptions import own_key, tensors_of
from optim_factories.runtime.sharding import Cut, Placement, Sharding


class FlatSharding(Sharding):
    def __init__(self, placements: dict[Tensor, Placement]) -> None:
        self._of = placements

    def placement(self, param: Tensor) -> Placement:
        return self._of[param]

    def shapes(self, params: list[Tensor]) -> list[Shape]:
        return [self._of[param].shape for param in params]

    def kinds(self, params: list[Tensor]) -> list[Hashable]:
        return [(self._of[param].obstacle, *(cut.group for cut in self._of[param].cuts)) for param in params]


def flat_cuts(distributed_optimizer: Any) -> dict[int, Cut]:
    """Returns each parameter's cut over the data ranks, by its id. Each rank owns an equal stretch of every bucket."""
    group, cuts = distributed_optimizer.data_parallel_group, {}
    for buffer in distributed_optimizer.buffers:
        for param, (start, end, index) in buffer.param_index_map.items():
            bucket = buffer.buckets[index]
            stretch = bucket.grad_data.numel() // group.size()
            edges = [min(max(bucket.offset + rank * stretch, start), end) for rank in range(group.size() + 1)]
            cuts[id(param)] = Cut(group, param.device, None, tuple(b - a for a, b in itertools.pairwise(edges)))
    return cuts


def placement_of(entry: Entry, description: Any, flat: Cut) -> Placement:
    """Reads a placement from the checkpoint's description. Transformer Engine's marks are wrong for several layers."""
    shape, tensors = list(entry.param.shape), tensors_of(description)
    if type(entry.lineages[0][-1][1]).__name__ == "GroupedMLP":
        obstacle = f"{entry.name} packs several experts; use Transformer Engine's grouped MLP, or adamw or lion"
        return Placement(tuple(shape), (flat,), obstacle=obstacle)
    whole = {own_key(each): math.prod(each.global_shape[each.prepend_axis_num :]) for each in tensors}
    ranks = sum(whole.values()) // max(1, entry.param.numel())
    if ranks <= 1:
        return Placement(tuple(shape), (flat,), layout_of(entry, 1))
    group = parallel_state.get_tensor_model_parallel_group()
    if any(name == "experts" for name, _ in entry.lineages[0]):
        group = parallel_state.get_expert_tensor_parallel_group()
    first = tensors[0]
    sizes = zip(first.global_shape[first.prepend_axis_num :], first.local_shape, strict=True)
    dims = [dim for dim, (size, own) in enumerate(sizes) if size != own]
    if ranks != group.size() or len(dims) != 1 or len(first.local_shape) != len(shape):
        obstacle = f"{entry.name} is cut in a way that is not known here; use an elementwise optimizer, such as adamw"
        return Placement(tuple(shape), (flat,), obstacle=obstacle)
    cut = Cut(group, torch.device(flat.device), dims[0], (shape[dims[0]],) * ranks)
    shape[dims[0]] *= ranks
    return Placement(tuple(shape), (cut, flat), layout_of(entry, ranks))

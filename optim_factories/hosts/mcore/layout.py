"""How Megatron cuts each parameter: along a dimension over tensor ranks, and then flat over data ranks."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import torch
from megatron.core import parallel_state
from torch import Tensor, nn

from optim_factories.core.errors import refusal
from optim_factories.core.update import Shape
from optim_factories.groups.parameters import Entry
from optim_factories.hosts.mcore.descriptions import own_key, tensors_of
from optim_factories.runtime.sharding import Cut, Fused, Placement, Sharding


class FlatSharding(Sharding):
    def __init__(self, placements: dict[Tensor, Placement]) -> None:
        self._of = placements

    def placement(self, param: Tensor) -> Placement:
        return self._of[param]

    def shapes(self, params: list[Tensor]) -> list[Shape]:
        return [self._of[param].shape for param in params]

    def kinds(self, params: list[Tensor]) -> list[Hashable]:
        return [tuple(cut.group for cut in self._of[param].cuts) for param in params]


def flat_cuts(distributed_optimizer: Any) -> dict[int, Cut]:
    """By a parameter's id. Each data rank owns an equal stretch of every bucket, wherever its tensors begin and end."""
    group, cuts = distributed_optimizer.data_parallel_group, {}
    for buffer in distributed_optimizer.buffers:
        for param, (start, end, index) in buffer.param_index_map.items():
            bucket = buffer.buckets[index]
            stretch = bucket.grad_data.numel() // group.size()
            edges = [min(max(bucket.offset + rank * stretch, start), end) for rank in range(group.size() + 1)]
            cuts[id(param)] = Cut(group, param.device, None, tuple(b - a for a, b in itertools.pairwise(edges)))
    return cuts


def placement_of(entry: Entry, description: Any, flat: Cut) -> Placement:
    """From the checkpoint's description: Transformer Engine's marks on parameters are wrong for several layers."""
    shape, tensors = list(entry.param.shape), tensors_of(description)
    whole = {own_key(each): math.prod(each.global_shape[each.prepend_axis_num :]) for each in tensors}
    ranks = sum(whole.values()) // max(1, entry.param.numel())
    if ranks <= 1:
        return Placement(tuple(shape), (flat,), _fused(entry, 1))
    is_expert = any(name == "experts" for name, _ in entry.lineages[0])
    group = (
        parallel_state.get_expert_tensor_parallel_group()
        if is_expert
        else parallel_state.get_tensor_model_parallel_group()
    )
    first = tensors[0]
    sizes = zip(first.global_shape[first.prepend_axis_num :], first.local_shape, strict=True)
    dims = [dim for dim, (size, own) in enumerate(sizes) if size != own]
    if ranks != group.size() or len(dims) != 1 or len(first.local_shape) != len(shape):
        remedy = "it is cut in a way that is not known here; use an elementwise optimizer, such as adamw or lion"
        raise refusal("parameter", entry.name, remedy)
    cut = Cut(group, torch.device(flat.device), dims[0], (shape[dims[0]],) * ranks)
    shape[dims[0]] *= ranks
    return Placement(tuple(shape), (cut, flat), _fused(entry, ranks))


def _fused(entry: Entry, ranks: int) -> Fused | None:
    lineage = [(name, module) for name, module in entry.lineages[0] if name != "to_wrap"]
    if entry.param.ndim != 2 or len(lineage) < 2:
        return None
    (_, block), (name, _), rows = *lineage[-2:], len(entry.param)
    config: Any = getattr(block, "config", None)
    if name == "linear_fc1" and getattr(config, "gated_linear_unit", False):
        return (rows // 2, rows // 2)  # each tensor rank has its share of the gate, and then of the projection
    if name in ("linear_qkv", "linear_kv") and config is not None:
        head, queries = config.kv_channels, config.kv_channels * config.num_attention_heads // config.num_query_groups
        # For each group of heads: its queries, on some models a gate for them, its key and its value.
        wide = (rows * ranks // config.num_query_groups - 2 * head) // queries if name == "linear_qkv" else 0
        return (*[queries] * wide, head, head)
    return None


def packs_experts(entry: Entry) -> bool:
    """The legacy grouped MLP keeps all of a rank's experts in one matrix."""
    owner: nn.Module = entry.lineages[0][-1][1]
    return type(owner).__name__ == "GroupedMLP"

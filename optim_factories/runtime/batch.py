"""Parameters that one call can update together."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from optim_factories.core.update import Update
from optim_factories.runtime.sharding import Placement, Sharding

Group = dict[str, Any]
State = dict[str, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

MASTER = "master_param"
LOW_PRECISION = (torch.float16, torch.bfloat16)
_CPU = torch.device("cpu")
_LEAST_BUCKET_CPU = 1 << 18
_LEAST_BUCKET_DEVICE = 1 << 26


def working_dtype(update: Update, param: Tensor) -> torch.dtype:
    """The dtype of the state, and of the weights while they are updated."""
    widened = param.dtype in LOW_PRECISION and (update.fp32_state or update.master_weights or update.backend != "torch")
    return torch.float32 if widened else param.dtype


def working_device(update: Update, param: Tensor) -> torch.device:
    return _CPU if update.on_host else param.device


def keeps_master(update: Update, param: Tensor) -> bool:
    elsewhere = working_dtype(update, param) != param.dtype or working_device(update, param) != param.device
    return update.master_weights and elsewhere


def current_weights(weight: Tensor, master: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The master where the weight still is its rounding, and the weight where anyone has written to it since."""
    if master is None:
        return weight.to(dtype)
    weight = weight.to(master.device)
    same = is_rounding_of(weight, master) if torch.compiler.is_compiling() else master.to(weight.dtype) == weight
    return torch.where(same, master, weight.to(dtype))


def is_rounding_of(weight: Tensor, master: Tensor) -> Tensor:
    """Without the cast to bf16 or fp16, which Inductor would leave out. It rounds by Veltkamp's splitting."""
    narrow = torch.finfo(weight.dtype)
    widened = master * (narrow.eps * 2**23) + master
    error = (master - (widened - (widened - master))).abs()
    return (master - weight).abs() <= error.clamp(min=narrow.tiny * narrow.eps / 2)


def follow_writes(weights: list[Tensor], masters: list[Tensor]) -> None:
    for weight, master in zip(weights, masters, strict=True):
        # On the host it is cheaper to look first. On a GPU the look would stall the stream.
        if not (master.is_cpu and torch.equal(master.to(weight.dtype), weight.cpu())):
            master.copy_(current_weights(weight, master, master.dtype))


@dataclass
class Batch:
    """They share a group, a dtype, a device, and the process groups that they are cut over."""

    update: Update
    sharding: Sharding
    key: Hashable
    """The same from step to step."""
    params: list[Tensor]
    states: list[State]
    weights: list[Tensor]
    """This rank's parts, as are the lists below. A part may be empty."""
    grads: list[Tensor]
    masters: list[Tensor] = field(default_factory=list)
    buffers: dict[str, list[Tensor]] = field(default_factory=dict)
    steps: list[Tensor] = field(default_factory=list)
    number: int = 0
    """Of this update, from 1."""
    memo: dict[str, Any] = field(default_factory=dict, init=False)
    """What an executor has worked out for these very lists. It lasts for one step."""

    @property
    def dtype(self) -> torch.dtype:
        return working_dtype(self.update, self.params[0])

    @property
    def device(self) -> torch.device:
        return working_device(self.update, self.params[0])

    def placement(self, index: int = 0) -> Placement:
        return self.sharding.placement(self.params[index])

    def pick(self, indices: Sequence[int]) -> "Batch":
        if len(indices) == len(self.params):
            return self
        names = ("params", "states", "weights", "grads", "masters", "steps")
        lists: dict[str, Any] = {name: pick(column, indices) for name in names if (column := getattr(self, name))}
        buffers = {name: pick(column, indices) for name, column in self.buffers.items()}
        return replace(self, key=(self.key, indices[0]), buffers=buffers, **lists)

    def buckets(self, bounded: bool = True) -> Iterator[Sequence[int]]:
        """Runs of tensors that are not empty. To bound temporaries, none is larger in total than the largest one."""
        sizes = list(map(Tensor.numel, self.weights))
        if not bounded and all(sizes):
            yield range(len(sizes))
            return
        limit = max(*sizes, _LEAST_BUCKET_CPU if self.device == _CPU else _LEAST_BUCKET_DEVICE)
        bucket: list[int] = []
        filled = 0
        for index, size in enumerate(sizes):
            if filled + size > limit:
                yield bucket
                bucket, filled = [], 0
            if size:
                bucket.append(index)
                filled += size
        if bucket:
            yield bucket


def pick(values: list[Item], indices: Sequence[int]) -> list[Item]:
    return values if len(indices) == len(values) else [values[index] for index in indices]


def split_by(count: int, *columns: Iterable[Hashable]) -> Iterable[Sequence[int]]:
    """The indices that agree in every column. Most columns hold one value, and are cheaper to count than to hash."""
    varying = [column for column in map(list, columns) if column and column.count(column[0]) < count]
    return indices_by(zip(*varying, strict=True)).values() if varying else [range(count)] * bool(count)


def indices_by(keys: Iterable[Key]) -> dict[Key, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found

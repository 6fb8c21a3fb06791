"""A batch: the parameters that one call can update together, with their gradients and state."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from optim_factories.core.declarations import MASTER, Slot
from optim_factories.core.modifier import Modifier, modifiers_of
from optim_factories.core.update import Update
from optim_factories.runtime.addresses import are_plain
from optim_factories.runtime.sharding import Placement, Sharding
from optim_factories.runtime.slots import LOW_PRECISION, STEP, working_device

Group = dict[str, Any]
State = dict[str, Any]
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

_LEAST_BUCKET_CPU = 1 << 18
_LEAST_BUCKET_DEVICE = 1 << 26
_LISTS = ("positions", "params", "states", "weights", "grads")


@dataclass
class Batch:
    """Parameters that share a group, an update, a dtype, a device, and the process groups that they are cut over."""

    update: Update
    sharding: Sharding
    group: int
    positions: list[int]
    """Where they stand among those of the group's parameters that have a gradient."""
    params: list[Tensor]
    states: list[State]
    weights: list[Tensor]
    """This rank's parts, as are the gradients and the columns. A part may be empty."""
    grads: list[Tensor]
    slots: tuple[Slot, ...] = ()
    columns: dict[str, list[Tensor]] = field(default_factory=dict)
    """The state's tensors by their name."""
    number: int = 0
    """The number of this update, from 1."""
    memo: dict[str, Any] = field(default_factory=dict, init=False)
    """What a runner has worked out for these very lists. It lasts for one step."""
    lasting: dict[str, Any] = field(default_factory=dict, init=False)
    """The same, for what follows from the tensors' shapes, strides and dtypes alone. It lasts as long as the plan."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of a kernel's arithmetic."""
        return torch.float32 if self.params[0].dtype in LOW_PRECISION else self.params[0].dtype

    @property
    def device(self) -> torch.device:
        return working_device(self.update, self.params[0])

    @property
    def buffers(self) -> dict[str, list[Tensor]]:
        """The columns that a kernel gets as its state."""
        return {slot.name: self.columns[slot.name] for slot in self.slots if slot.shape is None and slot.name != MASTER}

    @property
    def statistics(self) -> dict[str, list[Tensor]]:
        return {slot.name: self.columns[slot.name] for slot in self.slots if slot.shape is not None}

    @property
    def masters(self) -> list[Tensor]:
        return self.columns.get(MASTER, [])

    @property
    def steps(self) -> list[Tensor]:
        return self.columns.get(STEP, [])

    @functools.cached_property
    def modifiers(self) -> tuple[Modifier, ...]:
        return modifiers_of(self.update)

    @property
    def tensor_columns(self) -> list[list[Tensor]]:
        """The weights, the gradients, the buffers and the masters, which may be empty."""
        return [self.weights, self.grads, *self.buffers.values(), self.masters]

    @property
    def is_plain(self) -> bool:
        """Whether all those tensors can be reached by their addresses."""
        if "is_plain" not in self.lasting:
            self.lasting["is_plain"] = all(map(are_plain, self.tensor_columns))
        return self.lasting["is_plain"]

    @property
    def sizes(self) -> tuple[int, ...]:
        if "sizes" not in self.lasting:
            self.lasting["sizes"] = tuple(map(Tensor.numel, self.weights))
        return self.lasting["sizes"]

    def placement(self, index: int = 0) -> Placement:
        return self.sharding.placement(self.params[index])

    def pick(self, indices: Sequence[int], anew: bool = False) -> "Batch":
        """Returns the batch of these tensors alone. With `anew` its lists are its own, and an index may repeat."""
        if len(indices) == len(self.params) and not anew:
            return self
        lists: dict[str, Any] = {name: [*map(getattr(self, name).__getitem__, indices)] for name in _LISTS}
        columns = {name: [*map(column.__getitem__, indices)] for name, column in self.columns.items()}
        return replace(self, columns=columns, **lists)

    def buckets(self, bounded: bool = True) -> Iterator[Sequence[int]]:
        """Yields runs of tensors that are not empty. To bound temporaries, no run outweighs the largest tensor."""
        sizes = self.sizes
        if not bounded and all(sizes):
            yield range(len(sizes))
            return
        limit = max(*sizes, _LEAST_BUCKET_CPU if self.device.type == "cpu" else _LEAST_BUCKET_DEVICE)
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
    """Sorts `count` indices into those that agree in every column."""
    # Most columns hold one value, and are cheaper to count than to hash.
    varying = [column for column in map(list, columns) if column and column.count(column[0]) < count]
    if varying:
        return indices_by(zip(*varying, strict=True)).values()
    return [range(count)] if count else []


def indices_by(keys: Iterable[Key]) -> dict[Key, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found

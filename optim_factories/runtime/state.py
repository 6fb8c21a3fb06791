"""Makes `optimizer.state` fit the parameters before each step. Nothing is cached: anyone may have changed either."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from optim_factories.core.errors import refusal
from optim_factories.core.update import Shape
from optim_factories.runtime.batch import MASTER, Batch, State, keeps_master, split_by
from optim_factories.runtime.sharding import local, locals_of

_SHAPE, _DTYPE, _DEVICE = map(attrgetter, ("shape", "dtype", "device"))


class HostState(dict[str, object]):
    """Lightning moves optimizer state to the model's device on resume; this sends each tensor straight back."""

    def __setitem__(self, key: str, value: object) -> None:
        super().__setitem__(key, value.cpu() if isinstance(value, Tensor) else value)


def fit_state(batch: Batch) -> None:
    """Makes what is missing, moves and casts what was left behind, and refuses what has another size."""
    update, dtype, device, shape = batch.update, batch.dtype, batch.device, batch.placement().shape
    shapes = list(map(_SHAPE, batch.weights))
    check_shapes(batch, "gradient", batch.grads, shapes)

    def zeros(param: Tensor) -> Tensor:
        return torch.zeros_like(param, dtype=dtype, device=device)

    batch.buffers = {key: _column(batch, key, shapes, zeros) for key in update.state_for(shape)}
    for key, size in update.statistics_for(shape).items():
        small = [torch.Size(size)] * len(shapes)
        _column(batch, key, small, lambda _: torch.zeros(size, dtype=dtype, device=device))  # noqa: B023
    if keeps_master(update, batch.params[0]):
        batch.masters = _column(batch, MASTER, shapes, lambda param: param.detach().to(device, dtype, copy=True))
    else:
        drop_masters(batch.states)


def drop_masters(states: list[State]) -> None:
    """After a cast to fp32 they would go stale."""
    for state in states:
        state.pop(MASTER, None)


def _all_are(tensors: list[Tensor], dtype: torch.dtype, device: torch.device) -> bool:
    return list(map(_DTYPE, tensors)).count(dtype) == list(map(_DEVICE, tensors)).count(device) == len(tensors)


def _column(batch: Batch, key: str, shapes: list[torch.Size], new: Callable[[Tensor], Tensor]) -> list[Tensor]:
    found: list[Any] = [state.get(key) for state in batch.states]
    dtype, device = batch.dtype, batch.device
    if type(None) not in set(map(type, found)):
        column = locals_of(found)
        if _all_are(column, dtype, device) and list(map(_SHAPE, column)) == shapes:
            return column
    for param, state, value in zip(batch.params, batch.states, found, strict=True):
        state[key] = new(param) if value is None else (value.to_dense() if value.is_sparse else value).to(device, dtype)
    column = [local(state[key]) for state in batch.states]
    check_shapes(batch, key, column, shapes)
    return column


def check_shapes(batch: Batch, what: str, tensors: list[Tensor], shapes: list[torch.Size]) -> None:
    """Kernels walk raw memory, and would run past the end of the smaller tensor."""
    if (found := list(map(_SHAPE, tensors))) != shapes:
        index = next(index for index, shape in enumerate(shapes) if found[index] != shape)
        remedy = f"its {what} has shape {list(found[index])}; after resizing a parameter, build a new optimizer"
        raise refusal("parameter shape", list(batch.weights[index].shape), remedy)


def by_step_number(batch: Batch, on_device: bool) -> list[Batch]:
    """Call it before `fit_state`. Counts that live on the device are not read, since that would stall it."""
    if not batch.update.counts_steps:
        shape: Shape = batch.placement().shape
        keys = {*batch.update.state_for(shape), *batch.update.statistics_for(shape)}
        done = [float(not keys.isdisjoint(state)) for state in batch.states]
    else:
        device = batch.device if on_device else torch.device("cpu")
        batch.steps = [state.get("step") for state in batch.states]  # type: ignore[misc]
        if set(map(type, batch.steps)) != {Tensor} or not _all_are(batch.steps, torch.float32, device):
            for state in batch.states:
                state["step"] = new_step(state.get("step", 0), device)
            batch.steps = [state["step"] for state in batch.states]
        if on_device:
            return [batch]
        done = torch.stack(batch.steps).tolist()
    batches = []
    for indices in split_by(len(done), done):
        batches.append(batch.pick(indices))
        batches[-1].number = int(done[indices[0]]) + 1
    return batches


def new_step(count: float | Tensor, device: torch.device | str = "cpu") -> Tensor:
    return torch.full((), float(count), dtype=torch.float32, device=device)


def count_step(batch: Batch) -> None:
    if batch.steps and batch.steps[0].is_cpu:
        # With a number, the CPU path would wrap it in a new tensor for each count.
        torch._foreach_add_(batch.steps, new_step(1), alpha=1.0)
    elif batch.steps:
        torch._foreach_add_(batch.steps, 1)


class MasterEdits:
    """Notices a write to a master weight, which then wins over the weight unless that was written too."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, int, int]] = {}

    @staticmethod
    def _marks(batch: Batch) -> list[tuple[int, int, int]]:
        def versions(tensors: list[Tensor], parts: list[Tensor]) -> list[int]:
            if parts[0] is tensors[0]:
                return [tensor._version for tensor in tensors]
            return [tensor._version + part._version for tensor, part in zip(tensors, parts, strict=True)]

        masters = [state[MASTER] for state in batch.states]
        columns = map(id, masters), versions(masters, batch.masters), versions(batch.params, batch.weights)
        return list(zip(*columns, strict=True))

    def note(self, batch: Batch) -> None:
        if batch.masters:
            self._seen.update(zip(map(id, batch.params), self._marks(batch), strict=True))

    def apply(self, batch: Batch) -> None:
        if batch.masters and (seen := list(map(self._seen.get, map(id, batch.params)))) != (now := self._marks(batch)):
            for before, mark, weight, master in zip(seen, now, batch.weights, batch.masters, strict=True):
                if before is not None and before != mark and before[2] == mark[2]:
                    weight.copy_(master)

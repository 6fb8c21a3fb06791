"""Keeps a weight and its master in agreement when someone writes to either. The latest write wins."""

import torch
from torch import Tensor

from optim_factories.core.declarations import MASTER
from optim_factories.runtime.batch import Batch


def current_weights(weight: Tensor, master: Tensor | None) -> Tensor:
    """Returns the master where the weight still is its rounding, and the weight where it was written to since."""
    if master is None:
        return weight
    weight = weight.to(master.device)
    same = is_rounding_of(weight, master) if torch.compiler.is_compiling() else master.to(weight.dtype) == weight
    return torch.where(same, master, weight.to(master.dtype))


def is_rounding_of(weight: Tensor, master: Tensor) -> Tensor:
    """Compares by Veltkamp's splitting, since Inductor would leave out a cast to bf16 or fp16."""
    narrow = torch.finfo(weight.dtype)
    widened = master * (narrow.eps * 2**23) + master
    error = (master - (widened - (widened - master))).abs()
    return (master - weight).abs() <= error.clamp(min=narrow.tiny * narrow.eps / 2)


def follow_writes(weights: list[Tensor], masters: list[Tensor]) -> None:
    """Copies into the masters whatever was written to the weights."""
    for weight, master in zip(weights, masters, strict=True):
        # On the host it is cheaper to look first. On a GPU the look would stall the stream.
        if not (master.is_cpu and torch.equal(master.to(weight.dtype), weight.cpu())):
            master.copy_(current_weights(weight, master))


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

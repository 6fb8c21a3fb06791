"""Runs a MatrixPass: each matrix is transformed once, on one rank, and small ones of one shape in one call."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from optim_factories.core.declarations import Slot
from optim_factories.core.update import MatrixPass
from optim_factories.groups.layouts import Layout
from optim_factories.runtime.batch import Batch, indices_by
from optim_factories.runtime.program import Bound
from optim_factories.runtime.sharding import transform_whole

Run = Callable[[Batch, Bound, Tensor | None], list[Tensor]]
_DIRECTION = Slot("the direction")
# Elements that a rank transforms at once. A matrix of a quarter of that or more fills the device alone.
_AT_ONCE_CPU = 1 << 19
_AT_ONCE_DEVICE = 1 << 24


def run_matrix_pass(
    batch: Batch, request: MatrixPass, direction: Bound, then: Bound, scale: Tensor | None, run: Run
) -> list[Tensor]:
    """Runs `direction`, the transform and `then`, chunk by chunk. Returns the sums of `then` over this rank's parts."""
    sums: list[Tensor] = []
    for indices in _chunks(batch):
        chunk = batch.pick(indices)
        placements = [chunk.placement(index) for index in range(len(indices))]
        directions = [torch.empty_like(weight, dtype=request.dtype) for weight in chunk.weights]
        columns = chunk.columns | {_DIRECTION.name: directions}
        run(replace(chunk, slots=(*chunk.slots, _DIRECTION), columns=columns), _pick(direction, indices), scale)
        layout = placements[0].layout if request.split_fused else Layout()
        transform = functools.partial(_transform_alike, request.transform, layout)
        found = run(
            replace(chunk, grads=transform_whole(directions, placements, transform)), _pick(then, indices), None
        )
        sums = sums or [each.new_zeros(len(batch.params), *each.shape[1:]) for each in found]
        for total, each in zip(sums, found, strict=True):
            total[indices] = each
    return sums or [torch.zeros(len(batch.params), dtype=batch.dtype, device=batch.device) for _ in then.axes]


def _pick(bound: Bound, indices: list[int]) -> Bound:
    return bound._replace(factors=[factor[indices] for factor in bound.factors])


def _chunks(batch: Batch) -> Iterator[list[int]]:
    """Splits the batch into chunks that give every rank the same number of matrices. All ranks form the same ones."""
    cuts = batch.placement().cuts
    ranks = math.prod(cut.group.size() for cut in cuts)
    device = cuts[0].device if cuts else batch.device
    at_once = _AT_ONCE_CPU if device.type == "cpu" else _AT_ONCE_DEVICE
    placements = map(batch.placement, range(len(batch.params)))
    for (shape, _), alike in indices_by((each.shape, each.layout) for each in placements).items():
        if size := math.prod(shape):
            count = ranks * (at_once // size if size < at_once // 4 else 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _transform_alike(transform: Callable[[Tensor], Tensor], layout: Layout, tensors: list[Tensor]) -> list[Tensor]:
    """Transforms each matrix of whole tensors that share a shape and a layout. A vector is a matrix of one row."""
    stack = torch.stack(tensors) if len(tensors) > 1 else tensors[0]
    stack = stack.reshape(-1, *(1, 1, *tensors[0].shape)[-2:])
    if layout.parts:
        parts = stack.unflatten(1, (-1, sum(layout.parts))).split(layout.parts, dim=2)
        stack = torch.cat([transform(part.flatten(1, 2)).reshape(part.shape) for part in parts], dim=2)
    else:
        stack = transform(stack)
    return list(stack.reshape(len(tensors), *tensors[0].shape))

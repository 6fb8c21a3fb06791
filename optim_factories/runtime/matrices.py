"""Runs a MatrixPass: each matrix is transformed once, on one rank, and small ones of one shape in one call."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optim_factories.core.declarations import Slot
from optim_factories.core.update import MatrixPass
from optim_factories.runtime.batch import Batch, indices_by
from optim_factories.runtime.program import Bound
from optim_factories.runtime.sharding import Placement, transform_whole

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
    # Only the rank that transforms a matrix fills in its rows' state. A sum over the ranks then spreads it.
    row_state = [(kept.clone(), kept.zero_()) for kept in request.row_state]
    for indices in _chunks(batch):
        chunk = batch.pick(indices)
        directions = [torch.empty_like(weight, dtype=request.dtype) for weight in chunk.weights]
        columns = chunk.columns | {_DIRECTION.name: directions}
        run(replace(chunk, slots=(*chunk.slots, _DIRECTION), columns=columns), _pick(direction, indices), scale)
        placements = [chunk.placement(index).own_matrices() for index in range(len(indices))]
        if math.prod(placements[0].shape):  # a rank may have none of a stack's matrices
            transform = functools.partial(_transform_alike, request, chunk.placement(), row_state, indices)
            directions = transform_whole(directions, placements, transform)
        found = run(replace(chunk, grads=directions), _pick(then, indices), None)
        sums = sums or [each.new_zeros(len(batch.params), *each.shape[1:]) for each in found]
        for total, each in zip(sums, found, strict=True):
            total[indices] = each
    return sums or [torch.zeros(len(batch.params), dtype=batch.dtype, device=batch.device) for _ in then.axes]


def _pick(bound: Bound, indices: list[int]) -> Bound:
    return bound._replace(factors=[factor[indices] for factor in bound.factors])


def _chunks(batch: Batch) -> Iterator[list[int]]:
    """Splits the batch into chunks that give every rank the same number of matrices. All ranks form the same ones."""
    cuts = batch.placement().cuts
    device = cuts[0].device if cuts else batch.device
    at_once = _AT_ONCE_CPU if device.type == "cpu" else _AT_ONCE_DEVICE
    placements = map(batch.placement, range(len(batch.params)))
    for (shape, _), alike in indices_by((each.shape, each.layout) for each in placements).items():
        if size := math.prod(shape):
            ranks = math.prod(cut.group.size() for cut in batch.placement(alike[0]).own_matrices().cuts)
            count = ranks * (at_once // size if size < at_once // 4 else 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _transform_alike(
    request: MatrixPass,
    placement: Placement,
    row_state: list[tuple[Tensor, Tensor]],
    in_batch: list[int],
    held: list[int],
    tensors: list[Tensor],
) -> list[Tensor]:
    """Transforms each matrix of tensors that share a shape and a layout, and writes their rows' new state."""
    layout, shape = placement.known_layout, tuple(tensors[0].shape)
    if not (request.split_fused or layout.by_rule):
        layout = replace(layout, parts=())
    stack = layout.matrices(torch.stack(tensors) if len(tensors) > 1 else tensors[0], shape)
    stack_shape = (-1, *placement.shape[: layout.stack_axes], stack.shape[1] * layout.packed)
    own: Any = (
        [in_batch[index] for index in held],
        *(slice(r.start, r.stop) for r in placement.own_stack()),
    )
    rows = [old.view(stack_shape)[own].reshape(len(stack), -1, 1).to(stack.device) for old, _ in row_state]
    parts_of_rows = [[part.clone() for part in layout.split(each)] for each in rows]
    done = [request.transform(*each) for each in zip(layout.split(stack), *parts_of_rows, strict=True)]
    for (_, new), parts in zip(row_state, parts_of_rows, strict=True):
        target = new.view(stack_shape)
        target[own] = layout.join(parts).view(target[own].shape).to(new.device)
    return list(layout.stored(layout.join(done), shape))

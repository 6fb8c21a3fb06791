"""Runs a MatrixPass: each matrix is transformed once, on one rank, with small ones of one shape in one call."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from optim_factories.core.update import MatrixPass, Pass
from optim_factories.runtime.batch import Batch, indices_by
from optim_factories.runtime.program import WEIGHTS, as_inputs, bind
from optim_factories.runtime.sharding import Fused, transform_whole

Transform = Callable[[Tensor], Tensor]
# Elements that a rank transforms at once. A matrix of a quarter of that or more fills the device alone.
_AT_ONCE_CPU = 1 << 19
_AT_ONCE_DEVICE = 1 << 24


def run_matrix_pass(
    batch: Batch, request: MatrixPass, scale: Tensor | None, run: Callable[[Batch, Pass, None], object]
) -> None:
    for chunk in map(batch.pick, _chunks(batch)):
        placements = [chunk.placement(index) for index in range(len(chunk.params))]
        directions = _directions(chunk, request, scale)
        fused = placements[0].fused if request.split_fused else None
        transform = functools.partial(_transform_alike, request.transform, fused)
        run(replace(chunk, grads=transform_whole(directions, placements, transform)), request.then, None)


def _chunks(batch: Batch) -> Iterator[list[int]]:
    """Each gives every rank the same work. They follow from whole shapes, so all ranks form the same ones."""
    cuts = batch.placement().cuts
    ranks = math.prod(cut.group.size() for cut in cuts)
    at_once = _AT_ONCE_CPU if (cuts[0].device if cuts else batch.device).type == "cpu" else _AT_ONCE_DEVICE
    placements = map(batch.placement, range(len(batch.params)))
    for (shape, _), alike in indices_by((each.shape, each.fused) for each in placements).items():
        if size := math.prod(shape):
            count = ranks * (at_once // size if size < at_once // 4 else 1)
            yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _directions(batch: Batch, request: MatrixPass, scale: Tensor | None) -> list[Tensor]:
    program, factors, scalars = bind(request.direction, len(batch.buffers))
    columns = [batch.weights, batch.grads, *batch.buffers.values()]
    # Small matrices are joined, since for them a launch costs more than a copy.
    read = [_joined(tensors) if column in program.reads else None for column, tensors in enumerate(columns)]
    master = _joined(batch.masters) if batch.masters and WEIGHTS in program.reads else None
    (joined,) = program.device.forward(*as_inputs(read, master, scale, batch.dtype), *factors, *scalars)
    parts = joined.to(request.dtype).split([weight.numel() for weight in batch.weights])
    return [part.view(weight.shape) for part, weight in zip(parts, batch.weights, strict=True)]


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors]) if len(tensors) > 1 else tensors[0].flatten()


def _transform_alike(transform: Transform, fused: Fused | None, matrices: list[Tensor]) -> list[Tensor]:
    stack = torch.stack(matrices) if len(matrices) > 1 else matrices[0][None]
    if fused is None:
        return list(transform(stack))
    parts = stack.unflatten(1, (-1, sum(fused))).split(fused, dim=2)
    return list(torch.cat([transform(part.flatten(1, 2)).view(part.shape) for part in parts], dim=2).flatten(1, 2))

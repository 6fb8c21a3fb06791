"""Runs a program on blocks with a row per tensor: eagerly, in pieces that stay in cache, or fused by torch.compile."""

import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from optim_factories.core.log import warn_once
from optim_factories.core.update import Pass, Shape, gradient_squares
from optim_factories.runtime.batch import Batch, current_weights
from optim_factories.runtime.executors.base import PassExecutor
from optim_factories.runtime.norms import square_sums
from optim_factories.runtime.program import GRAD, WEIGHTS, Program, bind

Block = list[Tensor | None]
"""The program's columns and then the master weights. What is not used is None."""
Axes = tuple[tuple[int, ...], ...]

PIECE = 1 << 18
_LARGEST_STACKED = 1 << 15
# Below this a compiled call costs more than it saves, and Inductor would generate single-threaded code.
_LEAST_COMPILED = 1 << 15
_devices_without_compiler: set[str] = set()


class Eager(PassExecutor):
    description = "eager operations"
    one_shape = True

    def run(self, batch: Batch, request: Pass, scale: Tensor | None) -> list[Tensor]:
        by_shape, dtype = batch.update.by_shape, batch.dtype
        if request.kernel is gradient_squares and not by_shape:
            return [square_sums(batch.grads).to(dtype) * (1 if scale is None else scale.square())]
        program, factors, scalars = bind(request, len(batch.buffers))
        columns = [batch.weights, batch.grads, *batch.buffers.values(), batch.masters]
        master = program.columns
        reads = program.reads | ({master} if batch.masters and WEIGHTS in program.reads else set())
        writes = {*program.writes, *[master] * bool(batch.masters and WEIGHTS in program.writes)}
        whole = batch.placement().shape if by_shape else (1,)
        every = tuple(range(-len(whole), 0))
        axes = tuple(every if axis is None else (axis,) for axis in request.axes or (None,) * program.terms)
        sums = [
            torch.zeros(len(batch.params), *_summed(whole, each), dtype=dtype, device=batch.device) for each in axes
        ]
        factors = [factor if by_shape else factor[:, None] for factor in factors]

        for rows in _tiles(batch):
            size = batch.weights[rows.start].numel()
            box, offset = batch.placement(rows.start).window() if by_shape else ([range(size)], 0)
            shape = tuple(map(len, box))
            block = [
                _gather(tensors[rows], shape, offset) if column in reads | writes else None
                for column, tensors in enumerate(columns)
            ]
            own = [_inside(factor[rows], box) for factor in factors]
            results = self._sweep(program, block, own, scalars, scale, axes, dtype)
            for total, result in zip(sums, results, strict=True):
                _inside(total[rows], box).copy_(result)
            for column in writes:
                _scatter(block[column], columns[column][rows], offset)  # type: ignore[arg-type]
        return sums if by_shape else [total[:, 0] for total in sums]

    def _sweep(
        self,
        program: Program,
        block: Block,
        factors: list[Tensor],
        scalars: tuple[float, ...],
        scale: Tensor | None,
        axes: Axes,
        dtype: torch.dtype,
    ) -> Sequence[Tensor]:
        some = next(tensor for tensor in block if tensor is not None)
        if some.ndim != 2 or some.numel() <= PIECE or not some.is_cpu or any(f.shape[1] > 1 for f in factors):
            return _sweep(program, block, factors, scalars, scale, axes, dtype)
        pieces = ([t if t is None else t[:, at : at + PIECE] for t in block] for at in range(0, some.shape[1], PIECE))
        results = [_sweep(program, piece, factors, scalars, scale, axes, dtype) for piece in pieces]
        return [torch.stack(each).sum(dim=0) for each in zip(*results, strict=True)]


class Compiled(Eager):
    description = "a kernel from torch.compile"

    def _sweep(
        self,
        program: Program,
        block: Block,
        factors: list[Tensor],
        scalars: tuple[float, ...],
        scale: Tensor | None,
        axes: Axes,
        dtype: torch.dtype,
    ) -> Sequence[Tensor]:
        some = next(tensor for tensor in block if tensor is not None)
        if some.numel() >= _LEAST_COMPILED and some.device.type not in _devices_without_compiler:
            variant = (*(tensor is None or tensor.dtype for tensor in block), some.device, some.ndim, len(some) == 1)
            values = _as_tensor((*scalars, 1.0), dtype, some.device)
            factor = values[-1].clone() if scale is None else scale.to(some.device, dtype)
            try:
                return _compiled(program, axes, variant)(block, [f.clone() for f in factors], values, factor)
            except torch._dynamo.exc.BackendCompilerFailed as error:  # raised before anything has run
                _devices_without_compiler.add(some.device.type)
                cause = str(error).strip().splitlines()[0]
                warn_once(f"torch.compile is not usable here ({cause}); running eagerly, with the same results.")
        return super()._sweep(program, block, factors, scalars, scale, axes, dtype)


def _sweep(
    program: Program,
    block: Block,
    factors: list[Tensor],
    scalars: Sequence[float | Tensor],
    scale: Tensor | None,
    axes: Axes,
    dtype: torch.dtype,
) -> list[Tensor]:
    *inputs, master = block
    if (weights := block[WEIGHTS]) is not None:
        inputs[WEIGHTS] = current_weights(weights, master, dtype)
    if (grads := block[GRAD]) is not None:
        inputs[GRAD] = grads.to(dtype) if scale is None else grads.to(dtype) * scale
    results = program.device.forward(*inputs, *factors, *scalars)
    terms = results[len(program.writes) :]
    sums = [term.sum(dims, keepdim=True) if dims else term for term, dims in zip(terms, axes, strict=True)]
    for column, result in zip(program.writes, results, strict=False):
        block[column].copy_(result)  # type: ignore[union-attr]
        if column == WEIGHTS and master is not None:
            master.copy_(result)
    return sums


@functools.lru_cache(maxsize=8)
def _as_tensor(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In a tensor, a new rate or step is data; as a Python number it would be a new program."""
    return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)


@functools.cache
def _compiled(program: Program, axes: Axes, variant: tuple) -> Callable[..., list[Tensor]]:
    count = sum(node.op == "placeholder" for node in program.device.graph.nodes) - program.columns - program.factors

    def fused(block: Block, factors: list[Tensor], values: Tensor, scale: Tensor) -> list[Tensor]:
        return _sweep(program, block, factors, [values[index] for index in range(count)], scale, axes, values.dtype)

    # Dynamo's recompile limit is per code object, so each program and variant gets its own.
    code = fused.__code__.replace(co_name=f"{program.name}_{_compiled.cache_info().currsize}")
    return torch.compile(types.FunctionType(code, globals(), closure=fused.__closure__), dynamic=True)


def _tiles(batch: Batch) -> Iterator[slice]:
    """Runs of small tensors that have the same part on this rank, and the others one by one. Empty ones are skipped."""
    count, start = len(batch.weights), 0
    # Under Megatron, tensors of one shape are cut at different places.
    differ = any(cut.dim is None for cut in batch.placement().cuts)
    while start < count:
        size = batch.weights[start].numel()
        rows = PIECE // size if 0 < size <= _LARGEST_STACKED and not differ else 1
        if size:
            yield slice(start, start + rows)
        start += rows


def _summed(shape: Shape, dims: tuple[int, ...]) -> Shape:
    return tuple(1 if dim - len(shape) in dims or dim in dims else size for dim, size in enumerate(shape))


def _inside(stacked: Tensor, box: list[range]) -> Tensor:
    """This rank's part of values that have a row per tensor, and broadcast against whole tensors."""
    for dim, part in enumerate(box, start=1):
        if stacked.shape[dim] > max(1, len(part)):
            stacked = stacked.narrow(dim, part.start, len(part))
    return stacked


def _gather(tensors: list[Tensor], shape: Shape, offset: int) -> Tensor:
    """A view where that is possible. A part that starts or ends inside a row is padded with zeros."""
    first = tensors[0]
    if len(tensors) > 1:
        # Joining along an existing dimension is several times faster than `stack`.
        rows = torch.cat(tensors) if first.ndim else torch.stack(tensors)
    elif missing := math.prod(shape) - first.numel():
        rows = torch.nn.functional.pad(first, (offset, missing - offset))
    else:
        rows = first
    # detach() hides a view's base from Dynamo, which would otherwise recompile for the base's shape.
    return rows.contiguous().view(len(tensors), *shape).detach()


def _scatter(block: Tensor, tensors: list[Tensor], offset: int) -> None:
    first = tensors[0]
    if len(tensors) > 1:
        torch._foreach_copy_(tensors, block.view(len(tensors), *first.shape).unbind())
    elif block.data_ptr() != first.data_ptr():
        first.copy_(block.flatten()[offset : offset + first.numel()].view(first.shape))

"""Runs a program on blocks with a row per tensor: eagerly, in pieces that stay in cache, or fused by torch.compile."""

import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_factories.core.log import warn_once
from optim_factories.core.update import Pass, Shape, gradient_squares
from optim_factories.runtime.batch import Batch
from optim_factories.runtime.executors.base import PassExecutor
from optim_factories.runtime.norms import scaled_square_sums
from optim_factories.runtime.program import WEIGHTS, Program, as_inputs, bind

Block = list[Tensor | None]
"""The program's columns and then the master weights. What is not used is None."""
Scalars = Sequence[float | Tensor]


class Sweep(NamedTuple):
    program: Program
    axes: tuple[tuple[int, ...], ...]
    """For each term, the dimensions that it is summed over."""
    dtype: torch.dtype


PIECE = 1 << 18
_LARGEST_STACKED = 1 << 15
_LARGEST_BUNDLED = 1 << 22
_BUNDLE = 8
# Below this a compiled call costs more than it saves, and Inductor would generate single-threaded code.
_LEAST_COMPILED = 1 << 15
_devices_without_compiler: set[str] = set()


class Eager(PassExecutor):
    description = "eager operations"
    one_shape = True

    def run(self, batch: Batch, request: Pass, scale: Tensor | None) -> list[Tensor]:
        by_shape, dtype = batch.update.by_shape, batch.dtype
        if request.kernel is gradient_squares and not by_shape:
            return [scaled_square_sums(batch.grads, scale, dtype)]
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

        for bundle in _bundles(batch):
            size = batch.weights[bundle[0].start].numel()
            box, offset = batch.placement(bundle[0].start).window() if by_shape else ([range(size)], 0)
            shape = tuple(map(len, box))
            blocks = [
                [
                    _gather(each[rows], shape, offset) if at in reads | writes else None
                    for at, each in enumerate(columns)
                ]
                for rows in bundle
            ]
            own = [[_inside(factor[rows], box) for factor in factors] for rows in bundle]
            outcomes = self._sweep(Sweep(program, axes, dtype), blocks, own, scalars, scale)
            for rows, block, results in zip(bundle, blocks, outcomes, strict=True):
                for total, result in zip(sums, results, strict=True):
                    _inside(total[rows], box).copy_(result)
                for column in writes:
                    _scatter(block[column], columns[column][rows], offset)  # type: ignore[arg-type]
        return sums if by_shape else [total[:, 0] for total in sums]

    def _sweep(
        self, sweep: Sweep, blocks: list[Block], factors: list[list[Tensor]], scalars: Scalars, scale: Tensor | None
    ) -> list[list[Tensor]]:
        return [_in_pieces(sweep, block, own, scalars, scale) for block, own in zip(blocks, factors, strict=True)]


class Compiled(Eager):
    description = "a kernel from torch.compile"

    def _sweep(
        self, sweep: Sweep, blocks: list[Block], factors: list[list[Tensor]], scalars: Scalars, scale: Tensor | None
    ) -> list[list[Tensor]]:
        some = next(tensor for tensor in blocks[0] if tensor is not None)
        if some.numel() >= _LEAST_COMPILED and some.device.type not in _devices_without_compiler:
            dtypes = tuple(tensor is None or tensor.dtype for tensor in blocks[0])
            compiled = _compiled(sweep, (dtypes, some.device, some.ndim, len(some) == 1, len(blocks), scale is None))
            values = _as_tensor((*scalars, 0.0), sweep.dtype, some.device)
            try:
                return compiled(blocks, [[factor.clone() for factor in own] for own in factors], values, scale)
            except torch._dynamo.exc.BackendCompilerFailed as error:  # raised before anything has run
                _devices_without_compiler.add(some.device.type)
                cause = str(error).strip().splitlines()[0]
                warn_once(f"torch.compile is not usable here ({cause}); running eagerly, with the same results.")
        return super()._sweep(sweep, blocks, factors, scalars, scale)


def _in_pieces(
    sweep: Sweep, block: Block, factors: list[Tensor], scalars: Scalars, scale: Tensor | None
) -> list[Tensor]:
    some = next(tensor for tensor in block if tensor is not None)
    if some.ndim != 2 or some.numel() <= PIECE or not some.is_cpu or any(f.shape[1] > 1 for f in factors):
        return _run(sweep, block, factors, scalars, scale)
    pieces = ([t if t is None else t[:, at : at + PIECE] for t in block] for at in range(0, some.shape[1], PIECE))
    results = [_run(sweep, piece, factors, scalars, scale) for piece in pieces]
    return [torch.stack(each).sum(dim=0) for each in zip(*results, strict=True)]


def _run(sweep: Sweep, block: Block, factors: list[Tensor], scalars: Scalars, scale: Tensor | None) -> list[Tensor]:
    program, axes, dtype = sweep
    master = block[-1]
    inputs = as_inputs(block[:-1], master, scale, dtype)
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
def _compiled(sweep: Sweep, variant: tuple) -> Callable[..., list[list[Tensor]]]:
    program = sweep.program
    count = sum(node.op == "placeholder" for node in program.device.graph.nodes) - program.columns - program.factors

    def fused(
        blocks: list[Block], factors: list[list[Tensor]], values: Tensor, scale: Tensor | None
    ) -> list[list[Tensor]]:
        scalars = [values[index] for index in range(count)]
        return [_run(sweep, block, factors[index], scalars, scale) for index, block in enumerate(blocks)]

    # Dynamo's recompile limit is per code object, so each program and variant gets its own.
    code = fused.__code__.replace(co_name=f"{program.name}_{_compiled.cache_info().currsize}")
    return torch.compile(types.FunctionType(code, globals(), closure=fused.__closure__), dynamic=True)


def _bundles(batch: Batch) -> Iterator[list[slice]]:
    """The blocks of each call: small tensors are stacked, and larger ones share a call's fixed cost."""
    # Under Megatron, tensors of one shape are cut at different places.
    alike = not any(cut.dim is None for cut in batch.placement().cuts)
    count, start = len(batch.weights), 0
    while start < count:
        size = batch.weights[start].numel()
        rows = PIECE // size if alike and 0 < size <= _LARGEST_STACKED else 1
        blocks = _BUNDLE if alike and rows == 1 and size <= _LARGEST_BUNDLED and start + _BUNDLE <= count else 1
        if size:
            yield [slice(start + index, start + index + rows) for index in range(blocks)]
        start += rows * blocks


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

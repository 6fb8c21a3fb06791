"""Runs each pass as one Triton launch over all of a batch's tensors."""

import contextlib
import itertools
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optim_factories.core.update import Pass, gradient_squares
from optim_factories.runtime.batch import Batch
from optim_factories.runtime.executors.base import PassExecutor
from optim_factories.runtime.executors.torch_kernels import same_dense_layout
from optim_factories.runtime.executors.triton_source import rule_of
from optim_factories.runtime.program import GRAD, WEIGHTS, Program, bind

BLOCK = 2048
WARPS = 8
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_TABLES = 1024


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def constants(program: Program, param: torch.dtype, grad: torch.dtype, master: bool, aligned: bool) -> dict[str, Any]:
    """All that a compiled kernel depends on. No rate, step or shape is among it."""
    import triton.language as tl

    return {
        "RULE": rule_of(program),
        "PARAM": getattr(tl, str(param).removeprefix("torch.")),
        "GRAD": getattr(tl, str(grad).removeprefix("torch.")),
        "STATES": program.columns - 2,
        "MASTER": int(master),
        "WRITES": sum(1 << column for column in program.writes),
        "ALIGNED": aligned,
        "FACTORS": program.factors,
        "SUMS": program.terms,
        "BLOCK": BLOCK,
    }


@dataclass
class _Table:
    sizes: list[int]
    owners: Tensor
    """For each block, the tensor that it is part of."""
    addresses: list[list[int]]
    rows: Tensor
    aligned: bool


def _upload(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


class Triton(PassExecutor):
    description = "a Triton kernel"

    def __init__(self, device: torch.device) -> None:
        from optim_factories.runtime.executors import triton_kernels

        self._kernels, self._device = triton_kernels, device
        self._one = torch.ones(1, dtype=torch.float32, device=device)
        self._tables: dict[Hashable, _Table] = {}

    def grad_squares(self, batch: Batch) -> Tensor:
        return self._sweep(batch, Pass(gradient_squares), None)[1].sum()

    def run(self, batch: Batch, request: Pass, scale: Tensor | None) -> list[Tensor]:
        table, partial = self._sweep(batch, request, scale)
        if not (terms := partial.shape[1]):
            return []
        sums = partial.new_zeros(len(table.sizes), terms)
        if len(table.owners):
            with self._on_device():
                self._kernels.sum_per_tensor[tuple(sums.shape)](
                    partial, table.rows, sums, table.rows.shape[1], terms, BLOCK
                )
        return list(sums.unbind(1))

    def _sweep(self, batch: Batch, request: Pass, scale: Tensor | None) -> tuple[_Table, Tensor]:
        """Returns each block's sums."""
        program, factors, scalars = bind(request, len(batch.buffers))
        with self._located(batch, program) as table, self._on_device():
            partial = self._one.new_empty(len(table.owners), program.terms)
            if len(table.owners):
                dtypes = batch.weights[0].dtype, batch.grads[0].dtype
                self._kernels.sweep[(len(table.owners),)](
                    table.rows,
                    table.owners,
                    self._one if scale is None else scale.to(self._device, torch.float32).reshape(1),
                    torch.stack(factors, dim=1).float() if factors else self._one,
                    (*map(float, scalars), 0.0),  # never an empty tuple, nor an int, which would compile anew for 1
                    partial if program.terms else self._one,
                    **constants(program, *dtypes, bool(batch.masters), table.aligned),
                    num_warps=WARPS,
                )
        if WEIGHTS in program.writes:
            torch.autograd.graph.increment_version(batch.weights)  # writes through raw addresses go unseen
        return table, partial

    def _on_device(self) -> contextlib.AbstractContextManager:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _located(self, batch: Batch, program: Program) -> Iterator[_Table]:
        """Anyone may have replaced a tensor since the last step, and a stale address corrupts memory."""
        if (known := batch.memo.get("table")) is not None:
            yield known
            return
        columns = [batch.weights, batch.grads, *batch.buffers.values(), *[batch.masters] * bool(batch.masters)]
        if all(all(map(Tensor.is_contiguous, column)) for column in columns):
            batch.memo["table"] = self._table(batch.key, columns)
            yield batch.memo["table"]
            return
        odd = [index for index, tensors in enumerate(zip(*columns, strict=True)) if not same_dense_layout(*tensors)]
        dense = [list(column) for column in columns]
        for tensors, index in itertools.product(dense, odd):
            tensors[index] = tensors[index].contiguous()
        yield self._table(batch.key, dense)
        for column, index in itertools.product(range(len(columns)), odd):
            if column != GRAD and program.writes and dense[column][index] is not columns[column][index]:
                columns[column][index].copy_(dense[column][index])

    def _table(self, key: Hashable, columns: list[list[Tensor]]) -> _Table:
        sizes, addresses = list(map(Tensor.numel, columns[0])), [list(map(Tensor.data_ptr, each)) for each in columns]
        known = self._tables.get(key)
        if known is not None and (known.sizes, known.addresses) == (sizes, addresses):
            return known
        blocks = (torch.tensor(sizes, device="cpu") + BLOCK - 1) // BLOCK
        if known is not None and known.sizes == sizes:
            owners = known.owners
        else:
            owners = _upload(torch.repeat_interleave(blocks).int(), self._device)
        rows = torch.tensor([sizes, (blocks.cumsum(0) - blocks).tolist(), *addresses], device="cpu").T.contiguous()
        aligned = not (rows[rows[:, 0] > 0, 2:] % 16).any()
        if len(self._tables) >= _MOST_TABLES:
            self._tables.clear()
        self._tables[key] = _Table(sizes, owners, addresses, _upload(rows, self._device), aligned)
        return self._tables[key]

    def _stack(self, batch: Batch, tensors: list[Tensor]) -> Tensor:
        if tensors[0].ndim:
            return super()._stack(batch, tensors)
        return self._move_numbers(tensors, self._one.new_empty(len(tensors)), store=False)

    def _unstack(self, batch: Batch, stacked: Tensor, tensors: list[Tensor]) -> None:
        if tensors[0].ndim:
            super()._unstack(batch, stacked, tensors)
        else:
            self._move_numbers(tensors, stacked.float().reshape(len(tensors)).contiguous(), store=True)

    def _move_numbers(self, tensors: list[Tensor], values: Tensor, store: bool) -> Tensor:
        """torch's `stack` and foreach copy take a launch for every hundred tensors or so."""
        addresses = _upload(torch.tensor(list(map(Tensor.data_ptr, tensors)), device="cpu"), self._device)
        with self._on_device():
            self._kernels.move_numbers[(len(tensors),)](addresses, values, store, num_warps=1)
        return values

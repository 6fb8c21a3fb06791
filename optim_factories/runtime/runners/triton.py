"""Runs each pass as one Triton launch over all of a batch's tensors."""

import contextlib
import functools
import importlib
import itertools
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from optim_factories.core.declarations import MASTER, Slot
from optim_factories.core.errors import cause_of
from optim_factories.core.log import warn_once
from optim_factories.core.update import Pass, Update, gradient_squares
from optim_factories.runtime.addresses import addresses_of
from optim_factories.runtime.batch import Batch
from optim_factories.runtime.program import GRAD, STATE, WEIGHTS, Bound, Program, bind
from optim_factories.runtime.runners.foreach import Foreach
from optim_factories.runtime.runners.torch_kernels import same_dense_layout
from optim_factories.runtime.runners.triton_source import function_of
from optim_factories.runtime.sharding import Sharding
from optim_factories.runtime.slots import PER_SCALE
from optim_factories.runtime.small_state import as_kept, as_saved

BLOCK = 2048
WARPS = 8
"""With 4, loads of bytes would be 16 wide and not 8, but a thread of the small form would take over 200 registers."""
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_MOST_LAYOUTS = 1024
_is_right: dict[Hashable, bool] = {}


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def works_on(device: torch.device) -> bool:
    """Tells whether Triton runs on this device, by trying the gradient norm."""
    ones = [torch.ones(1, device=device)]
    batch = Batch(Update(), Sharding(), 0, [0], ones, [{}], ones, ones)
    return Triton(batch.update, ones[0]).is_right(batch, bind(batch, Pass(gradient_squares)))


class Forms(NamedTuple):
    """How a batch's columns are stored."""

    weights: torch.dtype
    grads: torch.dtype
    last_state: torch.dtype
    """It may be the direction of a MatrixPass."""
    has_master: bool
    small: int = 0
    """Two bits for each column, as triton_kernels.py reads them."""

    @staticmethod
    def of(batch: Batch) -> "Forms":
        slots = batch.buffer_slots
        last = batch.columns[slots[-1].name][0].dtype if slots and not slots[-1].bits else torch.float32
        forms = [
            2 if batch.has_rests else int(batch.rounds_weights),
            0,
            *(slot.mantissa_bits - 2 if slot.bits == 8 else int(slot.bits == 16) for slot in slots),
        ]
        small = sum(form << 2 * column for column, form in enumerate(forms))
        return Forms(batch.weights[0].dtype, batch.grads[0].dtype, last, bool(batch.masters), small)


def constants(program: Program, forms: Forms, aligned: bool) -> dict[str, Any]:
    """Returns all that a compiled kernel depends on."""
    import triton.language as tl

    param, grad, last = (getattr(tl, str(dtype).removeprefix("torch.")) for dtype in forms[:3])
    return {
        "KERNEL": function_of(program),
        "PARAM": param,
        "GRAD": grad,
        "LAST": last,
        "STATES": program.columns - 2,
        "MASTER": int(forms.has_master),
        "WRITES": sum(1 << column for column in program.writes),
        "ALIGNED": aligned,
        "SMALL": forms.small,
        "FACTORS": program.factors,
        "SUMS": program.terms,
        "BLOCK": BLOCK,
    }


class _Table(NamedTuple):
    owners: Tensor
    """For each block, the tensor that it is part of."""
    rows: Tensor
    aligned: bool


def _upload(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values


class Triton(Foreach):
    """Runs a program as one launch. One that Triton cannot run, or runs wrongly, goes to foreach with a warning."""

    description = "a Triton kernel"

    def __init__(self, update: Update, param: Tensor) -> None:
        self._device, self._one = param.device, torch.ones(1, dtype=torch.float32, device=param.device)
        self._blocks: dict[tuple[int, ...], tuple[Tensor, np.ndarray]] = {}

    @functools.cached_property
    def _kernels(self) -> Any:
        return importlib.import_module(f"{__package__}.triton_kernels")

    def grad_squares(self, batch: Batch) -> Tensor:
        return self._launch(batch, bind(batch, Pass(gradient_squares)), None)[1].sum()

    def run_on_any(self, batch: Batch, bound: Bound, scale: Tensor | None) -> list[Tensor]:
        return (self._run if self.is_right(batch, bound) else super().run_on_any)(batch, bound, scale)

    def is_right(self, batch: Batch, bound: Bound) -> bool:
        """Tells whether the program gives torch's results on small tensors of the batch's dtypes. It is tried once."""
        if (key := (bound.program, self._device, Forms.of(batch))) not in _is_right:
            try:
                trials = _trial(self._run, batch, bound), _trial(super().run_on_any, batch, bound)
                for ours, torchs in zip(*trials, strict=True):
                    tolerance = max(1e-4, 2 * torch.finfo(ours.dtype).eps)
                    # A sign may flip where its argument is rounding noise.
                    if (wrong := 1 - ours.isclose(torchs, tolerance, tolerance, True).float().mean().item()) > 1e-3:
                        raise ArithmeticError(f"a test update differs from torch's in {wrong:.0%} of a tensor")
                numbers = list(torch.arange(2.0, device=self._device))
                self._unstack(self._stack(numbers) + 1, numbers)
                if list(map(float, numbers)) != [1, 2]:
                    raise ArithmeticError("it copies numbers wrongly")
                _is_right[key] = True
            except Exception as error:  # Triton is missing, or its compiler or driver fails in any of many ways
                warn_once(f"Triton is not usable on {self._device} ({cause_of(error)}); using torch's operations.")
                _is_right[key] = False
        return _is_right[key]

    def _run(self, batch: Batch, bound: Bound, scale: Tensor | None) -> list[Tensor]:
        table, partial = self._launch(batch, bound, scale)
        if not (terms := partial.shape[1]):
            return []
        sums = partial.new_zeros(len(table.rows), terms)
        if len(table.owners):
            with self._on_device():
                add_up = self._kernels.sum_per_tensor[tuple(sums.shape)]
                add_up(partial, table.rows, sums, table.rows.shape[1], terms, BLOCK)
        return list(sums.unbind(1))

    def _launch(self, batch: Batch, bound: Bound, scale: Tensor | None) -> tuple[_Table, Tensor]:
        """Runs the program on every block, and returns each block's sums."""
        program, factors, scalars, _ = bound
        with self._located(batch, program) as table, self._on_device():
            partial = self._one.new_empty(len(table.owners), program.terms)
            if len(table.owners):
                self._kernels.run_pass[(len(table.owners),)](
                    table.rows,
                    table.owners,
                    batch.seed,
                    self._one if scale is None else scale.to(self._device, torch.float32).reshape(1),
                    torch.stack(factors, dim=1).float() if factors else self._one,
                    (*map(float, scalars), 0.0),  # never an empty tuple, nor an int, which would compile anew for 1
                    partial if program.terms else self._one,
                    **constants(program, Forms.of(batch), table.aligned),
                    num_warps=WARPS,
                )
        if WEIGHTS in program.writes:
            torch.autograd.graph.increment_version(batch.weights)  # writes through raw addresses go unseen
        return table, partial

    def _on_device(self) -> contextlib.AbstractContextManager:
        return torch.cuda.device(self._device) if self._device.type == "cuda" else contextlib.nullcontext()

    @contextlib.contextmanager
    def _located(self, batch: Batch, program: Program) -> Iterator[_Table]:
        """Yields the table of the tensors' addresses. They are read at each step, as a stale one corrupts memory."""
        if (known := batch.memo.get("table")) is not None:
            yield known
            return
        columns = list(filter(None, batch.tensor_columns))
        if batch.is_plain:
            batch.memo["table"] = self._table(batch, columns)
            yield batch.memo["table"]
            return
        odd = [index for index, tensors in enumerate(zip(*columns, strict=True)) if not same_dense_layout(*tensors)]
        dense = [list(column) for column in columns]
        for tensors, index in itertools.product(dense, odd):
            tensors[index] = tensors[index].contiguous()
        yield self._table(batch, dense)
        for column, index in itertools.product(range(len(columns)), odd):
            if column != GRAD and program.writes and dense[column][index] is not columns[column][index]:
                columns[column][index].copy_(dense[column][index])

    def _table(self, batch: Batch, columns: list[list[Tensor]]) -> _Table:
        owners, counts = self._blocks_of(batch.sizes)
        addresses, more = list(map(addresses_of, columns)), []
        if batch.is_small:
            starts, more = np.array(batch.starts or 0), [np.array(batch.first_elements)]
            for column, slot in enumerate(batch.buffer_slots, STATE):
                if slot.bits == 8:
                    blocks = np.fromiter(map(len, columns[column]), np.int64) // (PER_SCALE + 1)
                    more.append(addresses[column] + blocks * PER_SCALE + starts // PER_SCALE)
                    addresses[column] += starts
                else:
                    more.append(addresses[column])
        rows = np.column_stack([counts, *addresses, *more])
        aligned = not (np.bitwise_or.reduce(addresses) % 16)[counts[:, 0] > 0].any()
        return _Table(owners, _upload(torch.from_numpy(rows), self._device), aligned)

    def _blocks_of(self, sizes: tuple[int, ...]) -> tuple[Tensor, np.ndarray]:
        """Returns each block's tensor, and each tensor's size and first block."""
        if (known := self._blocks.get(sizes)) is None:
            if len(self._blocks) >= _MOST_LAYOUTS:
                self._blocks.clear()
            blocks = (np.array(sizes, np.int64) + BLOCK - 1) // BLOCK
            owners = torch.from_numpy(np.arange(len(sizes), dtype=np.int32).repeat(blocks))
            counts = np.column_stack([sizes, blocks.cumsum() - blocks])
            known = self._blocks[sizes] = _upload(owners, self._device), counts
        return known

    def _stack(self, tensors: list[Tensor]) -> Tensor:
        if tensors[0].ndim:
            return super()._stack(tensors)
        return self._move_numbers(tensors, self._one.new_empty(len(tensors)), store=False)

    def _unstack(self, stacked: Tensor, tensors: list[Tensor]) -> None:
        if tensors[0].ndim:
            super()._unstack(stacked, tensors)
        else:
            self._move_numbers(tensors, stacked.float().reshape(len(tensors)).contiguous(), store=True)

    def _move_numbers(self, tensors: list[Tensor], values: Tensor, store: bool) -> Tensor:
        """Copies between numbers and a vector in one launch, where torch takes one for every hundred or so."""
        addresses = _upload(torch.from_numpy(addresses_of(tensors)), self._device)
        with self._on_device():
            self._kernels.move_numbers[(len(tensors),)](addresses, values, store, num_warps=1)
        return values


def _trial(run: Callable[..., list[Tensor]], batch: Batch, bound: Bound) -> list[Tensor]:
    """Runs the program on two random tensors, each one block and part of the next. Returns all that it gives."""
    generator, device = torch.Generator().manual_seed(0), batch.device

    def draw(dtype: torch.dtype, shape: tuple[int, ...] = (47, 65), lowest: float = -1.0) -> Tensor:
        return torch.empty(shape, device="cpu").uniform_(lowest, 1.5, generator=generator).to(device, dtype)

    def each_drawn(slot: Slot) -> list[Tensor]:
        values = [each.float() if slot.name == MASTER else draw(torch.float32, lowest=0.1) for each in weights]
        return [as_kept(each, each, slot, batch.columns[slot.name][0].dtype, device) for each in values]

    weights, grads = ([draw(column[0].dtype), draw(column[0].dtype)] for column in (batch.weights, batch.grads))
    columns = {slot.name: each_drawn(slot) for slot in batch.slots if slot.shape is None}
    small = Batch(batch.update, Sharding(), -1, [0, 1], weights, [{}, {}], weights, grads, batch.slots, columns)
    # The step's own numbers, such as a rate of 0, could hide a fault.
    scalars = tuple(0.9 - index / (len(bound.scalars) + 1) / 2 for index in range(len(bound.scalars)))
    bound = bound._replace(factors=[draw(factor.dtype, (2,), 0.5) for factor in bound.factors], scalars=scalars)
    sums = run(small, bound, torch.full((), 0.5, device=batch.device))
    if small.has_rests:
        columns[MASTER] = [
            as_kept(*pair, Slot(MASTER), torch.float32, device) for pair in zip(small.masters, weights, strict=True)
        ]
    states = (as_saved(each, weights[0], slot) for slot in batch.slots for each in columns.get(slot.name, ()))
    return [*weights, *states, *(total / weights[0].numel() for total in sums)]

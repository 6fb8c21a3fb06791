"""The two ways to run a kernel over many parameters: as lists (foreach), or stacked into rows."""

import types
from typing import Any, Protocol

import torch
from torch import Tensor

from optim_factories.optimizers.base import MASTER, State
from optim_factories.optimizers.compiled import PIECE, Kernel, run_kernel
from optim_factories.optimizers.shards import local, locals_of, square_sums, sum_over_shards, wrap_like
from optim_factories.optimizers.tensor_list import TensorList, square_sum


class Batch(Protocol):
    """Parameters that share a group, a step count, a dtype and a layout."""

    step: int
    """This update's number, from 1."""
    norms: Tensor
    """One stored number per parameter, for the rules that keep one."""

    def run(self, kernel: Kernel, **coefficients: float | Tensor) -> list[Tensor]:
        """A coefficient may be one number per parameter. Returns the kernel's sums, over all shards."""

    def grad_norms(self) -> Tensor: ...


class ListBatch:
    def __init__(self, weights: list[Tensor], grads: list[Tensor], states: list[State], keys: tuple[str, ...]) -> None:
        self._like = weights[0]
        columns = (weights, grads, *([state[key] for state in states] for key in keys))
        self._lists = [TensorList(locals_of(column)) for column in columns]
        self.step = int(states[0]["step"])
        self.norms = torch.stack([s["grad_norm"] for s in states]) if "grad_norm" in states[0] else torch.empty(0)

    def run(self, kernel: Kernel, **coefficients: float | Tensor) -> list[Tensor]:
        # Foreach keeps its single launch for a list of numbers, but not for a list of 0-d tensors.
        plain = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in coefficients.items()}
        sums = kernel(*self._lists, types.SimpleNamespace(**plain))
        return [sum_over_shards(partial, self._like) for partial in sums or ()]

    def grad_norms(self) -> Tensor:
        return sum_over_shards(square_sum(self._lists[1]), self._like).sqrt()


class Stack:
    """One parameter, or several small ones of one shape as the rows of a matrix, so that one call updates them all.

    The state lives in the stack for good; each parameter's `state` holds views of its row.
    """

    def __init__(
        self,
        params: list[Tensor],
        states: list[State],
        *,
        keys: tuple[str, ...],
        dtype: torch.dtype,
        keeps_master: bool,
        keeps_norms: bool,
        elementwise: bool,
        use_compiler: bool,
        scratch: dict[Any, Tensor],
    ) -> None:
        self.params, self._states, self._use_compiler = params, states, use_compiler
        self._device, self._param_dtype, self._dtype = params[0].device, params[0].dtype, dtype
        self._rows_shape = (len(params), *local(params[0]).shape)
        size = local(params[0]).numel()
        self._shape = (1, len(params) * size) if elementwise else (len(params), size)

        self.step = int(states[0].get("step", 0))
        self._steps = self._stack_scalars("step", torch.float32, torch.device("cpu"))
        self.norms = self._stack_scalars("grad_norm", dtype, self._device) if keeps_norms else torch.empty(0)
        self._state = [self._stack(key).view(self._shape) for key in keys]
        self._witness_key = keys[0]
        self._witnesses = [state[keys[0]] for state in states]

        self._weight_rows: list[Tensor] = []
        self._keeps_master = keeps_master
        if keeps_master:
            for param, state in zip(params, states, strict=True):
                if MASTER not in state:
                    state[MASTER] = param.detach().to(dtype)
            self._weights, self._weight_rows = self._with_rows(self._stack(MASTER))
        elif len(params) > 1:
            self._weights, self._weight_rows = self._with_rows(self._borrow(scratch, "weights"))
        if len(params) > 1:
            self._grad_buffer, self._grad_rows = self._with_rows(self._borrow(scratch, "grads"))

    def _stack(self, key: str) -> Tensor:
        if len(self.params) == 1 and key in self._states[0]:
            stacked = local(self._states[0][key]).to(self._device, self._dtype).contiguous().unsqueeze(0)
        else:
            stacked = torch.zeros(self._rows_shape, dtype=self._dtype, device=self._device)
            for state, row in zip(self._states, stacked, strict=True):
                if key in state:
                    row.copy_(local(state[key]))
        for param, state, row in zip(self.params, self._states, stacked, strict=True):
            state[key] = wrap_like(row, param)
        return stacked

    def _stack_scalars(self, key: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        stacked = torch.tensor([float(state.get(key, 0)) for state in self._states], dtype=dtype, device=device)
        for state, value in zip(self._states, stacked, strict=True):
            state[key] = value
        return stacked

    def _borrow(self, scratch: dict[Any, Tensor], purpose: str) -> Tensor:
        key = (purpose, self._device, self._dtype)
        if key not in scratch:
            scratch[key] = torch.empty(PIECE, dtype=self._dtype, device=self._device)
        return scratch[key][: self._shape[0] * self._shape[1]].view(self._rows_shape)

    def _with_rows(self, stacked: Tensor) -> tuple[Tensor, list[Tensor]]:
        return stacked.view(self._shape), list(stacked.unbind())

    def is_current(self, state: dict[Tensor, State]) -> bool:
        """False once someone has replaced the state, or moved or cast the parameters."""
        first, key = self.params[0], self._witness_key
        if first.device != self._device or first.dtype != self._param_dtype:
            return False
        return all(state[param].get(key) is kept for param, kept in zip(self.params, self._witnesses, strict=True))

    def begin(self, grads: list[Tensor]) -> None:
        self.step += 1
        self._steps.fill_(self.step)
        params, grads = locals_of(self.params), locals_of(grads)
        self._write_back = self._weight_rows
        if len(params) > 1:
            self._grad = self._grad_buffer
            torch._foreach_copy_(self._grad_rows, grads)
            if not self._keeps_master:
                torch._foreach_copy_(self._weight_rows, params)
            return
        self._grad = grads[0].contiguous().view(self._shape)
        if not self._keeps_master:
            dense = params[0].detach().contiguous()
            self._weights = dense.view(self._shape)
            self._write_back = [] if params[0].is_contiguous() else [dense]

    def run(self, kernel: Kernel, **coefficients: float | Tensor) -> list[Tensor]:
        shaped = {name: v.unsqueeze(1) if isinstance(v, Tensor) else v for name, v in coefficients.items()}
        # detach() hides each view's base from Dynamo, which would otherwise recompile for the base's shape.
        tensors = [tensor.detach() for tensor in (self._weights, self._grad, *self._state)]
        sums = run_kernel(kernel, tensors, shaped, self._use_compiler)
        return [sum_over_shards(partial, self.params[0]) for partial in sums or ()]

    def grad_norms(self) -> Tensor:
        sums = square_sum(self._grad) if len(self.params) > 1 else square_sums([self._grad]).to(self._dtype)
        return sum_over_shards(sums, self.params[0]).sqrt()

    def end(self) -> None:
        if self._write_back:
            torch._foreach_copy_(locals_of(self.params), self._write_back)
        # Holding on to these would keep a gradient alive after zero_grad.
        del self._grad, self._write_back
        if not self._weight_rows:
            del self._weights

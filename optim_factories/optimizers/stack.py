"""Parameters and their state laid out as the rows of matrices."""

import operator
from typing import Any

import torch
from torch import Tensor

from optim_factories.optimizers.base import MASTER, State
from optim_factories.optimizers.compiled import PIECE, Block
from optim_factories.optimizers.shards import local, locals_of, wrap_like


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
        scratch: dict[Any, Tensor],
    ) -> None:
        self.params, self._states = params, states
        self._device, self._param_dtype, self._dtype = params[0].device, params[0].dtype, dtype
        self._rows_shape = (len(params), *local(params[0]).shape)
        size = local(params[0]).numel()
        self._shape = (1, len(params) * size) if elementwise else (len(params), size)

        self.step = int(states[0].get("step", 0))
        self._steps = self._stack_scalars("step", torch.float32, torch.device("cpu"))
        self.norms = self._stack_scalars("grad_norm", dtype, self._device) if keeps_norms else torch.empty(0)
        self._state = [self._as_block(self._stack(key)) for key in keys]

        self._keeps_master = keeps_master
        if keeps_master:
            for param, state in zip(params, states, strict=True):
                if MASTER not in state:
                    state[MASTER] = param.detach().to(dtype)
            self._weights = self._stack(MASTER)
        elif len(params) > 1:
            self._weights = self._borrow(scratch, "weights")
        if len(params) > 1:
            self._grads = self._borrow(scratch, "grads")
        self._weight_rows = list(self._weights) if keeps_master or len(params) > 1 else []
        self._kept = {key: [state.get(key) for state in states] for key in states[0]}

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

    def is_current(self, states: list[State]) -> bool:
        """False once someone has replaced any of the state, or moved or cast the parameters."""
        if self.params[0].device != self._device or self.params[0].dtype != self._param_dtype:
            return False
        return all(all(map(operator.is_, [s.get(key) for s in states], kept)) for key, kept in self._kept.items())

    def begin(self, grads: list[Tensor]) -> Block:
        self.step += 1
        self._steps.fill_(self.step)
        params, grads = locals_of(self.params), locals_of(grads)
        self._write_back = self._weight_rows
        if len(params) > 1:
            grad = _gather(grads, self._grads)
            weights = self._weights if self._keeps_master else _gather(params, self._weights)
        else:
            grad, weights = grads[0].contiguous(), self._weights if self._keeps_master else params[0].contiguous()
            if not self._keeps_master and weights is not params[0]:
                self._write_back = [weights]
        return [self._as_block(weights), self._as_block(grad), *self._state]

    def _as_block(self, tensor: Tensor) -> Tensor:
        # detach() hides a view's base from Dynamo, which would otherwise recompile for the base's shape.
        return tensor.view(self._shape).detach()

    def end(self) -> None:
        if self._write_back:
            torch._foreach_copy_(locals_of(self.params), self._write_back)
        del self._write_back


def _gather(tensors: list[Tensor], rows: Tensor) -> Tensor:
    """Joining along an existing dimension is several times faster than a copy, or a `stack`, per tensor."""
    if rows.ndim == 1:
        return torch.stack(tensors, out=rows)
    torch.cat(tensors, out=rows.flatten(0, 1))
    return rows

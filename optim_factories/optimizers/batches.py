"""The two ways to run a kernel over many parameters: as lists (foreach), or stacked into rows."""

import types
from typing import Protocol

import torch
from torch import Tensor

from optim_factories.optimizers.base import State
from optim_factories.optimizers.compiled import Kernel, run_kernel
from optim_factories.optimizers.shards import locals_of, square_sums, sum_over_shards
from optim_factories.optimizers.stack import Stack
from optim_factories.optimizers.tensor_list import TensorList, square_sum


class Batch(Protocol):
    """Parameters that share a group, a step count, a dtype and a layout."""

    step: int
    """This update's number, from 1."""

    def run(self, kernel: Kernel, **coefficients: float | Tensor) -> list[Tensor]:
        """A coefficient may be one number per parameter. Returns the kernel's sums, over all shards."""

    def grad_norms(self) -> Tensor: ...

    def kept_norms(self) -> Tensor:
        """One stored number per parameter, for the rules that keep one."""

    def keep_norms(self, norms: Tensor) -> None: ...


class ListBatch:
    def __init__(self, weights: list[Tensor], grads: list[Tensor], states: list[State], keys: tuple[str, ...]) -> None:
        self._like, self._states = weights[0], states
        columns = (weights, grads, *([state[key] for state in states] for key in keys))
        self._lists = [TensorList(locals_of(column)) for column in columns]
        self.step = int(states[0]["step"])

    def run(self, kernel: Kernel, **coefficients: float | Tensor) -> list[Tensor]:
        # Foreach keeps its single launch for a list of numbers, but not for a list of 0-d tensors.
        plain = {name: value.tolist() if isinstance(value, Tensor) else value for name, value in coefficients.items()}
        sums = kernel(*self._lists, types.SimpleNamespace(**plain))
        return [sum_over_shards(partial, self._like) for partial in sums or ()]

    def grad_norms(self) -> Tensor:
        return sum_over_shards(square_sum(self._lists[1]), self._like).sqrt()

    def kept_norms(self) -> Tensor:
        return torch.stack([state["grad_norm"] for state in self._states])

    def keep_norms(self, norms: Tensor) -> None:
        torch._foreach_copy_([state["grad_norm"] for state in self._states], norms.unbind())


class StackBatch:
    """Stacks of one shape. A compiled call has a fixed cost, which several of them share."""

    def __init__(self, stacks: list[Stack], grads: list[list[Tensor]], use_compiler: bool) -> None:
        self._stacks, self._like, self._use_compiler = stacks, stacks[0].params[0], use_compiler
        self._blocks = [stack.begin(each) for stack, each in zip(stacks, grads, strict=True)]
        self.step = stacks[0].step

    def run(self, kernel: Kernel, **coefficients: float | Tensor) -> list[Tensor]:
        sums = run_kernel(kernel, self._blocks, coefficients, self._use_compiler)
        return [sum_over_shards(partial, self._like) for partial in sums]

    def grad_norms(self) -> Tensor:
        grads, dtype = [block[1] for block in self._blocks], self._blocks[0][-1].dtype
        sums = square_sum(grads[0]) if len(grads[0]) > 1 else square_sums(grads).to(dtype)
        return sum_over_shards(sums, self._like).sqrt()

    def kept_norms(self) -> Tensor:
        return torch.cat([stack.norms for stack in self._stacks])

    def keep_norms(self, norms: Tensor) -> None:
        torch._foreach_copy_([stack.norms for stack in self._stacks], norms.chunk(len(self._stacks)))

    def end(self) -> None:
        for stack in self._stacks:
            stack.end()

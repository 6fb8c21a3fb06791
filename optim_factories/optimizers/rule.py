"""The base of the rules that torch has no kernel for: chooses how to run them, and keeps their state."""

import operator
from typing import Any, ClassVar

import torch
from torch import Tensor

from optim_factories.optimizers.base import Group, ManagedOptimizer, State, indices_by, pick
from optim_factories.optimizers.batches import Batch, ListBatch, Stack
from optim_factories.optimizers.compiled import PIECE
from optim_factories.optimizers.shards import layout_of

COMPILE_FROM = 8_000_000
"""Parameters from which compiling, about 15 s the first time on a machine, repays itself in a few thousand steps."""
_LARGEST_STACKED = 1 << 15


class RuleOptimizer(ManagedOptimizer):
    """A new rule names its state in `state_keys` and implements `_update`."""

    state_keys: ClassVar[tuple[str, ...]]
    keeps_norms = False

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        raise NotImplementedError

    def _forget_derived(self) -> None:
        self._plans: dict[int, tuple[list[Tensor], list[tuple[Stack, list[int]]]]] = {}
        self._scratch: dict[Any, Tensor] = {}

    def _uses_foreach(self, param: Tensor) -> bool:
        foreach = self.defaults["foreach"]
        return not param.is_cpu and not self.defaults["compile"] if foreach is None else bool(foreach)

    def _uses_compiler(self, param: Tensor) -> bool:
        if self.defaults["compile"] is not None:
            return bool(self.defaults["compile"])
        return param.is_cpu and sum(p.numel() for group in self.param_groups for p in group["params"]) >= COMPILE_FROM

    def describe_kernel(self) -> str:
        param = next(param for group in self.param_groups for param in group["params"])
        if self._uses_foreach(param):
            return "foreach operations"
        return "a kernel from torch.compile" if self._uses_compiler(param) else "eager operations"

    def _update_group(self, group: Group, params: list[Tensor], grads: list[Tensor], scale: Tensor | None) -> None:
        if self._uses_foreach(params[0]):
            self._plans.pop(id(group), None)
            super()._update_group(group, params, grads, scale)
            return
        factor = 1.0 if scale is None else scale.item()
        for stack, indices in self._stacks(group, params):
            stack.begin(pick(grads, indices))
            self._update(stack, group, factor)
            stack.end()

    def _stacks(self, group: Group, params: list[Tensor]) -> list[tuple[Stack, list[int]]]:
        planned, stacks = self._plans.get(id(group), ([], []))
        same_params = len(planned) == len(params) and all(map(operator.is_, planned, params))
        if same_params and all(stack.is_current(self.state) for stack, _ in stacks):
            return stacks
        # Global shapes, so that every rank forms the same stacks and their collectives line up.
        keys = [(p.shape, p.dtype, p.device, layout_of(p), int(self.state[p].get("step", 0))) for p in params]
        use_compiler = self._uses_compiler(params[0])
        stacks = []
        for alike in indices_by(keys).values():
            first = params[alike[0]]
            rows = PIECE // max(first.numel(), 1) if first.numel() <= _LARGEST_STACKED else 1
            for start in range(0, len(alike), rows):
                indices = alike[start : start + rows]
                members = [params[index] for index in indices]
                stack = Stack(
                    members,
                    [self.state[param] for param in members],
                    keys=self.state_keys,
                    dtype=self.working_dtype(first),
                    keeps_master=self.keeps_master(first),
                    keeps_norms=self.keeps_norms,
                    elementwise=self.elementwise,
                    use_compiler=use_compiler,
                    scratch=self._scratch,
                )
                stacks.append((stack, indices))
        self._plans[id(group)] = (list(params), stacks)
        return stacks

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state["step"] = self._new_step(weight)
                state.update({key: torch.zeros_like(weight) for key in self.state_keys})
                if self.keeps_norms:
                    state["grad_norm"] = torch.zeros((), dtype=weight.dtype, device=weight.device)
        torch._foreach_add_([state["step"] for state in states], 1)
        for chosen in indices_by([int(state["step"]) for state in states]).values():
            batch = ListBatch(pick(weights, chosen), pick(grads, chosen), pick(states, chosen), self.state_keys)
            self._update(batch, group, 1.0 if scale is None else scale.item())
            if self.keeps_norms:
                torch._foreach_copy_([states[index]["grad_norm"] for index in chosen], batch.norms.unbind())

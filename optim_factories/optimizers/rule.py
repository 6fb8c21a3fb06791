"""The base of the rules that torch has no kernel for: chooses how to run them, and keeps their state."""

import operator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from optim_factories.optimizers.base import Group, ManagedOptimizer, State, indices_by, pick
from optim_factories.optimizers.batches import Batch, ListBatch, StackBatch
from optim_factories.optimizers.compiled import PIECE
from optim_factories.optimizers.shards import layout_of
from optim_factories.optimizers.stack import Stack

COMPILE_FROM = 4_000_000
"""Parameters. From here compiling saves 1 to 10 ms a step, which repays its 15 s or so within an ordinary run."""
_LARGEST_STACKED = 1 << 15
_LARGEST_BUNDLED = 1 << 22
_BUNDLE = 8


class _Plan(NamedTuple):
    """How one group's parameters are updated, for as long as the same ones have gradients."""

    params: list[Tensor]
    use_compiler: bool
    bundles: list[list[tuple[Stack, list[int]]]]
    """The stacks of each call, with the positions of their parameters."""

    def is_current(self, params: list[Tensor], states: list[State]) -> bool:
        same_params = len(params) == len(self.params) and all(map(operator.is_, params, self.params))
        stacks = (each for bundle in self.bundles for each in bundle)
        return same_params and all(stack.is_current(pick(states, indices)) for stack, indices in stacks)


class RuleOptimizer(ManagedOptimizer):
    """A new rule names its state in `state_keys` and implements `_update`."""

    state_keys: ClassVar[tuple[str, ...]]
    keeps_norms = False

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        raise NotImplementedError

    def _forget_derived(self) -> None:
        self._plans: dict[int, _Plan] = {}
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
        plan = self._plan(group, params)
        for bundle in plan.bundles:
            stacks, stack_grads = [stack for stack, _ in bundle], [pick(grads, indices) for _, indices in bundle]
            batch = StackBatch(stacks, stack_grads, plan.use_compiler)
            self._update(batch, group, factor)
            batch.end()

    def _plan(self, group: Group, params: list[Tensor]) -> _Plan:
        states, plan = [self.state[param] for param in params], self._plans.get(id(group))
        if plan is not None and plan.is_current(params, states):
            return plan
        plan = self._plans[id(group)] = _Plan(list(params), self._uses_compiler(params[0]), [])
        # Global shapes, so that every rank forms the same stacks and their collectives line up.
        keys = [(p.shape, p.dtype, p.device, layout_of(p), int(self.state[p].get("step", 0))) for p in params]
        for alike in indices_by(keys).values():
            size = params[alike[0]].numel()
            rows = PIECE // max(size, 1) if size <= _LARGEST_STACKED else 1
            chunks = (alike[start : start + rows] for start in range(0, len(alike), rows))
            stacks = [(self._new_stack(pick(params, chunk), pick(states, chunk)), chunk) for chunk in chunks]
            # Rules with norms read each tensor twice, and are faster while it is still in cache.
            bundles = plan.use_compiler and self.elementwise and rows == 1 and size <= _LARGEST_BUNDLED
            while bundles and len(stacks) >= _BUNDLE:
                plan.bundles.append([stacks.pop() for _ in range(_BUNDLE)])
            plan.bundles.extend([stack] for stack in stacks)
        return plan

    def _new_stack(self, params: list[Tensor], states: list[State]) -> Stack:
        return Stack(
            params,
            states,
            keys=self.state_keys,
            dtype=self.working_dtype(params[0]),
            keeps_master=self.keeps_master(params[0]),
            keeps_norms=self.keeps_norms,
            elementwise=self.elementwise,
            scratch=self._scratch,
        )

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(self._new_state(weight, self.state_keys))
                if self.keeps_norms:
                    state["grad_norm"] = torch.zeros((), dtype=weight.dtype, device=weight.device)
        torch._foreach_add_([state["step"] for state in states], 1)
        factor = 1.0 if scale is None else scale.item()
        for chosen in indices_by([int(state["step"]) for state in states]).values():
            batch = ListBatch(pick(weights, chosen), pick(grads, chosen), pick(states, chosen), self.state_keys)
            self._update(batch, group, factor)

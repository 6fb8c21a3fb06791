"""Adam, AdamW and SGD on torch's fused kernels, wherever those give the right answer."""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from optim_factories.optimizers.base import (
    LOW_PRECISION,
    Group,
    ManagedOptimizer,
    State,
    indices_by,
    pick,
    scale_in_place,
)
from optim_factories.optimizers.shards import local, locals_of, wrap_like
from optim_factories.settings.errors import refusal

_FUSED_DEVICES = ("cpu", "cuda", "mps", "xpu")


class _TorchKernels(ManagedOptimizer):
    always_fp32_state = False
    accepts_complex = True

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(params, {"foreach": None, "fused": None, "maximize": False, "capturable": False} | defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        unfusable = [param for param in group["params"] if not self._has_fused_kernel(param)]
        if group["fused"] and unfusable:
            remedy = f"torch has no correct fused kernel for {unfusable[0].dtype} on {unfusable[0].device}"
            raise refusal("optimizer_fn.fused", True, f"{remedy}; leave it None")
        if group["fused"] is None and group["foreach"] is None and not unfusable:
            group["fused"] = True

    def _has_fused_kernel(self, param: Tensor) -> bool:
        return param.is_floating_point() and self.working_device(param).type in _FUSED_DEVICES

    def describe_kernel(self) -> str:
        kinds = {"fused" if g["fused"] else "foreach" if g["foreach"] else "unfused" for g in self.param_groups}
        return f"torch's {' and '.join(sorted(kinds))} kernel"

    def _kernel_options(self, group: Group, fusable: bool, grads: list[Tensor], scale: Tensor | None) -> dict[str, Any]:
        shared = {key: group[key] for key in ("lr", "weight_decay", "maximize")}
        if group["fused"] and fusable:
            divisor = None if scale is None else scale.reciprocal().to(grads[0].device, torch.float32)
            return shared | {"fused": True, "grad_scale": divisor}
        scale_in_place(grads, scale)
        return shared | {"foreach": group["foreach"]}


def _same_dense_layout(weight: Tensor, grad: Tensor, state: Tensor) -> bool:
    """The fused CPU kernels walk raw memory, and silently pair the wrong elements when layouts differ."""
    if weight.is_contiguous():
        return not grad.is_sparse and grad.is_contiguous() and state.is_contiguous()
    return not grad.is_sparse and all(t.is_contiguous(memory_format=torch.channels_last) for t in (weight, grad, state))


class Adam(_TorchKernels, torch.optim.Adam):
    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(params, {"amsgrad": False} | defaults | {"decoupled_weight_decay": defaults["decay"] != "L2"})

    def _forget_derived(self) -> None:
        self._counters: dict[int, tuple[Tensor, list[Tensor]]] = {}

    def _new_step(self, param: Tensor) -> Tensor:
        on_device = self.defaults["capturable"] or any(group["fused"] for group in self.param_groups)
        return torch.zeros((), dtype=torch.float32, device=self.working_device(param) if on_device else "cpu")

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(self._new_state(weight, ("exp_avg", "exp_avg_sq")))
            if group["amsgrad"] and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
        weights, grads = locals_of(weights), locals_of(grads)
        firsts, seconds = (locals_of([state[key] for state in states]) for key in ("exp_avg", "exp_avg_sq"))
        for fusable, chosen in indices_by(list(map(_same_dense_layout, weights, grads, firsts))).items():
            own = pick(states, chosen)
            maxima = [local(state["max_exp_avg_sq"]) for state in own] if group["amsgrad"] else []
            lists = (pick(weights, chosen), pick(grads, chosen), pick(firsts, chosen), pick(seconds, chosen), maxima)
            options = self._kernel_options(group, fusable, lists[1], scale)
            options.update(beta1=group["betas"][0], beta2=group["betas"][1], eps=group["eps"], amsgrad=group["amsgrad"])
            if options.pop("fused", False):
                kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
                kernel(*lists, self._count_step(own), **options)
            else:
                options |= {key: group[key] for key in ("capturable", "decoupled_weight_decay")}
                adam(*lists, [state["step"] for state in own], has_complex=weights[0].is_complex(), **options)

    def _count_step(self, states: list[State]) -> list[Tensor]:
        """The counters are views of one tensor: for small parameters, an addition each costs as much as the update."""
        steps = [state["step"] for state in states]
        stacked, views = self._counters.get(id(states[0]), (None, []))
        if stacked is None or len(views) != len(steps) or not all(map(operator.is_, views, steps)):
            stacked = torch.stack(steps)
            views = list(stacked)
            for state, view in zip(states, views, strict=True):
                self._counters.pop(id(state), None)
                state["step"] = view
            self._counters[id(states[0])] = stacked, views
        stacked.add_(1)
        return views


class AdamW(Adam, torch.optim.AdamW):
    pass


class WideAdam(Adam):
    """fp32 state whatever the parameters are, as in Transformer Engine."""

    always_fp32_state = True


class _HostState(dict[str, Any]):
    """Lightning moves optimizer state to the model's device on resume; this sends each tensor straight back."""

    def __setitem__(self, key: str, value: Any) -> None:
        super().__setitem__(key, value.cpu() if isinstance(value, Tensor) else value)


class OnHost(ManagedOptimizer):
    always_fp32_state = True

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self.state = defaultdict(_HostState)

    def working_device(self, param: Tensor) -> torch.device:
        return torch.device("cpu")

    def _import_state(self, param: Tensor, saved: State) -> State:
        return _HostState(super()._import_state(param, saved))


class CPUAdam(OnHost, AdamW):
    pass


class SGD(_TorchKernels, torch.optim.SGD):
    accepts_sparse = True

    def _has_fused_kernel(self, param: Tensor) -> bool:
        # torch 2.13's CPU kernel leaves most of a bf16 or fp16 tensor unchanged.
        return super()._has_fused_kernel(param) and not (param.is_cpu and self.working_dtype(param) in LOW_PRECISION)

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        # The fused kernel starts all of its momentum buffers or none.
        fresh = [bool(group["momentum"]) and "momentum_buffer" not in state for state in states]
        local_weights, grads = locals_of(weights), locals_of(grads)
        buffers = [local(state.get("momentum_buffer", w)) for state, w in zip(states, local_weights, strict=True)]
        fusables = map(_same_dense_layout, local_weights, grads, buffers)
        for (first, fusable), chosen in indices_by(list(zip(fresh, fusables, strict=True))).items():
            used: list[Any] = pick(buffers, chosen) if group["momentum"] and not first else [None] * len(chosen)
            sgd(
                pick(local_weights, chosen),
                pick(grads, chosen),
                used,
                has_sparse_grad=not fusable and any(grads[index].is_sparse for index in chosen),
                **{key: group[key] for key in ("momentum", "dampening", "nesterov")},
                **self._kernel_options(group, fusable, pick(grads, chosen), scale),
            )
            if first:
                for index, buffer in zip(chosen, used, strict=True):
                    states[index]["momentum_buffer"] = wrap_like(buffer, weights[index])

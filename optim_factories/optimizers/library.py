"""Another library's optimizer, used as a kernel: we hold the state, and lend it tensors for one step."""

import importlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factories.optimizers.base import Group, ManagedOptimizer, State, as_sized, scale_in_place
from optim_factories.optimizers.fused import WideAdam
from optim_factories.optimizers.shards import local, shard_like, whole
from optim_factories.settings.errors import OptimConfigError, refusal

_LIBRARIES = {
    "te": ("transformer_engine.pytorch.optimizers", "install this package's `te` extra on a CUDA machine"),
    "apex": ("apex.optimizers", "build NVIDIA's Apex with its CUDA extensions (PyPI's `apex` is another project)"),
    "deepspeed": ("deepspeed.ops.adam", "install this package's `deepspeed` extra and a C++ compiler"),
    "transformers": ("transformers.optimization", "install transformers"),
}


def unusable(backend: str, cause: object) -> OptimConfigError:
    remedy = f"{_LIBRARIES[backend][0]} is not usable here ({cause}); {_LIBRARIES[backend][1]}, or "
    instead = "pass fallback=True to te_adam (backend='torch' elsewhere)" if backend == "te" else "use backend='torch'"
    return refusal("optimizer_fn.backend", backend, remedy + instead)


def library_class(backend: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(_LIBRARIES[backend][0]), name)
    except Exception as error:  # a half-installed CUDA package fails in many ways
        raise unusable(backend, f"{type(error).__name__}: {error}") from error


def lend(kernel: Optimizer, options: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]) -> None:
    """Run one step of `kernel` on these tensors. It updates `weights` and `states` in place."""
    tensors = [weight.detach() for weight in weights]
    for tensor, grad in zip(tensors, grads, strict=True):
        tensor.grad = grad
    kernel.param_groups = [kernel.defaults | options | {"params": tensors}]
    kernel.state = defaultdict(dict, zip(tensors, states, strict=True))
    try:
        kernel.step()
    finally:
        kernel.param_groups, kernel.state = [], defaultdict(dict)


class LibraryOptimizer(ManagedOptimizer):
    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        super().__init__(params, defaults)
        self.kernel()  # fail at build, not at the first step

    def _forget_derived(self) -> None:
        self._kernel: Any = None

    def kernel(self) -> Any:
        if self._kernel is None:
            param = next(param for group in self.param_groups for param in group["params"])
            self._kernel = self._new_kernel([torch.zeros(1, 1, device=self.working_device(param))])
        return self._kernel

    def _new_kernel(self, placeholder: list[Tensor]) -> Optimizer:
        raise NotImplementedError

    def describe_kernel(self) -> str:
        return f"{type(self.kernel()).__module__}.{type(self.kernel()).__name__}"


class _WholeTensors(LibraryOptimizer):
    """For rules that need a whole matrix. A sharded one is gathered, one at a time, and its state stays sharded."""

    elementwise = False

    def _options(self, group: Group) -> Group:
        raise NotImplementedError

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        scale_in_place(grads, scale)
        if local(weights[0]) is weights[0]:
            lend(self.kernel(), self._options(group), weights, grads, states)
            return
        for weight, grad, state in zip(weights, grads, states, strict=True):
            full, full_state = whole(weight.detach()), {key: whole(value) for key, value in state.items()}
            lend(self.kernel(), self._options(group), [full], [whole(grad)], [full_state])
            local(weight).copy_(local(shard_like(full, weight)))
            for key, value in full_state.items():
                parameter_shaped = isinstance(value, Tensor) and value.shape == weight.shape
                state[key] = shard_like(value, weight).clone() if parameter_shaped else value


class Adafactor(_WholeTensors):
    def _new_kernel(self, placeholder: list[Tensor]) -> Optimizer:
        return torch.optim.Adafactor(placeholder)

    def _options(self, group: Group) -> Group:
        options = {key: group[key] for key in ("lr", "weight_decay", "beta2_decay")}
        return options | {"eps": (group["eps1"], group["eps2"]), "d": group["clip_threshold"]}


class FixedRateAdafactor(_WholeTensors):
    def _new_kernel(self, placeholder: list[Tensor]) -> Optimizer:
        return library_class("transformers", "Adafactor")(placeholder, lr=self.defaults["lr"], relative_step=False)

    def _options(self, group: Group) -> Group:
        return {key: group[key] for key in ("lr", "weight_decay", "clip_threshold")} | {
            "eps": (group["eps1"] or 1e-30, group["eps2"]),
            "decay_rate": group["beta2_decay"],
            "scale_parameter": bool(group["scale_parameter"]),
        }


class Muon(_WholeTensors):
    """torch's Muon for groups with `use_muon`, and fused AdamW for the others. Without that key, matrices get Muon."""

    def add_param_group(self, param_group: Group) -> None:
        if "use_muon" in param_group:
            super().add_param_group(param_group)
            return
        params = as_sized(param_group["params"])
        for use_muon in (True, False):
            if chosen := [param for param in params if (param.ndim == 2) == use_muon]:
                super().add_param_group(param_group | {"params": chosen, "use_muon": use_muon})

    def _new_kernel(self, placeholder: list[Tensor]) -> Optimizer:
        self._adamw = WideAdam(placeholder, self.defaults)
        return torch.optim.Muon(placeholder)

    def describe_kernel(self) -> str:
        on_muon = sum(len(group["params"]) for group in self.param_groups if group["use_muon"])
        others = sum(len(group["params"]) for group in self.param_groups) - on_muon
        return f"torch's Muon for {on_muon} hidden matrices and fused AdamW for {others} other tensors"

    def _options(self, group: Group) -> Group:
        return {key: group[key] for key in ("lr", "weight_decay", "momentum", "nesterov", "ns_steps", "adjust_lr_fn")}

    def _new_step(self, param: Tensor) -> Tensor:
        self.kernel()
        return self._adamw._new_step(param)

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        if group["use_muon"]:
            super()._apply(group, weights, grads, states, scale)
        else:
            self.kernel()
            self._adamw._apply(self._adamw.param_groups[0] | group, weights, grads, states, scale)

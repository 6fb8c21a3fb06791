"""Backends from Apex, Transformer Engine and DeepSpeed, on the same state and step counts as the torch backend."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factories.optimizers.base import Group, State, indices_by, pick, scale_in_place
from optim_factories.optimizers.fused import OnHost
from optim_factories.optimizers.library import LibraryOptimizer, lend, library_class, unusable
from optim_factories.optimizers.shards import layout_of, local, locals_of, square_sums
from optim_factories.settings.errors import refusal


def construct(backend: str, class_name: str, params: list[Tensor], **options: Any) -> Any:
    cls = library_class(backend, class_name)
    if backend != "deepspeed" and torch.cuda.is_available() and not params[0].is_cuda:
        raise unusable(backend, f"it needs parameters on a GPU, and they are on {params[0].device}")
    try:
        return cls(params, **options)
    except (RuntimeError, AssertionError) as error:  # no GPU, or no compiled extension
        raise unusable(backend, error) from error


class _Vendor(LibraryOptimizer):
    """The kernels see only dense fp32 tensors: some reject bf16, and the SGDs skip it without a word."""

    class_name: ClassVar[str]
    state_keys: ClassVar[tuple[str, ...]] = ("exp_avg", "exp_avg_sq")
    group_keys: ClassVar[tuple[str, ...]] = ("lr", "betas", "eps", "weight_decay", "bias_correction")

    def _constructor_options(self) -> dict[str, Any]:
        return {"adam_w_mode": self.defaults["decay"] != "L2"}

    def _new_kernel(self, placeholder: list[Tensor]) -> Optimizer:
        options = self._constructor_options()
        return construct(self.defaults["backend"], self.class_name, placeholder, lr=self.defaults["lr"], **options)

    def _check_parameter(self, param: Tensor) -> None:
        super()._check_parameter(param)
        if layout_of(param) is not None and not self.elementwise:
            remedy = "it would take norms over one shard of each tensor; use backend='torch' with FSDP2"
            raise refusal("optimizer_fn.backend", self.defaults["backend"], remedy)
        if param.dtype == torch.float64:
            raise refusal("optimizer_fn.backend", self.defaults["backend"], "it has no float64; use backend='torch'")

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        scale_in_place(grads, scale)
        for weight, state in zip(weights, states, strict=True):
            state.setdefault("step", self._new_step(weight))
            for key in self.state_keys:
                state[key] = state[key].contiguous() if key in state else torch.zeros_like(weight).contiguous()
        weights = locals_of(weights)
        dense, grads = [weight.contiguous() for weight in weights], [grad.contiguous() for grad in locals_of(grads)]
        # These libraries count steps per group, so each call gets tensors with one count.
        for steps_done, chosen in indices_by([int(state["step"]) for state in states]).items():
            options = {key: group[key] for key in self.group_keys if key in group} | {"step": steps_done}
            self._launch(options, pick(dense, chosen), pick(grads, chosen), pick(states, chosen))
        torch._foreach_add_([state["step"] for state in states], 1)
        for weight, updated in zip(weights, dense, strict=True):
            if updated is not weight:
                weight.copy_(updated)

    def _launch(self, options: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]) -> None:
        lent = [{key: local(state[key]) for key in self.state_keys} | {"step": options["step"]} for state in states]
        lend(self.kernel(), options, weights, grads, lent)


class ApexAdam(_Vendor):
    class_name = "FusedAdam"

    def _launch(self, options: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]) -> None:
        # Apex zips the parameters with this list even without master weights, and so skips any beyond its end.
        self.kernel().param_groups_master = [{"params": [None] * len(weights)}]
        super()._launch(options, weights, grads, states)


class DeepSpeedAdam(OnHost, _Vendor):
    class_name = "DeepSpeedCPUAdam"

    def _constructor_options(self) -> dict[str, Any]:
        return {"adamw_mode": True} | {key: self.defaults[key] for key in ("betas", "eps", "weight_decay")}


class VendorSGD(_Vendor):
    class_name = "FusedSGD"
    state_keys = ("momentum_buffer",)
    group_keys = ("lr", "momentum", "weight_decay", "nesterov")

    def _constructor_options(self) -> dict[str, Any]:
        return {}


class ApexLamb(_Vendor):
    class_name = "FusedLAMB"
    group_keys = (*_Vendor.group_keys, "grad_averaging")
    elementwise = False

    def _constructor_options(self) -> dict[str, Any]:
        # We clip: each call sees only some of the gradients.
        return super()._constructor_options() | {"use_nvlamb": self.defaults["use_nvlamb"], "max_grad_norm": math.inf}


class ApexNovoGrad(_Vendor):
    class_name = "FusedNovoGrad"
    state_keys = ("exp_avg",)
    group_keys = ApexLamb.group_keys
    elementwise = False

    def _constructor_options(self) -> dict[str, Any]:
        return {"reg_inside_moment": self.defaults["reg_inside_moment"]}

    def _launch(self, options: Group, weights: list[Tensor], grads: list[Tensor], states: list[State]) -> None:
        if options["step"]:
            norms = torch.stack([state["grad_norm"] for state in states])
        else:
            norms = grads[0].new_zeros(len(grads)) if self.defaults["init_zero"] else square_sums(grads).sqrt()
        # Apex keeps the norms in the group, as one tensor for fp16 parameters and one for fp32.
        super()._launch(options | {"exp_avg_sq": [norms.new_zeros(0), norms]}, weights, grads, states)
        for state, norm in zip(states, norms, strict=True):
            state["grad_norm"] = norm

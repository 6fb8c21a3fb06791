"""Transformer Engine's FusedAdam, with its own master weights and low-precision state."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factories.optimizers.base import MASTER, Group, State, indices_by, pick, scale_in_place
from optim_factories.optimizers.library import LibraryOptimizer
from optim_factories.optimizers.shards import local, shard_like, wrap_like
from optim_factories.optimizers.vendors import construct
from optim_factories.settings.errors import refusal
from optim_factories.settings.optimizer import TE_STATE_DTYPES


class TEAdam(LibraryOptimizer):
    """TE gets the parameters themselves, since it updates FP8 weights and casts masters inside its kernel."""

    def _check_parameter(self, param: Tensor) -> None:
        super()._check_parameter(param)
        if param.dtype == torch.float64 or not (param.is_contiguous() or param.ndim == 4):
            remedy = "it needs dense fp32, bf16 or fp16 parameters; use adamw with backend='torch'"
            raise refusal("optimizer_fn.backend", "te", remedy)

    def _new_kernel(self, placeholder: list[Tensor]) -> Optimizer:
        defaults = self.defaults
        dtypes = {key: getattr(torch, defaults[key]) for key in TE_STATE_DTYPES if key in defaults}
        kernel = construct(
            "te",
            "FusedAdam",
            placeholder,
            **{key: defaults[key] for key in ("lr", "betas", "eps", "weight_decay")},
            adam_w_mode=defaults["decay"] != "L2",
            master_weights=defaults["master_weights"],
            store_param_remainders=defaults.get("store_param_remainders", False),
            **dtypes,
        )
        kernel.state = self.state
        return kernel

    def keeps_master(self, param: Tensor) -> bool:
        # TE would also copy plain fp32 parameters, and never read the copies.
        return self.defaults["master_weights"] and (param.dtype != torch.float32 or hasattr(local(param), "quantize_"))

    def _update_group(self, group: Group, params: list[Tensor], grads: list[Tensor], scale: Tensor | None) -> None:
        scale_in_place(grads, scale)
        for param, grad in zip(params, grads, strict=True):
            # The kernel reads raw memory, in one dtype per call.
            if grad is not param.grad or grad.stride() != param.stride():
                param.grad = torch.empty_like(param, dtype=grad.dtype).copy_(grad)
        kernel = self.kernel()
        options = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "bias_correction") if key in group}
        # TE counts steps per group, so each call gets tensors with one count.
        keys = [(int(self.state[p].get("step", 0)), self.keeps_master(p), p.dtype) for p in params]
        for (steps_done, keeps_master, _), chosen in indices_by(keys).items():
            kernel.master_weights = keeps_master
            kernel.param_groups = [kernel.defaults | options | {"params": pick(params, chosen), "step": steps_done}]
            if keeps_master:
                self._add_missing_masters(pick(params, chosen))
            kernel.step()
            for param in pick(params, chosen):
                self.state[param].setdefault("step", self._new_step(param)).add_(1)

    def _add_missing_masters(self, params: list[Tensor]) -> None:
        """For state that was saved without master weights."""
        for param in params:
            if self.state[param] and MASTER not in self.state[param]:
                self.kernel().set_scaled_state(param, MASTER, local(param).detach().float())

    def _export_state(self, param: Tensor, state: State) -> State:
        unscaled = self.kernel().get_unscaled_state
        return {key: v if key == "step" else wrap_like(local(unscaled(param, key)), param) for key, v in state.items()}

    def _import_state(self, param: Tensor, saved: State) -> State:
        kernel = self.kernel()
        state: State = {"step": self._new_step(param).fill_(float(saved["step"]))}
        kernel.state = {param: state}
        try:
            for key in ("exp_avg", "exp_avg_sq", *[MASTER] * (MASTER in saved and self.keeps_master(param))):
                value = local(shard_like(saved[key], param))
                dtype = torch.float32 if value.is_floating_point() else value.dtype  # remainders are int16
                kernel.set_scaled_state(param, key, value.to(param.device, dtype, copy=True))
        finally:
            kernel.state = self.state
        return state


def te_state_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options that only TE has, where they differ from plain fp32 state."""
    special = {key: options[key] for key in TE_STATE_DTYPES if options.get(key, "float32") != "float32"}
    return special | ({"store_param_remainders": True} if options.get("store_param_remainders") else {})

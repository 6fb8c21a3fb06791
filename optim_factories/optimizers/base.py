"""What every optimizer here shares: closures, clipping, master weights and safe loading."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factories.optimizers import checkpoint
from optim_factories.optimizers.shards import global_norm, layout_of, local, placed_like, shard_like
from optim_factories.settings.errors import refusal

Group = dict[str, Any]
State = dict[str, Any]
MASTER = checkpoint.MASTER
LOW_PRECISION = (torch.float16, torch.bfloat16)
_LEAST_BUCKET_CPU = 1 << 18
_LEAST_BUCKET_DEVICE = 1 << 26


class ManagedOptimizer(Optimizer):
    """Subclasses implement `_apply`. All settings live in `defaults`, so copying and pickling keep them.

    It never claims `_step_supports_amp_scaling`: the scaler unscales first, so hooks and clipping see true gradients.
    """

    always_fp32_state = True
    """Update low-precision parameters in fp32 even without master weights."""
    accepts_sparse = False
    accepts_complex = False
    elementwise = True
    reports_changes = True

    def __init__(self, params: Any, defaults: dict[str, Any]) -> None:
        self._forget_derived()
        Optimizer.__init__(self, params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        self._forget_derived()

    def _forget_derived(self) -> None:
        """Drop whatever a subclass caches about the state."""

    def add_param_group(self, param_group: Group) -> None:
        if self.param_groups and "param_names" in self.param_groups[0]:
            # torch wants names in all groups or none, and callbacks that unfreeze layers give none.
            param_group["params"] = params = as_sized(param_group["params"])
            param_group.setdefault("param_names", ["added later"] * len(params))
        Optimizer.add_param_group(self, param_group)
        group = self.param_groups[-1]
        group.setdefault("peak_lr", group["lr"])
        try:
            for param in group["params"]:
                self._check_parameter(param)
        except ValueError:
            self.param_groups.pop()
            raise

    def _check_parameter(self, param: Tensor) -> None:
        name = self.defaults["optimizer"]
        if param.is_complex() and not self.accepts_complex:
            raise refusal("optim", name, "it cannot update complex parameters; use adam, adamw or sgd")
        if is_flattened(param) and (not self.elementwise or self.defaults["clip_grad"]):
            raise refusal("optim", name, "FSDP1 flattens parameters, so norms and clip_grad would be wrong; use FSDP2")

    def describe_kernel(self) -> str:
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        work = [(group, *self._with_gradients(group["params"])) for group in self.param_groups]
        all_grads = [grad for _, _, grads in work for grad in grads]
        scale = self._gradient_scale(all_grads) if all_grads else None
        for group, params, grads in work:
            if params:
                self._update_group(group, params, grads, scale)
        return loss

    def _with_gradients(self, params: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        grads: list[Any] = [param.grad for param in params]
        if {type(grad) for grad in grads} != {Tensor}:
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
            grads = [placed_like(grad, param) for param in params if (grad := param.grad) is not None]
        if not self.accepts_sparse and any(grad.is_sparse for grad in grads):
            remedy = "it cannot use sparse gradients; build the embedding with sparse=False, or use sgd"
            raise refusal("optim", self.defaults["optimizer"], remedy)
        return params, grads

    def _gradient_scale(self, grads: list[Tensor]) -> Tensor | None:
        """The factor that clips the gradients, or None for 1. Kernels apply it as they read, saving a pass."""
        clip, lamb_clip = self.defaults["clip_grad"], self.defaults.get("max_grad_norm")
        if not (clip or lamb_clip):
            return None
        norm = global_norm(grads)
        scale = torch.ones_like(norm)
        if clip:
            scale = scale.minimum(clip / (norm + 1e-6))
        if lamb_clip:
            scale = scale.minimum(lamb_clip / norm)
        # On a GPU the comparison would stall the stream.
        return None if scale.is_cpu and scale == 1 else scale

    def working_dtype(self, param: Tensor) -> torch.dtype:
        """The dtype of the state, and of the weights while they are updated."""
        widened = param.dtype in LOW_PRECISION and (self.always_fp32_state or self.defaults["master_weights"])
        return torch.float32 if widened else param.dtype

    def working_device(self, param: Tensor) -> torch.device:
        return param.device

    def is_staged(self, param: Tensor) -> bool:
        return self.working_dtype(param) != param.dtype or self.working_device(param) != param.device

    def keeps_master(self, param: Tensor) -> bool:
        return self.defaults["master_weights"] and self.is_staged(param)

    def _update_group(self, group: Group, params: list[Tensor], grads: list[Tensor], scale: Tensor | None) -> None:
        for bucket, bucket_grads in _buckets(params, grads):
            states = [self.state[param] for param in bucket]
            dtype, device = self.working_dtype(bucket[0]), self.working_device(bucket[0])
            if not self.is_staged(bucket[0]):
                if dtype in LOW_PRECISION:  # LossScaler hands over fp32 gradients
                    bucket_grads = [grad.to(dtype) for grad in bucket_grads]
                self._apply(group, bucket, bucket_grads, states, scale)
                continue
            # Libraries take an empty state to mean "first step", so the master is kept out of it meanwhile.
            weights = [
                state.pop(MASTER).to(device) if MASTER in state else param.detach().to(device, dtype)
                for param, state in zip(bucket, states, strict=True)
            ]
            try:
                self._apply(group, weights, [grad.to(device, dtype) for grad in bucket_grads], states, scale)
                torch._foreach_copy_([local(param) for param in bucket], [local(weight) for weight in weights])
            finally:
                if self.keeps_master(bucket[0]):
                    for state, weight in zip(states, weights, strict=True):
                        state[MASTER] = weight

    def _apply(
        self, group: Group, weights: list[Tensor], grads: list[Tensor], states: list[State], scale: Tensor | None
    ) -> None:
        """Update `weights` in place. They share a device, dtype and layout; `grads` are still to be scaled."""
        raise NotImplementedError

    def state_dict(self) -> dict[str, Any]:
        saved = Optimizer.state_dict(self)
        params = checkpoint.params_by_key(saved["param_groups"], self.param_groups)
        saved["state"] = {key: self._export_state(params[key], state) for key, state in saved["state"].items()}
        # The groups carry the version too, because torch.distributed.checkpoint drops other top-level keys.
        return saved | {"format_version": checkpoint.FORMAT_VERSION}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take the state and keep the configured settings. A checkpoint that does not fit changes nothing."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        checkpoint.check_fits(state_dict, self.param_groups)
        with torch.no_grad():
            loaded = {
                param: self._import_state(param, saved)
                for param, saved in checkpoint.saved_states(state_dict, self.param_groups)
            }
        self.state.clear()
        self.state.update(loaded)
        checkpoint.carry_rates_and_log(state_dict["param_groups"], self.param_groups)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)

    def _export_state(self, param: Tensor, state: State) -> State:
        return dict(state)

    def _import_state(self, param: Tensor, saved: State) -> State:
        dtype, device = self.working_dtype(param), self.working_device(param)
        state: State = {}
        for key, value in saved.items():
            if key == MASTER and not self.keeps_master(param):
                continue
            if key == "step":
                state[key] = self._new_step(param).fill_(float(value))
            elif isinstance(value, Tensor) and value.shape == param.shape:
                state[key] = torch.empty_like(param, dtype=dtype, device=device)
                local(state[key]).copy_(local(shard_like(value, param)))
            else:
                state[key] = value.to(device, dtype, copy=True) if isinstance(value, Tensor) else value
        return state

    def _new_state(self, weight: Tensor, keys: tuple[str, ...]) -> State:
        return {"step": self._new_step(weight)} | {key: torch.zeros_like(weight) for key in keys}

    def _new_step(self, param: Tensor) -> Tensor:
        return torch.zeros((), dtype=torch.float32, device="cpu")


def as_sized(params: Any) -> Any:
    return [params] if isinstance(params, Tensor) else params if isinstance(params, Sized) else list(params)


def is_flattened(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def scale_in_place(grads: list[Tensor], scale: Tensor | None) -> None:
    if scale is not None:
        torch._foreach_mul_([local(grad) for grad in grads], scale.to(grads[0].device))


def pick(values: list[Any], indices: list[int]) -> list[Any]:
    return values if len(indices) == len(values) else [values[index] for index in indices]


def indices_by(keys: list[Any]) -> dict[Any, list[int]]:
    found = defaultdict(list)
    for index, key in enumerate(keys):
        found[key].append(index)
    return found


def _buckets(params: list[Tensor], grads: list[Tensor]) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
    """Runs of alike tensors, none larger in total than the largest one, which bounds the temporaries."""
    sizes = [param.numel() for param in params]
    for (device, *_), indices in indices_by([(p.device, p.dtype, layout_of(p)) for p in params]).items():
        limit = max(max(sizes), _LEAST_BUCKET_CPU if device.type == "cpu" else _LEAST_BUCKET_DEVICE)
        bucket: list[int] = []
        filled = 0
        for index in indices:
            if filled + sizes[index] > limit:
                yield pick(params, bucket), pick(grads, bucket)
                bucket, filled = [], 0
            if sizes[index]:
                bucket.append(index)
                filled += sizes[index]
        if bucket:
            yield pick(params, bucket), pick(grads, bucket)

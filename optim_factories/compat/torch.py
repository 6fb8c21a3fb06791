"""torch 2.8 and later."""

import functools
import platform
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.distributed.tensor import DTensor


def attach_grad(param: Tensor, grad: Tensor) -> None:
    """Sets `param.grad` to a gradient of any dtype.

    From 2.10, `grad_dtype` allows that, but it cannot be unset, and then outlives a cast of the parameter.
    """
    if grad.dtype == (getattr(param, "grad_dtype", None) or param.dtype):
        param.grad = grad
        return
    holder = grad.to(param.dtype) if grad.is_sparse else torch.empty_like(grad, dtype=param.dtype)
    param.grad = holder
    holder.data = grad
    if isinstance(holder, DTensor) and isinstance(grad, DTensor):
        holder._local_tensor, holder._spec = grad._local_tensor, grad._spec


def guard_of(tensors: list[Tensor]) -> Callable[..., bool]:
    """Returns a quick test that its arguments have these tensors' types, devices, shapes and strides."""
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


@functools.cache
def has_fast_bf16(device: torch.device) -> bool:
    """Tells whether the device has bf16 units. Without them, bf16 products are far slower than fp32's."""
    if device.type != "cpu":
        return True
    if platform.machine().lower() in ("x86_64", "amd64"):
        return torch.cpu._is_avx512_bf16_supported()
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()

"""Runs a kernel on stacked tensors: fused by torch.compile, or eagerly in pieces that stay in cache."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optim_factories.settings.log import logger

Kernel = Callable[..., Any]
PIECE = 1 << 18
# Below this a compiled call costs more than it saves, and Inductor would generate single-threaded code.
_LEAST_COMPILED = 1 << 15
_devices_without_compiler: set[str] = set()


def run_kernel(kernel: Kernel, tensors: list[Tensor], coefficients: dict[str, Any], use_compiler: bool) -> Any:
    """`tensors` are weights, gradient and state, each [rows, size]. A coefficient is a float or is [rows, 1]."""
    state = tensors[-1]
    rows, size = state.shape
    if use_compiler and rows * size >= _LEAST_COMPILED and state.device.type not in _devices_without_compiler:
        per_row = {name: value for name, value in coefficients.items() if isinstance(value, Tensor)}
        names = tuple(name for name in coefficients if name not in per_row)
        # In a tensor, a new rate or step is data; as a Python number it would be a new program.
        values = torch.tensor([coefficients[name] for name in names], dtype=state.dtype, device=state.device)
        variant = (tensors[0].dtype, tensors[1].dtype, state.device, rows == 1)
        try:
            return _compiled(kernel, names, variant)(tensors, values, per_row)
        except torch._dynamo.exc.BackendCompilerFailed as error:  # raised before anything has run
            _devices_without_compiler.add(state.device.type)
            cause = str(error).strip().splitlines()[0]
            logger.warning("torch.compile is not usable here (%s); running eagerly, with the same results.", cause)
    c = types.SimpleNamespace(**coefficients)
    if rows * size <= PIECE or rows > 1 or not state.is_cpu:
        return _in_state_dtype(kernel, tensors, c)
    pieces = zip(*(tensor.split(PIECE, dim=1) for tensor in tensors), strict=True)
    results = [_in_state_dtype(kernel, list(piece), c) for piece in pieces]
    return results[0] and tuple(torch.stack(sums).sum(dim=0) for sums in zip(*results, strict=True))


def _in_state_dtype(kernel: Kernel, tensors: list[Tensor], c: Any) -> Any:
    weights, grad, *state = tensors
    wide = weights.to(state[0].dtype)
    result = kernel(wide, grad.to(wide.dtype), *state, c)
    if wide.dtype != weights.dtype:
        weights.copy_(wide)
    return result


class _Coefficients:
    pass


@functools.cache
def _compiled(kernel: Kernel, names: tuple[str, ...], variant: tuple[Any, ...]) -> Kernel:
    def fused(tensors: list[Tensor], values: Tensor, per_row: dict[str, Tensor]) -> Any:
        c = _Coefficients()
        for index, name in enumerate(names):
            setattr(c, name, values[index])
        for name, value in per_row.items():
            setattr(c, name, value)
        return _in_state_dtype(kernel, tensors, c)

    # Dynamo's recompile limit is per code object, so each kernel and variant gets its own.
    code = fused.__code__.replace(co_name=f"{kernel.__name__}_{_compiled.cache_info().currsize}")
    return torch.compile(types.FunctionType(code, globals(), closure=fused.__closure__), dynamic=True)

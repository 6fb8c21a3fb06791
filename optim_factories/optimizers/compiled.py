"""Runs a kernel on stacked tensors: fused by torch.compile, or eagerly in pieces that stay in cache."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optim_factories.settings.log import logger

Kernel = Callable[..., Any]
Block = list[Tensor]
"""Weights, gradient and state, each [rows, size]."""

PIECE = 1 << 18
# Below this a compiled call costs more than it saves, and Inductor would generate single-threaded code.
_LEAST_COMPILED = 1 << 15
_devices_without_compiler: set[str] = set()


def run_kernel(kernel: Kernel, blocks: list[Block], coefficients: dict[str, Any], use_compiler: bool) -> list[Tensor]:
    """The blocks have one shape. A coefficient is a float, or like each returned sum has one number per row."""
    weights, grad, *_, state = blocks[0]
    per_row = {name: v.view(len(blocks), -1, 1).detach() for name, v in coefficients.items() if isinstance(v, Tensor)}
    shared = {name: value for name, value in coefficients.items() if name not in per_row}
    if use_compiler and state.numel() >= _LEAST_COMPILED and state.device.type not in _devices_without_compiler:
        variant = (weights.dtype, grad.dtype, state.device, len(state) == 1, len(blocks))
        values = _as_tensor(tuple(shared.values()), state.dtype, state.device)
        try:
            return _compiled(kernel, tuple(shared), variant)(blocks, values, per_row)
        except torch._dynamo.exc.BackendCompilerFailed as error:  # raised before anything has run
            _devices_without_compiler.add(state.device.type)
            cause = str(error).strip().splitlines()[0]
            logger.warning("torch.compile is not usable here (%s); running eagerly, with the same results.", cause)
    return _each_block(_in_pieces, kernel, blocks, shared, per_row)


@functools.lru_cache(maxsize=4)
def _as_tensor(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """In a tensor, a new rate or step is data; as a Python number it would be a new program."""
    return torch.tensor(values, dtype=dtype, device=device)


class _Coefficients:
    """Dynamo cannot trace SimpleNamespace."""

    def __init__(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            setattr(self, name, value)


def _each_block(
    run: Kernel, kernel: Kernel, blocks: list[Block], shared: dict[str, Any], per_row: dict[str, Tensor]
) -> list[Tensor]:
    results = []
    for index, block in enumerate(blocks):
        own = {name: value[index] for name, value in per_row.items()}
        results.append(run(kernel, block, _Coefficients(shared | own)) or ())
    return [torch.cat(sums) for sums in zip(*results, strict=True)]


def _in_pieces(kernel: Kernel, block: Block, c: Any) -> Any:
    if block[0].numel() <= PIECE or len(block[0]) > 1 or not block[0].is_cpu:
        return _in_state_dtype(kernel, block, c)
    pieces = zip(*(tensor.split(PIECE, dim=1) for tensor in block), strict=True)
    results = [_in_state_dtype(kernel, list(piece), c) for piece in pieces]
    return results[0] and tuple(torch.stack(sums).sum(dim=0) for sums in zip(*results, strict=True))


def _in_state_dtype(kernel: Kernel, block: Block, c: Any) -> Any:
    weights, grad, *state = block
    wide = weights.to(state[0].dtype)
    result = kernel(wide, grad.to(wide.dtype), *state, c)
    if wide.dtype != weights.dtype:
        weights.copy_(wide)
    return result


@functools.cache
def _compiled(kernel: Kernel, names: tuple[str, ...], variant: tuple[Any, ...]) -> Kernel:
    def fused(blocks: list[Block], values: Tensor, per_row: dict[str, Tensor]) -> list[Tensor]:
        shared = {name: values[index] for index, name in enumerate(names)}
        return _each_block(_in_state_dtype, kernel, blocks, shared, per_row)

    # Dynamo's recompile limit is per code object, so each kernel and variant gets its own.
    code = fused.__code__.replace(co_name=f"{kernel.__name__}_{_compiled.cache_info().currsize}")
    return torch.compile(types.FunctionType(code, globals(), closure=fused.__closure__), dynamic=True)

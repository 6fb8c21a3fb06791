"""Products of matrices whose result is known to be symmetric, whole or with less work."""

import contextlib
import functools
import os
from typing import Protocol

import torch
from torch import Tensor

from optim_factories.core.errors import cause_of
from optim_factories.core.log import warn_once

TILING = {"TILE": 128, "STEP": 64}
LAUNCH = {"num_warps": 8, "num_stages": 3}
_LEAST_SIZE = 4 * TILING["TILE"]
"""From here a triangle's tiles are at most 5/8 of the square's."""


class Product(Protocol):
    def __call__(
        self, left: Tensor, right: Tensor, added: Tensor | None = None, alpha: float = 1, beta: float = 0
    ) -> Tensor:
        """Returns alpha * left @ right.mT + beta * added, for stacks of one shape."""


def whole_product(
    left: Tensor, right: Tensor, added: Tensor | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    if len(left) == 1:  # torch's batched product is slower for one matrix
        a, b = left[0], right[0].T
        return (a @ b if added is None else torch.addmm(added[0], a, b, alpha=alpha, beta=beta))[None]
    return left @ right.mT if added is None else torch.baddbmm(added, left, right.mT, alpha=alpha, beta=beta)


def block_product(
    left: Tensor, right: Tensor, added: Tensor | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    """Computes three of the four quarters, and mirrors the last."""
    count, size, _ = left.shape
    out, top, bottom = left.new_empty(count, size, size), slice(size // 2), slice(size // 2, size)
    for rows, columns in ((top, slice(size)), (bottom, bottom)):
        own = None if added is None else added[:, rows, columns]
        out[:, rows, columns] = whole_product(left[:, rows], right[:, columns], own, alpha, beta)
    out[:, bottom, top] = out[:, top, bottom].mT
    return out


def triangle_product(
    left: Tensor, right: Tensor, added: Tensor | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    from optim_factories.optimizers.symmetric_kernel import symmetric_product

    count, size, depth = left.shape
    by_columns = left is right and not left.is_contiguous() and left.mT.is_contiguous()
    if not by_columns:
        left, right = left.contiguous(), right.contiguous()
    out, tiles = left.new_empty(count, size, size), -(-size // TILING["TILE"])
    tensors = left, right, out if added is None else added.contiguous(), out
    with torch.cuda.device(left.device) if left.is_cuda else contextlib.nullcontext():
        launch = symmetric_product[(count * tiles * (tiles + 1) // 2,)]
        launch(*tensors, float(alpha), float(beta), size, depth, added is not None, by_columns, **TILING, **LAUNCH)
    return out


def product_for(matrices: Tensor, dtype: torch.dtype, triangles: bool, blocks: bool) -> Product:
    """Chooses by shape and card alone, never by timing, so that replicas and resumed runs agree."""
    size, depth = sorted(matrices.shape[-2:])
    if size < _LEAST_SIZE:
        return whole_product
    if triangles and size * depth < 2**31 and runs_on(matrices.device, dtype):  # its offsets in a matrix have 32 bits
        return triangle_product
    # In bf16 the copies cost more than the quarter saves.
    return block_product if blocks and matrices.is_cpu and dtype != torch.bfloat16 else whole_product


def runs_on(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type == "cuda":
        is_covered = torch.cuda.get_device_capability(device) >= (8, 0) and dtype.itemsize == 2
    else:  # the interpreter has no bf16
        is_covered = os.environ.get("TRITON_INTERPRET") == "1" and dtype != torch.bfloat16
    return is_covered and _is_right(device, dtype)


@functools.cache
def _is_right(device: torch.device, dtype: torch.dtype) -> bool:
    """Compares each form of the kernel with torch, on matrices whose last tiles are not full."""
    x = torch.randn(2, 144, 208, generator=torch.Generator().manual_seed(0), device="cpu").div(16).to(device, dtype)
    by_columns, gram = x.mT.contiguous().mT, whole_product(x, x)
    try:
        for arguments in ((x, x), (by_columns, by_columns), (gram, gram, gram, 2.0, -0.5)):
            ours, torchs = triangle_product(*arguments), whole_product(*arguments)
            if not torch.allclose(ours, torchs, rtol=0.02, atol=0.02):
                raise ArithmeticError("a test product differs from torch's")
    except Exception as error:  # Triton is missing, or its compiler or driver fails in any of many ways
        warn_once(f"Triton's symmetric product is not usable on {device} ({cause_of(error)}); using torch's.")
        return False
    return True

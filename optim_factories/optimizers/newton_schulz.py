"""The Newton-Schulz iteration, which moves each singular value of a matrix towards 1."""

from collections.abc import Sequence
from typing import Annotated, List, Union

import torch
from torch import Tensor

from optim_factories.core.checks import choice, number, sequence

Step = tuple[float, ...]
"""The a, b and c of one step, which maps each singular value s to a*s + b*s^3 + c*s^5."""

_TORCHS = (3.4445, -4.7750, 2.0315)
# Amsel et al. (2025), arXiv 2505.16932. Each step takes s / 1.05, so that rounding cannot push s out of its range.
_POLAR_EXPRESS = [
    (a / 1.05, b / 1.05**3, c / 1.05**5)
    for a, b, c in (
        (8.287212, -23.595887, 17.300387),
        (4.107059, -2.947850, 0.544843),
        (3.948691, -2.908902, 0.551819),
        (3.318420, -2.488488, 0.510049),
        (2.300652, -1.668904, 0.418807),
    )
]


def _coefficients(value: object) -> object:
    if isinstance(value, str):
        return choice("polar_express")(value)
    triple = sequence(number("three finite numbers", lambda _: True), str(list(_TORCHS)))(value)
    if len(triple) != 3:
        raise ValueError(f"use three numbers, such as {list(_TORCHS)}, or 'polar_express'")
    return triple


NewtonSchulzCoefficients = Annotated[Union[List[float], str], _coefficients]


def steps_of(coefficients: Sequence[float] | str | None, count: int) -> list[Step]:
    """Lists the coefficients of each step. The last that is known repeats."""
    known = _POLAR_EXPRESS if isinstance(coefficients, str) else [tuple(coefficients or _TORCHS)]
    return [known[min(index, len(known) - 1)] for index in range(count)]


def orthogonalize(matrices: Tensor, steps: Sequence[Step]) -> Tensor:
    """Maps a (count, rows, columns) stack to its nearly orthogonal factors, whatever its scale."""
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    x = normalized(matrices.mT if is_tall else matrices)
    for a, b, c in steps:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if is_tall else x


def normalized(matrices: Tensor) -> Tensor:
    """Returns each matrix over its norm. A matrix of zeros stays one."""
    # A power of two goes first. It rounds nothing, and keeps the squares from vanishing or overflowing.
    largest = torch.maximum(matrices.amax((-2, -1), keepdim=True), -matrices.amin((-2, -1), keepdim=True))
    largest = largest.clamp(min=torch.finfo(matrices.dtype).tiny)
    x = matrices / (largest / (2 * torch.frexp(largest).mantissa))
    return x.div_(torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=1))

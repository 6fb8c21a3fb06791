"""A list of tensors with a tensor's arithmetic, so that one rule runs on either."""

from typing import Any

import torch
from torch import Tensor

from optim_factories.optimizers.shards import square_sums


def _operand(value: Any) -> Any:
    return value.tensors if isinstance(value, TensorList) else value


class TensorList:
    """Each operation is one `torch._foreach_*` call. An operand is a number, a number per tensor, or a TensorList."""

    def __init__(self, tensors: Any) -> None:
        self.tensors: list[Tensor] = list(tensors)

    def __add__(self, other: Any) -> "TensorList":
        return TensorList(torch._foreach_add(self.tensors, _operand(other)))

    def __sub__(self, other: Any) -> "TensorList":
        return TensorList(torch._foreach_sub(self.tensors, _operand(other)))

    def __mul__(self, other: Any) -> "TensorList":
        return TensorList(torch._foreach_mul(self.tensors, _operand(other)))

    def __truediv__(self, other: Any) -> "TensorList":
        return TensorList(torch._foreach_div(self.tensors, _operand(other)))

    def sqrt(self) -> "TensorList":
        return TensorList(torch._foreach_sqrt(self.tensors))

    def sign(self) -> "TensorList":
        return TensorList(torch._foreach_sign(self.tensors))

    def add_(self, other: Any) -> "TensorList":
        torch._foreach_add_(self.tensors, _operand(other))
        return self

    def sub_(self, other: Any) -> "TensorList":
        torch._foreach_sub_(self.tensors, _operand(other))
        return self

    def mul_(self, other: Any) -> "TensorList":
        torch._foreach_mul_(self.tensors, _operand(other))
        return self

    def copy_(self, other: "TensorList") -> "TensorList":
        torch._foreach_copy_(self.tensors, other.tensors)
        return self


def square_sum(values: Tensor | TensorList) -> Tensor:
    """One sum of squares per parameter: per tensor of a list, or per row of a stack."""
    return square_sums(values.tensors) if isinstance(values, TensorList) else (values * values).sum(dim=1)

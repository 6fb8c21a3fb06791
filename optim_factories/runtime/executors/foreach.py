"""Runs a program on lists of tensors, with one `torch._foreach_*` call per operation."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from optim_factories.core.update import Pass, gradient_squares
from optim_factories.runtime.batch import Batch, current_weights
from optim_factories.runtime.executors.base import PassExecutor
from optim_factories.runtime.norms import scaled_square_sums
from optim_factories.runtime.program import GRAD, WEIGHTS, bind, operation_name

_FOREACH = frozenset(
    [
        "abs",
        "add",
        "div",
        "exp",
        "lerp",
        "log",
        "maximum",
        "minimum",
        "mul",
        "neg",
        "pow",
        "reciprocal",
        "rsqrt",
        "sign",
        "sqrt",
        "sub",
    ]
)


class _OnLists(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        if node.op in ("placeholder", "output"):
            return super().run_node(node)
        name, (args, kwargs) = operation_name(node), self.fetch_args_kwargs_from_env(node)
        if name in ("add", "mul") and not isinstance(args[0], list):
            args = args[::-1]
        if name in _FOREACH and isinstance(args[0], list) and not kwargs:
            return getattr(torch, f"_foreach_{name}")(*args) if args[0] else []
        count = len(next(each for each in (*args, *kwargs.values()) if isinstance(each, list)))
        return [self._on_one(node, index, args, kwargs) for index in range(count)]

    def _on_one(self, node: fx.Node, index: int, args: Sequence[object], kwargs: dict[str, object]) -> Tensor:
        def own(value: object) -> Any:
            return value[index] if isinstance(value, list) else value

        return getattr(self, node.op)(node.target, tuple(map(own, args)), {k: own(v) for k, v in kwargs.items()})

    def fetch_args_kwargs_from_env(self, n: fx.Node) -> tuple[tuple, dict]:
        args, kwargs = super().fetch_args_kwargs_from_env(n)
        if n.op == "output":
            return args, kwargs
        return tuple(map(_as_list, args)), {key: _as_list(value) for key, value in kwargs.items()}


def _as_list(value: object) -> object:
    return list(value) if isinstance(value, tuple) else value


class Foreach(PassExecutor):
    description = "foreach operations"

    def run(self, batch: Batch, request: Pass, scale: Tensor | None) -> list[Tensor]:
        dtype = batch.dtype
        if request.kernel is gradient_squares:
            return [scaled_square_sums(batch.grads, scale, dtype)]
        program, factors, scalars = bind(request, len(batch.buffers))
        zero = torch.zeros((), dtype=dtype, device=batch.device)
        sums = [[zero] * len(batch.params) for _ in range(program.terms)]
        for indices in batch.buckets():
            bucket = batch.pick(indices)
            columns = [bucket.weights, bucket.grads, *bucket.buffers.values()]
            inputs = list(columns)
            if WEIGHTS in program.reads:
                pairs = itertools.zip_longest(bucket.weights, bucket.masters)
                inputs[WEIGHTS] = [current_weights(weight, master, dtype) for weight, master in pairs]
            if GRAD in program.reads:
                grads = [grad.to(dtype) for grad in bucket.grads]
                inputs[GRAD] = grads if scale is None else list(torch._foreach_mul(grads, scale.to(dtype)))
            own = ([factor[index] for index in indices] for factor in factors)
            results = _OnLists(program.device).run(*inputs, *own, *scalars)
            for total, term in zip(sums, results[len(program.writes) :], strict=True):
                for index, values in zip(indices, term, strict=True):
                    total[index] = values.sum()
            for column, result in zip(program.writes, results, strict=False):
                torch._foreach_copy_(columns[column], result)
                if column == WEIGHTS and bucket.masters:
                    torch._foreach_copy_(bucket.masters, result)
        return [torch.stack(total) for total in sums]

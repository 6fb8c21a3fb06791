"""Traces a kernel once into a graph, which every executor then runs in its own way."""

import functools
import types
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor, fx

from optim_factories.core.errors import refusal
from optim_factories.core.update import Kernel, Pass
from optim_factories.runtime.batch import current_weights

WEIGHTS, GRAD, STATE = 0, 1, 2
"""The columns that a program reads and writes. There is one for each state tensor, from STATE on."""


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    host: Callable[..., tuple[float, ...]]
    """Works out, in float64, whatever depends only on the coefficients that are numbers, such as 1 - beta."""
    device: fx.GraphModule
    """From the columns, the per-tensor coefficients and the host's results, to the written columns and the terms."""
    columns: int
    factors: int
    reads: frozenset[int]
    writes: tuple[int, ...]
    terms: int


class Bound(NamedTuple):
    program: Program
    factors: list[Tensor]
    """The coefficients that have a value per tensor."""
    scalars: tuple[float, ...]


def bind(request: Pass, state_count: int) -> Bound:
    switches, factors, numbers = {}, {}, {}
    for name, value in request.coefficients.items():
        if isinstance(value, bool):
            switches[name] = value
        elif isinstance(value, Tensor):
            factors[name] = value
        else:
            numbers[name] = float(value)
    program = _trace(request.kernel, state_count, tuple(switches.items()), tuple(factors), tuple(numbers))
    return Bound(program, list(factors.values()), program.host(*numbers.values()))


def as_inputs(
    columns: list[Tensor | None], master: Tensor | None, scale: Tensor | None, dtype: torch.dtype
) -> list[Tensor | None]:
    """The columns as a kernel sees them: current weights and a clipped gradient, in `dtype`. None is not read."""
    inputs = list(columns)
    if (weights := columns[WEIGHTS]) is not None:
        inputs[WEIGHTS] = current_weights(weights, master, dtype)
    if (grads := columns[GRAD]) is not None:
        inputs[GRAD] = grads.to(dtype) if scale is None else grads.to(dtype) * scale
    return inputs


def operation_name(node: fx.Node) -> str:
    """The same for `a / b`, `torch.div(a, b)` and `a.div(b)`."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    return {"truediv": "div", "and_": "and", "or_": "or"}.get(name, name)


@functools.lru_cache(maxsize=256)
def _trace(
    kernel: Kernel, state_count: int, switches: tuple, factors: tuple[str, ...], numbers: tuple[str, ...]
) -> Program:
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)
    inputs = [graph.placeholder(f"x{index}") for index in range(STATE + state_count + len(factors) + len(numbers))]
    p, g, *rest = (fx.Proxy(node, tracer) for node in inputs)
    coefficients = types.SimpleNamespace(
        **dict(switches), **dict(zip(factors + numbers, rest[state_count:], strict=True))
    )
    try:
        new_p, new_state, terms = cast(Callable, kernel)(p, g, tuple(rest[:state_count]), coefficients)
        results = dict(zip((WEIGHTS, *range(STATE, STATE + state_count)), (new_p, *new_state), strict=True))
        changed = {column: value.node for column, value in results.items() if value.node is not inputs[column]}
        outputs = [*changed.values(), *(term.node for term in terms)]
    except (fx.proxy.TraceError, AttributeError, TypeError, ValueError, IndexError) as error:
        remedy = (
            f"return (weights, {state_count} state tensors, terms), use torch's functions, and branch only on bools"
        )
        raise refusal("kernel", kernel.__qualname__, f"{error}; {remedy}") from error
    for node in graph.nodes:
        if node.op != "placeholder" and (operation_name(node).endswith("_") or "out" in node.kwargs):
            raise refusal("kernel", kernel.__qualname__, f"{operation_name(node)} works in place; return new values")

    # A value that moves to another column has to be copied before its own column is overwritten.
    overwritten = [inputs[column] for column in changed]
    outputs = [graph.call_function(torch.clone, (node,)) if node in overwritten else node for node in outputs]
    first_number = len(inputs) - len(numbers)
    on_host = dict.fromkeys(inputs[first_number:])
    for node in graph.nodes:
        if node.op != "placeholder" and all(each in on_host for each in node.all_input_nodes):
            on_host[node] = None
    scalars = [node for node in on_host if any(user not in on_host for user in node.users)]
    device = _part(graph, [*inputs[:first_number], *scalars], outputs)
    used = [bool(node.users) for node in device.graph.nodes][: STATE + state_count]
    return Program(
        name=kernel.__name__.strip("<>"),
        host=_part(graph, inputs[first_number:], scalars).forward,
        device=device,
        columns=STATE + state_count,
        factors=len(factors),
        reads=frozenset(column for column, is_used in enumerate(used) if is_used),
        writes=tuple(changed),
        terms=len(terms),
    )


def _part(graph: fx.Graph, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> fx.GraphModule:
    part = fx.Graph()
    copies = {node: part.placeholder(f"x{index}") for index, node in enumerate(inputs)}
    for node in graph.nodes:
        if node not in copies and node.op != "placeholder" and all(each in copies for each in node.all_input_nodes):
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output(tuple(copies[node] for node in outputs))
    part.eliminate_dead_code()
    return fx.GraphModule({}, part)

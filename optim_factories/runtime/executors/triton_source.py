"""Writes a program's graph as a Triton function."""

import functools
import hashlib
import linecache
from typing import Any

from torch import fx

from optim_factories.runtime.program import GRAD, STATE, WEIGHTS, Program, operation_name

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_TEMPLATES = {
    **{name: f"{{0}} {sign} {{1}}" for name, sign in (_INFIX | _COMPARISONS).items()},
    **{name: f"tl.{name}({{0}})" for name in ("abs", "exp", "log")},
    "neg": "-{0}",
    "clone": "{0}",
    "square": "{0} * {0}",
    "reciprocal": "1.0 / {0}",
    "sqrt": "tl.sqrt_rn({0})",
    "rsqrt": "1.0 / tl.sqrt_rn({0})",
    "sign": "tl.where({0} > 0, 1.0, tl.where({0} < 0, -1.0, 0.0))",
    "where": "tl.where({0}, {1}, {2})",
    "lerp": "{0} + {2} * ({1} - {0})",
    # As in torch, a NaN on either side is the result.
    "maximum": "tl.where(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "tl.where(({0} < {1}) | ({0} != {0}), {0}, {1})",
}


@functools.cache
def rule_of(program: Program) -> Any:
    """Raises NotImplementedError for an operation that has no Triton form here."""
    import triton
    import triton.language as tl

    source = _source(program)
    # Triton reads a function's source text, so it needs a place in Python's cache of source files.
    filename = f"<{program.name} {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    scope = {"__name__": __name__, "tl": tl}
    exec(compile(source, filename, "exec"), scope)
    return triton.jit(scope["rule"])


def _source(program: Program) -> str:
    *nodes, output = program.device.graph.nodes
    names: dict[fx.Node, str] = {node: f"v{index}" for index, node in enumerate(nodes)}
    first_scalar = program.columns + program.factors
    lines = []
    for index, node in enumerate(nodes):
        if node.op != "placeholder":
            value = _expression(node, names)
        elif index < program.columns:
            value = {WEIGHTS: "p", GRAD: "g"}.get(index, f"state[{index - STATE}]")
        elif index < first_scalar:
            value = f"tl.load(factors + {index - program.columns})"
        else:
            value = f"scalars[{index - first_scalar}]"
        lines.append(f"{names[node]} = {value}")
    results = [names[node] for node in output.args[0]]
    columns = {column: f"v{column}" for column in range(program.columns)} | dict(
        zip(program.writes, results, strict=False)
    )
    state = "".join(f"{columns[column]}, " for column in range(STATE, program.columns))
    terms = "".join(f"{term}, " for term in results[len(program.writes) :])
    lines.append(f"return {columns[WEIGHTS]}, ({state}), ({terms})")
    return "def rule(p, g, state, factors, scalars):\n" + "".join(f"    {line}\n" for line in lines)


def _expression(node: fx.Node, names: dict[fx.Node, str]) -> str:
    def shown(value: Any) -> str:
        return names[value] if isinstance(value, fx.Node) else f"({float(value)!r})"

    name, args, keywords = operation_name(node), node.args, dict(node.kwargs)
    if name == "clamp":
        result, limits = shown(args[0]), dict(zip(("min", "max"), args[1:], strict=False)) | keywords
        for side, operation in (("min", "maximum"), ("max", "minimum")):
            if limits.get(side) is not None:
                result = _TEMPLATES[operation].format(result, shown(limits[side]))
        return result
    if name == "pow" and args[1] in (2, 0.5):
        name = "square" if args[1] == 2 else "sqrt"
    if name not in _TEMPLATES or keywords:
        raise NotImplementedError(f"`{name}`{' with keywords' * bool(keywords)} has no Triton form here")
    return _TEMPLATES[name].format(*map(shown, args))

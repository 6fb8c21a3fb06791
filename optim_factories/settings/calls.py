"""Reads a config, a partial or a built object as a target and its arguments, without building anything."""

import functools
import inspect
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Call:
    module: str
    name: str
    arguments: dict[str, Any]
    """With the target's defaults filled in."""

    @property
    def ours(self) -> bool:
        return self.module.startswith("optim_factories.")


def read_call(source: Any) -> Call:
    if hasattr(source, "__fn_or_cls__"):
        return _with_defaults(source.__fn_or_cls__, source.__arguments__)
    if isinstance(source, functools.partial):
        inner = read_call(source.func)
        return Call(inner.module, inner.name, inner.arguments | source.keywords)
    if inspect.isroutine(source) or inspect.isclass(source):
        return _with_defaults(source, {})
    if isinstance(call := getattr(source, "as_call", None), Call):
        return call
    return Call(type(source).__module__, type(source).__name__, dict(getattr(source, "__dict__", {})))


def _with_defaults(target: Any, given: dict[str, Any]) -> Call:
    try:
        parameters = list(inspect.signature(target).parameters.values())
    except ValueError:  # built-ins have no signature
        parameters = []
    defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
    return Call(target.__module__ or "", getattr(target, "__name__", type(target).__name__), defaults | dict(given))

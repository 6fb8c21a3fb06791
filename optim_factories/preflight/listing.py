"""Every factory, what it is and where it runs, as rows for `list` and for the docs' tables."""

import inspect

from optim_factories.factories.plugins import load_plugins
from optim_factories.factories.registry import FACTORIES

_KINDS = ("optimizer", "schedule", "NeMo's name", "preset", "part", "executor")


def factory_rows() -> dict[str, list[tuple[str, str, str]]]:
    """(name, what it is, where it runs), by kind."""
    load_plugins()
    rows: dict[str, list[tuple[str, str, str]]] = {kind: [] for kind in _KINDS}
    for name, (kind, where, factory) in FACTORIES.items():
        rows[kind].append((name, (inspect.getdoc(factory) or "").partition("\n")[0].rstrip("."), where))
    return rows | {"plugin": [("check_optim", "run.plugins=check_optim: the check at submission", "any executor")]}

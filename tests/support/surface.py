"""The package's public signatures and command-line flags, as plain data."""

import inspect
import pkgutil

import typer

from optim_factories.cli import app


def _default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return getattr(parameter.default, "__name__", None) or repr(parameter.default)


def signature(name):
    """Of `of.adamw` or `targets.optimizers.adamw`: each argument's name, kind and default, in order."""
    function = pkgutil.resolve_name(f"optim_factories.{name.removeprefix('of.')}")
    parameters = inspect.signature(function).parameters.values()
    return [f"{p.name} {p.kind.name.lower()} {_default(p)}" for p in parameters]


def flags():
    """By subcommand of `optim-factories`."""
    commands = typer.main.get_command(app).commands
    return {
        name: sorted(f"{flag} {parameter.default!r}" for parameter in command.params for flag in parameter.opts)
        for name, command in commands.items()
    }

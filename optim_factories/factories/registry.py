"""Turns a function into a factory that checks its arguments and is found by name on the `nemo` command line."""

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

import nemo_run as run
from nemo_run.config import get_type_namespace

from optim_factories.factories.compose import SharedOptions
from optim_factories.schedules.plan import check_floor, needs_length, plan_curve
from optim_factories.settings.catalogue import Path
from optim_factories.settings.errors import OptimConfigError, Report
from optim_factories.settings.fields import FIELDS, Check, check_fields
from optim_factories.settings.resolve import resolve
from optim_factories.settings.schedule import ScheduleSettings, resolve_schedule
from optim_factories.targets import modules
from optim_factories.targets.types import Optim, Schedule

Arguments = ParamSpec("Arguments")
Factory = TypeVar("Factory", bound=Callable[..., Any])

# NeMo-Run looks factories up by a parameter's exact type. Naming NeMo's types saves importing them.
_NEMO = "nemo.lightning.pytorch.optim"
OPTIM_NAMESPACES = (get_type_namespace(Optim), f"{_NEMO}.base.OptimizerModule")
SCHEDULE_NAMESPACES = (get_type_namespace(Schedule), f"{_NEMO}.base.LRSchedulerModule")
_PATH_NAMESPACES = {
    "pytorch": f"{_NEMO}.pytorch.PytorchOptimizerModule",
    "megatron": f"{_NEMO}.megatron.MegatronOptimizerModule",
}
_ROOTS: dict[Path, Callable] = {
    "pytorch": modules.pytorch_optimizer_module,
    "megatron": modules.megatron_optimizer_module,
}
_gathering: ContextVar[Report | None] = ContextVar("gathering", default=None)


@contextlib.contextmanager
def gathering_problems(report: Report) -> Iterator[None]:
    """Factories report a bad argument, use its default and leave the other checks to a later `validate`."""
    token = _gathering.set(report)
    try:
        yield
    finally:
        _gathering.reset(token)


def register(
    function: Factory,
    signature: inspect.Signature,
    namespaces: tuple[str, ...],
    check_config: Callable[[Any, Report], None] | None,
    checks: Mapping[str, Check] = FIELDS,
) -> Factory:
    @functools.wraps(function)
    def factory(*args: Any, **kwargs: Any) -> Any:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{function.__name__}(): {error}") from None
        gathering = _gathering.get()
        report = gathering or Report()
        checked = check_fields(given, "", report, checks)
        try:
            if gathering is None:
                report.raise_problems()
            config = function(**{k: v if isinstance(v, (int, float)) else given[k] for k, v in checked.items()})
            if gathering is None and check_config:
                check_config(config, report)
                report.raise_problems()
        except OptimConfigError as error:
            _show_if_swallowed(function.__name__, error)
            raise
        return config

    factory.__signature__ = signature.replace(return_annotation=run.Config[Any])  # type: ignore[attr-defined]
    registered = [run.cli.factory(factory, namespace=namespace) for namespace in namespaces]
    return registered[0]


def _show_if_swallowed(name: str, error: OptimConfigError) -> None:
    """NeMo-Run's parser discards a factory's exception, so the cause has to be printed on the way."""
    if any(frame.f_globals.get("__name__") == "nemo_run.cli.cli_parser" for frame, _ in traceback.walk_stack(None)):
        print(f"OptimConfigError in {name}: {error}", file=sys.stderr)
        print("(NeMo-Run reports this below as a parse error.)", file=sys.stderr)


def optimizer_factory(*paths: Path, **shared_defaults: Any) -> Callable[[Factory], Factory]:
    """Register an optimizer factory. The parser needs every argument spelled out, so `**shared` is expanded."""

    def decorate(function: Factory) -> Factory:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        if len(parameters) < len(signature.parameters):
            root = {**inspect.signature(_ROOTS["pytorch"]).parameters, **inspect.signature(_ROOTS[paths[0]]).parameters}
            parameters += [
                root[name].replace(kind=root[name].KEYWORD_ONLY, default=shared_defaults.get(name, root[name].default))
                for name in SharedOptions.__annotations__
            ]
        namespaces = (*OPTIM_NAMESPACES, *(_PATH_NAMESPACES[path] for path in paths))
        return register(function, signature.replace(parameters=parameters), namespaces, _check_optimizer)

    return decorate


def config_factory(
    target: Callable[Arguments, Any],
    namespaces: tuple[str, ...],
    check_config: Callable[[Any, Report], None] | None = None,
    checks: Mapping[str, Check] = FIELDS,
) -> Callable[Arguments, run.Config]:
    """The factory that takes exactly its target's arguments."""

    @functools.wraps(target)
    def configure(*args: Arguments.args, **kwargs: Arguments.kwargs) -> run.Config:
        return run.Config(target, *args, bind_args=False, **kwargs)

    return register(configure, inspect.signature(target), namespaces, check_config, checks)


def _check_optimizer(config: Any, report: Report) -> None:
    settings = resolve(config, report)
    if not report.problems and settings.schedule.foreign is None:
        check_floor(settings.schedule, settings.optimizer.lr, report)
        _check_own_length(settings.schedule, report)


def check_schedule(config: Any, report: Report) -> None:
    settings = resolve_schedule(config, report)
    if not report.problems:
        _check_own_length(settings, report)


def _check_own_length(settings: ScheduleSettings, report: Report) -> None:
    # Lists are set by a dotted override after the call, so their absence is no error yet.
    awaits_list = settings.name in ("multistep", "phases") and not {"milestones", "phases"} & settings.options.keys()
    if not (needs_length(settings) or awaits_list):
        plan_curve(settings, sys.float_info.max, None, report)

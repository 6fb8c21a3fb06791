"""Configs in a plain PyTorch loop, with no NeMo or Lightning import."""

import copy
import warnings
from dataclasses import replace
from typing import Any

import fiddle as fdl
import torch

from optim_factories.compat.versions import check_age
from optim_factories.schedules.curves import Curve, Held
from optim_factories.schedules.plan import plan_curve
from optim_factories.settings.catalogue import WRONG_PATH
from optim_factories.settings.errors import Report, refusal
from optim_factories.settings.fields import check_fields
from optim_factories.settings.resolve import Settings, resolve


def build(config: Any, model: torch.nn.Module, max_steps: int | None = None) -> tuple[Any, Any]:
    """The optimizer and its scheduler. Call `scheduler.step()` after every `optimizer.step()`.

    `max_steps` is the run's number of updates. It is needed if the schedule depends on a length and has none.
    """
    from optim_factories.optimizers.assemble import assemble_optimizer
    from optim_factories.optimizers.scheduler import ScheduledLR

    report = Report()
    check_age("torch", report)
    settings = with_built_conditions(resolve(config, report))
    if settings.path == "megatron":
        raise refusal("optim", settings.optimizer.name, WRONG_PATH["megatron"])
    curve = _curve_per_update(settings, max_steps, report)
    settings = replace(settings, optimizer=replace(settings.optimizer, foreign=built(settings.optimizer.foreign)))
    optimizer = assemble_optimizer(model, settings, report)
    return optimizer, ScheduledLR(optimizer, curve)


def learning_rates(config: Any, max_steps: int | None = None) -> list[float]:
    """The rates of updates 0 to max_steps - 1, for a group with no multiplier. The default is the schedule's length."""
    report = Report()
    settings = resolve(config, report)
    curve = _curve_per_update(settings, max_steps, report)
    steps = checked_length(max_steps, report) or settings.schedule.options.get("max_steps")
    if steps is None:
        raise refusal("max_steps", None, "say how many updates to list")
    report.conclude()
    return [curve(step) for step in range(steps)]


def built(value: Any) -> Any:
    """The object, whether it is given as a config or as itself."""
    return fdl.build(value) if isinstance(value, fdl.Buildable) else value


def checked_length(max_steps: Any, report: Report) -> int | None:
    return check_fields({"max_steps": max_steps}, "", report).get("max_steps")


def with_built_conditions(settings: Settings) -> Settings:
    """A config may hold the user's conditions as configs of their own."""
    groups = settings.groups
    conditions = {name: built(getattr(groups, name)) for name in ("no_weight_decay_cond", "scale_lr_cond")}
    return replace(settings, groups=replace(groups, **conditions))


def _curve_per_update(settings: Settings, max_steps: Any, report: Report) -> Curve:
    if settings.schedule.interval == "epoch":
        remedy = "only a Lightning Trainer knows the epochs; use 'step', and step the scheduler once per epoch"
        report.error("lr_scheduler.interval", "epoch", remedy)
    run_steps = checked_length(max_steps, report)
    report.raise_problems()
    curve = curve_of(settings, run_steps, report)
    report.raise_problems()
    assert curve is not None
    return curve


def curve_of(settings: Settings, run_steps: int | None, report: Report) -> Curve | None:
    """The rate by update, for our schedules and NeMo's, with `frequency` taken into account."""
    schedule, frequency = settings.schedule, settings.schedule.frequency
    if schedule.foreign is None:
        curve = plan_curve(schedule, settings.optimizer.lr, run_steps and max(1, run_steps // frequency), report)
    else:
        curve = _nemo_curve(settings, run_steps, report)
    if curve is None or frequency == 1:
        return curve
    key_steps = {step * frequency: note for step, note in curve.key_steps.items()}
    return replace(curve, rate=Held(curve.rate, frequency), key_steps=key_steps)


def _nemo_curve(settings: Settings, run_steps: int | None, report: Report) -> Curve | None:
    """Asks NeMo's real scheduler, which is a function of the step, so the answer has its quirks too."""
    schedule, peak = settings.schedule, settings.optimizer.lr
    if not schedule.name.startswith("nemo."):
        report.error(
            "lr_scheduler", schedule.name, "only this package's schedules and NeMo's are known outside a Trainer"
        )
        return None
    module = copy.copy(built(schedule.foreign))
    if settings.path == "megatron" and run_steps:
        module.max_steps = run_steps  # as MegatronStrategy does
    elif run_steps and module.max_steps < run_steps:
        report.warn(
            f"NeMo's scheduler ends at its own max_steps={module.max_steps}, and the run has {run_steps} steps: only "
            "MegatronStrategy gives it the run's length. Set lr_scheduler.max_steps, or use one of our schedules."
        )

    def rate(step: int) -> float:
        scheduler.last_epoch = step
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # get_lr objects to being called outside step
            return float(scheduler.get_lr()[0])

    warmup = getattr(module, "warmup_steps", None) or 0
    try:
        scheduler = module.scheduler(None, torch.optim.SGD([torch.zeros(1)], lr=peak))["lr_scheduler"]["scheduler"]
        rate(warmup + 1)
    except (ValueError, AssertionError, ZeroDivisionError) as error:
        report.error("lr_scheduler", dict(schedule.options), f"NeMo's scheduler fails with a peak of {peak:g}: {error}")
        return None
    facts = {"name": schedule.name, **schedule.options, "max_steps": module.max_steps}
    return Curve(rate, peak, facts, {warmup: "warm-up ends"} if warmup else {})

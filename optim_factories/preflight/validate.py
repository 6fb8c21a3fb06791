"""Every check that needs no model, on an optimizer config or a whole recipe."""

from dataclasses import dataclass
from typing import Literal

from optim_factories.compat import versions
from optim_factories.core.calls import read_call
from optim_factories.core.checks import check_length
from optim_factories.core.curve import Curve, needs_length
from optim_factories.core.errors import Report
from optim_factories.core.megatron import check_against_plugin
from optim_factories.core.resolve import Settings, resolve, wrong_path
from optim_factories.core.settings import warn_of_unset_warmup
from optim_factories.preflight.recipe import Run, read_run
from optim_factories.runtime.assemble import curve_of

Workers = Literal["here", "container", "unknown"]
"""Whose libraries the workers will use."""
_LONGER_THAN_ANY_RUN = 10**15


@dataclass(frozen=True)
class Inspection:
    run: Run
    settings: Settings
    steps: int | None
    curve: Curve | None


def validate(config: object, max_steps: int | None = None) -> list[str]:
    """Raise OptimConfigError with every problem of a config or recipe, ours or NeMo's. Logs and returns warnings."""
    report = Report()
    inspect_config(config, max_steps, report)
    report.conclude()
    return report.warnings


def inspect_config(config: object, max_steps: int | None, report: Report, workers: Workers = "unknown") -> Inspection:
    run = read_run(config, report)
    settings = resolve(run.optim, report)
    steps = check_length(max_steps, report) or run.max_steps
    _check_against_trainer(settings, run, report)
    if workers != "container":
        _check_installed(settings, run, workers, report)
    if settings.path == "megatron":
        warn_of_unset_warmup(settings.schedule, report)
    return Inspection(run, settings, steps, _checked_curve(settings, steps, run.endless, report))


def _check_installed(settings: Settings, run: Run, workers: Workers, report: Report) -> None:
    found, megatron = report if workers == "here" else Report(), settings.path == "megatron"
    if megatron or run.megatron_strategy is not None:  # a bare config may be meant for a plain loop
        versions.check_for_nemo(found, megatron=megatron)
    if megatron and not read_call(run.optim).ours:
        versions.check_for_nemos_own_megatron_module(found)
    for problem in () if workers == "here" else found.problems:
        report.warn(f"A worker with this machine's libraries would stop: {problem}")
    if settings.optimizer.backend == "te" and not versions.release_of("transformer-engine"):
        outcome = "fall back to torch" if settings.optimizer.options.get("fallback") else "fail"
        report.warn(f"Transformer Engine is not installed here. A worker that lacks it too will {outcome}.")


def _checked_curve(settings: Settings, steps: int | None, endless: bool, report: Report) -> Curve | None:
    schedule = settings.schedule
    if not (schedule.shape or schedule.foreign) or "lr" not in settings.optimizer.options:
        return None
    if schedule.foreign is not None and not schedule.name.startswith("nemo."):
        report.warn(f"{schedule.name} is not checked: only this package's schedules and NeMo's are.")
        return None
    if schedule.interval == "epoch":
        steps = None  # the number of epochs depends on the data
    needed = (
        needs_length(schedule.shape, settings.groups.ramps_decay) if schedule.shape else settings.path == "megatron"
    )
    if steps is None and not endless and needed:
        # The trainer will supply the length. Until then, find the mistakes that no length would cure.
        whatever_the_length = Report()
        curve_of(settings, _LONGER_THAN_ANY_RUN, whatever_the_length)
        report.problems += whatever_the_length.problems
        return None
    return curve_of(settings, steps, report)


def _check_against_trainer(settings: Settings, run: Run, report: Report) -> None:
    megatron, options = settings.path == "megatron", settings.optimizer.options
    if run.megatron_strategy not in (None, megatron):
        report.error("optim", settings.optimizer.name, wrong_path(settings.path))
    if megatron and run.megatron_plugin:
        check_against_plugin(options, run.megatron_plugin, report)
    if megatron and run.gradient_clip_val:
        report.error("trainer.gradient_clip_val", run.gradient_clip_val, "Megatron clips by optim.config.clip_grad")
    elif run.gradient_clip_val and settings.clip_grad:
        report.warn("Both trainer.gradient_clip_val and optim.clip_grad are set; the smaller one decides.")
    if run.precision in ("bf16-true", "16-true") and options.get("master_weights") is False:
        report.warn(f"With precision {run.precision}, small updates round away; set optimizer_fn.master_weights=True.")

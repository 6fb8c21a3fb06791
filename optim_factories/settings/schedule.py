"""Checked settings of one schedule, with every length in tokens turned into steps."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any

from optim_factories.settings.calls import read_call
from optim_factories.settings.catalogue import SCHEDULES
from optim_factories.settings.errors import Report
from optim_factories.settings.fields import check_fields
from optim_factories.settings.records import resolve_records

PREFIX = "lr_scheduler."
_STEPS_FOR_TOKENS = {
    "warmup_tokens": "warmup_steps",
    "max_tokens": "max_steps",
    "constant_tokens": "constant_steps",
    "decay_tokens": "decay_steps",
    "cycle_tokens": "cycle_steps",
    "milestone_tokens": "milestones",
}
_ALTERNATIVES = [
    ("warmup_steps", "warmup_ratio", "warmup_tokens"),
    ("decay_steps", "decay_ratio", "decay_tokens"),
    ("max_steps", "max_tokens"),
    ("constant_steps", "constant_tokens"),
    ("cycle_steps", "cycle_tokens"),
    ("milestones", "milestone_tokens"),
]


@dataclass(frozen=True)
class Phase:
    shape: str = "hold"
    steps: int | None = None
    ratio: float | None = None
    tokens: int | None = None
    end_lr: float | None = None
    end_factor: float | None = None


@dataclass(frozen=True)
class ScheduleSettings:
    name: str
    options: Mapping[str, Any]
    """Only those that are set."""
    foreign: Any = None
    """The `lr_scheduler` itself, when it is not one of ours."""
    usable: bool = True

    @property
    def has_warmup(self) -> bool:
        """Whether the user decided on a warm-up, if only by setting it to 0."""
        return "warmup_steps" in self.options or "warmup_ratio" in self.options

    @property
    def interval(self) -> str:
        return str(self.options.get("interval", "step"))

    @property
    def frequency(self) -> int:
        return int(self.options.get("frequency", 1))


def resolve_schedule(lr_scheduler: Any, report: Report) -> ScheduleSettings:
    if lr_scheduler is None:
        return ScheduleSettings("flat", {})
    call = read_call(lr_scheduler)
    if call.ours and call.name in SCHEDULES and not inspect.isfunction(lr_scheduler):
        return resolve_schedule_options(call.name, call.arguments, report)
    usable = hasattr(getattr(lr_scheduler, "__fn_or_cls__", lr_scheduler), "scheduler")
    if not usable and (call.ours or not hasattr(lr_scheduler, "__fn_or_cls__")):
        report.error("lr_scheduler", lr_scheduler, "call a schedule factory, as in cosine_annealing(warmup_steps=100)")
        return ScheduleSettings("flat", {}, usable=False)
    plain = {k: v for k, v in call.arguments.items() if isinstance(v, (int, float, str)) and not k.startswith("_")}
    return ScheduleSettings(f"{call.module}.{call.name}", MappingProxyType(plain), foreign=lr_scheduler)


def resolve_schedule_options(name: str, arguments: Mapping[str, Any], report: Report) -> ScheduleSettings:
    known_problems = len(report.problems)
    options = {key: value for key, value in check_fields(arguments, PREFIX, report).items() if value is not None}
    if options.get("constant_steps") == 0 and "constant_tokens" in options:
        del options["constant_steps"]
    for names in _ALTERNATIVES:
        _check_one_of(names, options, PREFIX, report)

    def to_steps(field: str, tokens: int) -> int:
        if arguments.get("tokens_per_step") is None:
            report.error(PREFIX + field, tokens, "set tokens_per_step too: global batch size times sequence length")
        return int(-(-tokens // options.get("tokens_per_step", 1)))

    for field, steps_field in _STEPS_FOR_TOKENS.items():
        if field in options:
            tokens = options.pop(field)
            many = isinstance(tokens, tuple)
            options[steps_field] = tuple(to_steps(field, t) for t in tokens) if many else to_steps(field, tokens)
    if "phases" in options:
        phases = resolve_records(Phase, "phase", options["phases"], PREFIX + "phases", report)
        for index, phase in enumerate(phases):
            check_phase(phase, f"{PREFIX}phases[{index}].", report)
        options["phases"] = tuple(
            replace(p, steps=to_steps(f"phases[{i}].tokens", p.tokens), tokens=None) if p.tokens else p
            for i, p in enumerate(phases)
        )
    return ScheduleSettings(name, MappingProxyType(options), usable=len(report.problems) == known_problems)


def check_phase(phase: Phase, prefix: str, report: Report) -> None:
    _check_one_of(("steps", "ratio", "tokens"), vars(phase), prefix, report)
    _check_one_of(("end_lr", "end_factor"), vars(phase), prefix, report)
    if phase.shape != "hold" and phase.end_lr is None and phase.end_factor is None:
        report.error(prefix + "end_lr", None, f"a {phase.shape} phase needs end_lr or end_factor")


def _check_one_of(names: tuple[str, ...], options: Mapping[str, Any], prefix: str, report: Report) -> None:
    given = [name for name in names if options.get(name) is not None]
    if len(given) > 1:
        remedy = f"{given[0]}={options[given[0]]} is set too; set one of them to None"
        report.error(prefix + given[1], options[given[1]], remedy)


def warn_of_unset_warmup(schedule: ScheduleSettings, report: Report) -> None:
    """For the Megatron path, where a recipe's warm-up is easily lost."""
    if schedule.foreign is None and schedule.usable and not schedule.has_warmup:
        report.warn(
            f"The {schedule.name} schedule has no warm-up. Selecting a schedule replaces the recipe's whole schedule, "
            "warm-up included: set lr_scheduler.warmup_steps, to 0 if you want none."
        )

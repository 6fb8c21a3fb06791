"""Settles a schedule against the final peak and the run's length."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field
from fractions import Fraction
from typing import Any

from optim_factories.schedules.curves import Curve, InverseSqrt, Piecewise, Rate, Restarts, Segment, Warmed, Warmup
from optim_factories.settings.catalogue import SCHEDULES
from optim_factories.settings.errors import OptimConfigError, Report, refusal
from optim_factories.settings.schedule import PREFIX, Phase, ScheduleSettings

DEFAULT_DECAY_RATIO = 0.1
_RESTARTS_SHOWN = 4
_WITH_FLOOR = ("cosine_annealing", "linear", "polynomial", "inverse_sqrt", "wsd", "cosine_restarts")


def needs_length(settings: ScheduleSettings) -> bool:
    """Whether the curve depends on the run's length."""
    options = settings.options
    if "max_steps" in options:
        return False
    if "warmup_ratio" in options:
        return True
    if settings.name == "phases":
        return any(phase.steps is None for phase in options.get("phases", ()))
    return settings.name not in ("flat", "inverse_sqrt", "multistep") and "cycle_steps" not in options


def check_floor(settings: ScheduleSettings, peak: float, report: Report) -> None:
    if settings.options.get("min_lr", 0) > peak:
        remedy = f"it is above the peak rate ({peak:g}); lower it, or raise the peak"
        report.error(PREFIX + "min_lr", settings.options["min_lr"], remedy)


def plan_curve(settings: ScheduleSettings, peak: float, run_steps: int | None, report: Report) -> Curve | None:
    """The curve, or None after reporting why there is none."""
    check_floor(settings, peak, report)
    if run_steps is None and needs_length(settings):
        remedy = (
            f"the {settings.name} schedule needs a length and the run has none; set it, or give the run one "
            "(max_steps, or max_epochs with a sized data loader)"
        )
        report.error(PREFIX + "max_steps", None, remedy)
        return None
    options = settings.options
    length = options.get("max_steps", run_steps)
    warmup = _share_of(length, options["warmup_ratio"]) if "warmup_ratio" in options else options.get("warmup_steps", 0)
    floor = options.get("min_lr", SCHEDULES[settings.name].default_floor * peak)
    plan = _Plan(options, peak, floor, warmup, length or 0)
    try:
        rate = _PLANNERS[settings.name](plan)
    except OptimConfigError as error:
        report.problems.extend(error.problems)
        return None

    shortest = min((steps for steps in (length, run_steps) if steps), default=None)
    if shortest is not None and warmup >= shortest:
        report.warn(
            f"The warm-up ({warmup} steps) does not end within the run ({shortest} steps): the rate stays on the "
            f"warm-up curve and reaches {rate(shortest - 1):g}, not the peak of {peak:g}."
        )
    elif run_steps and run_steps > 1 and rate(run_steps - 1) == 0 and rate(run_steps - 2) == 0:
        report.warn(f"The rate is 0 before the run ends ({run_steps} steps): the last updates change nothing.")
    facts = {"name": settings.name, "warmup_steps": warmup} | plan.facts
    if settings.name in _WITH_FLOOR:
        facts["min_lr"] = floor
    if warmup:
        plan.key_steps[warmup] = ", ".join(filter(None, ("warm-up ends", plan.key_steps.get(warmup))))
    return Curve(rate, peak, facts, plan.key_steps)


def _share_of(length: int, ratio: float) -> int:
    # Through text, so that 0.29 of 100 is 29 and not 28.
    return int(Fraction(str(ratio)) * length)


@dataclass
class _Plan:
    options: Mapping[str, Any]
    peak: float
    floor: float
    warmup: int
    length: int
    facts: dict[str, object] = field(default_factory=dict)
    key_steps: dict[int, str] = field(default_factory=dict)

    def note(self, *names: str) -> None:
        self.facts |= {name: self.options[name] for name in names}

    def check_fits(self, name: str, value: Any, steps: int) -> None:
        # A run that ends inside its warm-up is a smoke test, and gets a warning instead.
        if self.warmup < self.length < self.warmup + steps:
            remedy = f"with {self.warmup} warm-up steps it does not fit in {self.length} steps"
            raise refusal(PREFIX + name, value, f"{remedy} and leave room to decay; shorten it or lengthen the run")

    def decay(self, start: int, end: int, shape: str, power: float = 1.0, warmup: Warmup | None = None) -> Rate:
        start = max(start, self.warmup)
        self.facts["max_steps"] = self.length
        if start < end:
            self.key_steps |= {start: "decay starts", end: "floor"}
        return Warmed(warmup or Warmup(self.warmup), Segment(start, end, self.peak, self.floor, shape, power))


def _flat(plan: _Plan) -> Rate:
    return Warmed(Warmup(plan.warmup), Segment(0, 0, plan.peak, plan.peak))


def _cosine_annealing(plan: _Plan) -> Rate:
    constant = plan.facts["constant_steps"] = plan.options.get("constant_steps", 0)
    plan.check_fits("constant_steps", constant, constant + 1)
    # NeMo's cosine warms up from 0 when it has a final hold.
    return plan.decay(0, plan.length - constant, "cosine", warmup=Warmup(plan.warmup, 0.0 if constant else None))


def _linear(plan: _Plan) -> Rate:
    return plan.decay(0, plan.length, "linear")


def _polynomial(plan: _Plan) -> Rate:
    plan.note("power")
    return plan.decay(0, plan.length, "linear", plan.options["power"])


def _inverse_sqrt(plan: _Plan) -> Rate:
    knee = max(plan.warmup, 1)
    if plan.floor > plan.peak * 1e-9:
        plan.key_steps[round(knee * (plan.peak / plan.floor) ** 2)] = "floor"
    return Warmed(Warmup(plan.warmup), InverseSqrt(plan.peak, plan.floor, knee))


def _wsd(plan: _Plan) -> Rate:
    ratio = plan.options.get("decay_ratio", DEFAULT_DECAY_RATIO)
    steps = plan.facts["decay_steps"] = plan.options.get("decay_steps", max(1, _share_of(plan.length, ratio)))
    plan.check_fits(*(("decay_steps", steps) if "decay_steps" in plan.options else ("decay_ratio", ratio)), steps)
    plan.note("decay_shape")
    return plan.decay(plan.length - steps, plan.length, plan.options["decay_shape"])


def _cosine_restarts(plan: _Plan) -> Rate:
    options = plan.options
    if "cycle_steps" not in options:
        for name in ("cycle_mult", "peak_decay"):
            if options[name] != 1:
                raise refusal(PREFIX + name, options[name], "one cycle spans the run; set cycle_steps to get restarts")
        return plan.decay(0, plan.length, "cosine")
    if plan.warmup >= options["cycle_steps"]:
        remedy = f"each cycle includes its warm-up ({plan.warmup} steps); make the cycle longer"
        raise refusal(PREFIX + "cycle_steps", options["cycle_steps"], remedy)
    shape = {name: options[name] for name in ("cycle_steps", "cycle_mult", "peak_decay")}
    plan.note(*shape)
    rate = Restarts(plan.peak, plan.floor, Warmup(plan.warmup), **shape)
    plan.key_steps |= {rate.start_of(cycle): f"restart {cycle}" for cycle in range(1, _RESTARTS_SHOWN + 1)}
    return rate


def _multistep(plan: _Plan) -> Rate:
    options = plan.options
    if not options.get("milestones"):
        raise refusal(PREFIX + "milestones", None, "list the steps at which the rate drops, such as [60000, 80000]")
    plan.note("gamma", "warmup_factor", "warmup_method")
    plan.facts["milestones"] = list(options["milestones"])
    plan.key_steps |= dict.fromkeys(options["milestones"], "drop")
    rates = {step: plan.peak * options["gamma"] ** drops for drops, step in enumerate((0, *options["milestones"]))}
    warmup = Warmup(plan.warmup, options["warmup_factor"], constant=options["warmup_method"] == "constant")
    return Warmed(warmup, Piecewise(tuple(Segment(step, step, rate, rate) for step, rate in rates.items())))


def _phases(plan: _Plan) -> Rate:
    phases = plan.options.get("phases")
    if not phases:
        example = "[phase(), phase(shape=cosine,ratio=0.2,end_factor=0.1)]"
        raise refusal(PREFIX + "phases", None, f"list the phases, such as {example}")
    start, rate = plan.warmup, plan.peak
    segments = [Segment(0, start, rate, rate)]
    for index, (phase, steps) in enumerate(zip(phases, _phase_lengths(plan, phases), strict=True)):
        end_lr = rate if phase.end_lr is None else phase.end_lr
        if phase.end_factor is not None:
            end_lr = phase.end_factor * plan.peak
        if end_lr > plan.peak:
            remedy = f"it is above the peak rate ({plan.peak:g}); lower it, or raise the peak"
            raise refusal(f"{PREFIX}phases[{index}].end_lr", end_lr, remedy)
        segments.append(Segment(start, start + steps, end_lr if phase.shape == "hold" else rate, end_lr, phase.shape))
        plan.key_steps[start] = f"phase {index}: {phase.shape}"
        start, rate = start + steps, end_lr
    plan.key_steps[start] = "phases end"
    plan.facts["phases"] = [list(astuple(segment)[:-1]) for segment in segments[1:]]
    return Warmed(Warmup(plan.warmup), Piecewise(tuple(segments)))


def _phase_lengths(plan: _Plan, phases: tuple[Phase, ...]) -> list[int]:
    lengths = [max(1, _share_of(plan.length, p.ratio)) if p.ratio else p.steps or 0 for p in phases]
    if lengths.count(0) > 1:
        raise refusal(
            PREFIX + "phases", f"{lengths.count(0)} without a length", "only one may take the rest of the run"
        )
    if 0 in lengths or "max_steps" in plan.options or any(phase.ratio for phase in phases):
        plan.check_fits("phases", f"{sum(lengths)} steps", sum(lengths))
    return [steps or max(0, plan.length - plan.warmup - sum(lengths)) for steps in lengths]


_PLANNERS: dict[str, Callable[[_Plan], Rate]] = {
    "flat": _flat,
    "cosine_annealing": _cosine_annealing,
    "linear": _linear,
    "polynomial": _polynomial,
    "inverse_sqrt": _inverse_sqrt,
    "wsd": _wsd,
    "cosine_restarts": _cosine_restarts,
    "multistep": _multistep,
    "phases": _phases,
}

"""Targets of `lr_scheduler`. Each schedule's factory takes exactly these arguments.

docs/schedules.md gives the step convention and the options that all schedules share.
"""

from typing import Any, List, Optional

from optim_factories.compat.versions import require_nemo
from optim_factories.settings.schedule import Phase
from optim_factories.targets.types import Count, Phases


def _module(name: str, options: dict[str, Any]) -> Any:
    require_nemo(megatron=False)
    from optim_factories.modules.schedule import ScheduleModule

    return ScheduleModule(name, options)


def flat(
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """The peak, after any warm-up."""
    return _module("flat", locals())


def cosine_annealing(
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    constant_steps: Optional[Count] = 0,
    min_lr: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    constant_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """NeMo's cosine: floor + (peak - floor) * (1 + cos(pi * x)) / 2, where x runs from 0 to 1 after the warm-up.

    The floor is a tenth of the peak by default. It is reached `constant_steps` before the end, and held from there.
    """
    return _module("cosine_annealing", locals())


def linear(
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    min_lr: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """A straight line from the peak to the floor (0 by default), which is held past the end."""
    return _module("linear", locals())


def polynomial(
    power: float = 1.0,
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    min_lr: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """floor + (peak - floor) * (1 - x) ** power. The floor is 0 by default, and is held past the end."""
    return _module("polynomial", locals())


def inverse_sqrt(
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    min_lr: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """peak * sqrt(warmup_steps / t), down to the floor (a tenth of the peak by default). It needs no length."""
    return _module("inverse_sqrt", locals())


def wsd(
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    decay_steps: Optional[Count] = None,
    decay_ratio: Optional[float] = None,
    decay_shape: str = "linear",
    min_lr: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    decay_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """Warm-up, the peak, then a decay over the last steps (a tenth of them by default) to the floor (0 by default).

    `decay_shape` is linear, cosine or 1-sqrt.
    """
    return _module("wsd", locals())


def cosine_restarts(
    cycle_steps: Optional[Count] = None,
    cycle_mult: float = 1.0,
    peak_decay: float = 1.0,
    min_lr: Optional[float] = None,
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    cycle_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """Cosine cycles, each with its own warm-up. Without `cycle_steps`, one cycle spans the run.

    Cycle k lasts cycle_steps * cycle_mult ** k and peaks at peak * peak_decay ** k. The floor stays the same.
    """
    return _module("cosine_restarts", locals())


def multistep(
    milestones: Optional[List[Count]] = None,
    gamma: float = 0.1,
    warmup_factor: float = 1 / 3,
    warmup_method: str = "linear",
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    milestone_tokens: Optional[List[Count]] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """Multiplies the rate by `gamma` at each milestone. Warm-up, linear or constant, starts at warmup_factor * peak."""
    return _module("multistep", locals())


def phases(
    phases: Phases = None,
    warmup_steps: Optional[Count] = None,
    warmup_ratio: Optional[float] = None,
    max_steps: Optional[Count] = None,
    *,
    warmup_tokens: Optional[Count] = None,
    max_tokens: Optional[Count] = None,
    tokens_per_step: Optional[Count] = None,
    interval: str = "step",
    frequency: Count = 1,
    monitor: str = "val_loss",
) -> Any:
    """After the warm-up, each `phase(...)` in turn. The last rate is held past the end."""
    return _module("phases", locals())


def phase(
    shape: str = "hold",
    steps: Optional[Count] = None,
    ratio: Optional[float] = None,
    tokens: Optional[Count] = None,
    end_lr: Optional[float] = None,
    end_factor: Optional[float] = None,
) -> Phase:
    """One part of `phases`: a hold, or a linear, cosine or 1-sqrt change to `end_lr` (or end_factor * peak).

    Its length is `steps`, `tokens` or a `ratio` of the run; one phase may have none, and takes what is left.
    A hold keeps the current rate, or jumps to the given one.
    """
    return Phase(**locals())

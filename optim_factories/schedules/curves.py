"""The shapes. Update t, counted from 0, uses `curve(t)`; no call depends on an earlier one."""

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

Rate = Callable[[int], float]


@dataclass(frozen=True)
class Warmup:
    """The share of the rate in use at a step: (t + 1) / (steps + 1), or a line from `start` if that is set."""

    steps: int = 0
    start: float | None = None
    constant: bool = False

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return 1.0
        if self.start is None:
            return (step + 1) / (self.steps + 1)
        return self.start if self.constant else self.start + (1 - self.start) * step / self.steps


@dataclass(frozen=True)
class Segment:
    """From `start_lr` at step `start` to `end_lr` at step `end`. It holds both values outside that range."""

    start: int
    end: int
    start_lr: float
    end_lr: float
    shape: str = "linear"
    power: float = 1.0

    def __call__(self, step: int) -> float:
        if step <= self.start:
            return self.start_lr
        if step >= self.end:
            return self.end_lr
        done = (step - self.start) / (self.end - self.start)
        if self.shape == "cosine":
            left = 0.5 * (1 + math.cos(math.pi * done))
        elif self.shape == "1-sqrt":
            left = 1 - math.sqrt(done)
        else:
            left = (1 - done) ** self.power
        return self.end_lr + (self.start_lr - self.end_lr) * left


@dataclass(frozen=True)
class Piecewise:
    segments: tuple[Segment, ...]

    def __call__(self, step: int) -> float:
        index = bisect_right(self.segments, step, key=lambda segment: segment.start)
        return self.segments[max(index - 1, 0)](step)


@dataclass(frozen=True)
class InverseSqrt:
    peak: float
    floor: float
    knee: int

    def __call__(self, step: int) -> float:
        return max(self.floor, self.peak * math.sqrt(self.knee / max(step, self.knee)))


@dataclass(frozen=True)
class Warmed:
    warmup: Warmup
    rate: Rate

    def __call__(self, step: int) -> float:
        return self.warmup(step) * self.rate(step)


@dataclass(frozen=True)
class Restarts:
    peak: float
    floor: float
    warmup: Warmup
    cycle_steps: int
    cycle_mult: float
    peak_decay: float

    def start_of(self, cycle: int) -> int:
        if self.cycle_mult == 1:
            return cycle * self.cycle_steps
        return round(self.cycle_steps * (self.cycle_mult**cycle - 1) / (self.cycle_mult - 1))

    def cycle_at(self, step: int) -> int:
        if self.cycle_mult == 1:
            return step // self.cycle_steps
        cycle = int(math.log1p(step * (self.cycle_mult - 1) / self.cycle_steps) / math.log(self.cycle_mult))
        # Rounding can leave the logarithm one cycle off at a boundary.
        return cycle + (self.start_of(cycle + 1) <= step) - (self.start_of(cycle) > step)

    def __call__(self, step: int) -> float:
        cycle = self.cycle_at(step)
        start, end = self.start_of(cycle), self.start_of(cycle + 1)
        peak = max(self.floor, self.peak * self.peak_decay**cycle)
        return self.warmup(step - start) * Segment(start + self.warmup.steps, end, peak, self.floor, "cosine")(step)


@dataclass(frozen=True)
class Held:
    """Advances `rate` once every `frequency` updates."""

    rate: Rate
    frequency: int

    def __call__(self, step: int) -> float:
        return self.rate(step // self.frequency)


@dataclass(frozen=True)
class Curve:
    """A schedule with its peak and length settled."""

    rate: Rate
    peak: float
    facts: dict[str, object]
    """The settled values, in plain types: what `explain` shows and a checkpoint records."""
    key_steps: dict[int, str]

    def __call__(self, step: int) -> float:
        return self.rate(step)

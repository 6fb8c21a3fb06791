"""How many times a trainer will advance a schedule, and over how many tokens each time."""

import math
from typing import Any

from optim_factories.core.calls import is_a
from optim_factories.core.settings import StepSize, step_size_in


def trainer_of(model: object) -> Any:
    try:
        return getattr(model, "trainer", None)
    except RuntimeError:  # a LightningModule that is not attached
        return None


def step_size_of(trainer: Any) -> StepSize:
    sampler = getattr(getattr(trainer, "strategy", None), "data_sampler", None)
    sources = (sampler, getattr(trainer, "datamodule", None), getattr(trainer, "lightning_module", None))
    return next(filter(None, map(step_size_in, sources)), None)


def count_ticks(trainer: Any, interval: str, frequency: int, may_load_data: bool) -> int | None:
    """With the defaults, the run's optimizer updates. None if the run has no known end."""
    max_steps = getattr(trainer, "max_steps", -1)
    by_epochs = getattr(trainer, "max_epochs", None) not in (None, -1)
    if not by_epochs and max_steps < 0:
        return None
    batches = math.inf
    if may_load_data and (by_epochs or interval == "epoch" or frequency > 1):
        # Reading the loader's length sets it up early, so this is done only where the answer depends on it.
        if trainer.train_dataloader is None:
            trainer.fit_loop.setup_data()
        batches = trainer.num_training_batches
    if batches in (0, math.inf):
        if interval == "epoch":
            return max(1, (trainer.max_epochs or 0) // frequency) if by_epochs and max_steps < 0 else None
        return max(1, max_steps // frequency) if max_steps > 0 else None
    return max(1, _count_over_epochs(trainer, int(batches), interval, frequency))


def _count_over_epochs(trainer: Any, batches: int, interval: str, frequency: int) -> int:
    varying = next((c for c in vars(trainer)["callbacks"] if is_a(c, "GradientAccumulationScheduler")), None)
    updates_left = math.inf if trainer.max_steps < 0 else trainer.max_steps
    epochs = ticks = 0
    while updates_left > 0 and epochs != trainer.max_epochs:
        accumulate = varying.get_accumulate_grad_batches(epochs) if varying else trainer.accumulate_grad_batches
        done = int(min(batches, updates_left * accumulate))
        # Lightning ticks on an update whose batch number divides by `frequency`. An epoch's last batch always updates.
        ticks += done // math.lcm(accumulate, frequency) + (done % accumulate != 0 and done % frequency == 0)
        updates_left -= math.ceil(done / accumulate)
        epochs += 1
    return epochs // frequency if interval == "epoch" else ticks

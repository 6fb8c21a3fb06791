"""One of our schedules, over the length of a Trainer's run."""

from typing import Any

from torch.optim import Optimizer

from optim_factories.core.curve import needs_length, plan_curve
from optim_factories.core.errors import Report
from optim_factories.core.log import logger
from optim_factories.core.settings import ScheduleSettings
from optim_factories.hosts.lightning.length import count_ticks
from optim_factories.runtime.scheduler import ScheduledLR


def schedule_for(
    trainer: Any, optimizer: Optimizer, settings: ScheduleSettings, peak: float, report: Report
) -> dict[str, Any]:
    """The `lr_scheduler` entry of what `configure_optimizers` returns. Concludes `report`."""
    assert settings.shape is not None
    ramps_decay = any("final_weight_decay" in group for group in optimizer.param_groups)
    needed = needs_length(settings.shape, ramps_decay)
    run_steps = count_ticks(trainer, settings.interval, settings.frequency, needed or settings.has_warmup)
    curve = plan_curve(settings.shape, peak, run_steps, report, ramps_decay)
    report.conclude()
    assert curve is not None
    if needed:
        logger.info("The %s schedule spans the run: %d %ss.", settings.name, run_steps, settings.interval)
    scheduler = ScheduledLR(optimizer, curve)
    # A trainer steps it as it is told to here, unless the module optimizes by hand.
    scheduler.checks_pace = not getattr(getattr(trainer, "lightning_module", None), "automatic_optimization", False)
    return {"scheduler": scheduler, "interval": settings.interval, "frequency": settings.frequency}


def catch_up(scheduler: ScheduledLR, trainer: Any, settings: ScheduleSettings) -> None:
    """After a resume from a run that had no schedule."""
    done = trainer.global_step if settings.interval == "step" else trainer.current_epoch
    scheduler.catch_up(done // settings.frequency)

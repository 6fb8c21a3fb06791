"""From checked settings and a model to an optimizer."""

from typing import Any

from torch import nn
from torch.optim import Optimizer

from optim_factories.optimizers.create import create_optimizer
from optim_factories.optimizers.groups import group_parameters
from optim_factories.settings.errors import Report
from optim_factories.settings.resolve import Settings


def assemble_optimizer(model: nn.Module, settings: Settings, report: Report) -> Optimizer:
    """Concludes `report`. Conditions and a foreign `optimizer_fn` in `settings` must be built already."""
    report.raise_problems()
    groups: Any = group_parameters(model, settings, report)
    report.conclude()
    if settings.optimizer.foreign is not None:
        return settings.optimizer.foreign(groups)
    return create_optimizer(groups, settings.optimizer, settings.clip_grad)

"""What an optimizer needs so that Lightning's own callbacks and the config do not undo each other."""

import functools
from typing import Any

from torch.optim import Optimizer

from optim_factories.core.calls import is_a
from optim_factories.core.log import logger
from optim_factories.runtime.batch import Group


def work_with_callbacks(trainer: Any, optimizer: Optimizer) -> None:
    """Call it from `configure_optimizers`."""
    callbacks = getattr(trainer, "callbacks", ())
    if any(is_a(each, "LearningRateFinder") for each in callbacks):
        logger.warning("The config sets the rate, so the one that lr_find suggests is not used. Put it in the config.")
    if any(is_a(each, "BaseFinetuning") for each in callbacks):
        optimizer.register_load_state_dict_pre_hook(functools.partial(_restore_groups, list(optimizer.param_groups)))


def _restore_groups(configured: list[Group], optimizer: Optimizer, _: object) -> None:
    """Puts today's settings back. On resume, BaseFinetuning replaces the groups with those of the first run."""
    for own, group in zip(configured, optimizer.param_groups, strict=False):
        settings = {key: value for key, value in own.items() if key not in ("params", "param_names")}
        for key in group.keys() - own.keys() - {"params", "param_names"}:
            del group[key]
        group.update(settings)

"""The PyTorch path, as NeMo's PytorchOptimizerModule."""

import functools
from typing import Any

from nemo.lightning import MegatronStrategy
from nemo.lightning.megatron_parallel import MegatronParallel
from nemo.lightning.pytorch.optim import PytorchOptimizerModule

from optim_factories.modules.common import RateKeeper, checked_settings
from optim_factories.modules.length import trainer_of
from optim_factories.optimizers.assemble import assemble_optimizer
from optim_factories.optimizers.create import require_backend
from optim_factories.optimizers.scheduler import ScheduledLR
from optim_factories.schedules.plan import plan_curve
from optim_factories.settings.catalogue import WRONG_PATH
from optim_factories.settings.errors import Report, refusal
from optim_factories.settings.resolve import resolve


class PytorchModule(RateKeeper, PytorchOptimizerModule):
    """Its attributes are the config's root arguments, read when the trainer asks for the optimizer."""

    __wrapped_init__ = True  # as in NeMo, this path is not part of a model's recorded context

    def __init__(self, **arguments: Any) -> None:
        # NeMo's __init__ only sets attributes, and once wrapped for recording it rejects a subclass's arguments.
        self.__dict__.update(arguments)
        require_backend(checked_settings(self).optimizer)

    def connect(self, model: Any) -> None:
        model.configure_optimizers = functools.partial(self.optimizers, model)

    def __call__(self, model: Any, megatron_parallel: Any = None) -> Any:
        return self.optimizers(model if megatron_parallel is None else megatron_parallel)

    def optimizers(self, model: Any) -> list[Any]:
        trainer, report = trainer_of(model), Report()
        settings = resolve(self, report)
        if isinstance(model, MegatronParallel) or isinstance(getattr(trainer, "strategy", None), MegatronStrategy):
            raise refusal("optim", settings.optimizer.name, WRONG_PATH["pytorch"])
        optimizer = assemble_optimizer(model, settings, report)
        self._optimizers = [optimizer]
        if trainer is not None and self not in trainer.callbacks:
            trainer.callbacks.append(self)

        schedule = settings.schedule
        if schedule.name == "flat" and not schedule.has_warmup:
            # Lightning gets no scheduler, as from NeMo's flat factories. This one resets the rate after a load.
            curve = plan_curve(schedule, settings.optimizer.lr, None, report)
            assert curve is not None
            ScheduledLR(optimizer, curve)
            return [optimizer]
        configured = self.lr_scheduler.scheduler(model, optimizer)
        self._remember_scheduler(configured)
        return [configured]

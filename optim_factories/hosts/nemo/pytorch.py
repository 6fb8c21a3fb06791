"""The PyTorch path, as NeMo's PytorchOptimizerModule."""

import functools

from lightning.pytorch import LightningModule, Trainer
from nemo.lightning import MegatronStrategy
from nemo.lightning.megatron_parallel import MegatronParallel
from nemo.lightning.pytorch.optim import PytorchOptimizerModule
from torch.optim import Optimizer

from optim_factories.core.errors import Report, refusal
from optim_factories.core.resolve import resolve, wrong_path
from optim_factories.core.schedule import SCHEDULES
from optim_factories.hosts.nemo.common import RateKeeper, checked_settings
from optim_factories.hosts.nemo.length import trainer_of
from optim_factories.hosts.nemo.schedule import ScheduleModule
from optim_factories.runtime.assemble import assemble_optimizer
from optim_factories.runtime.create import require_backend
from optim_factories.runtime.group_settings import peak_of, set_rate


class PytorchModule(RateKeeper, PytorchOptimizerModule):
    """Its attributes are the config's root arguments, read when the trainer asks for the optimizer."""

    __wrapped_init__ = True  # as in NeMo, this path is not part of a model's recorded context

    def __init__(self, **arguments: object) -> None:
        # NeMo's __init__ only sets attributes, and once wrapped for recording it rejects a subclass's arguments.
        self.__dict__.update(arguments)
        require_backend(checked_settings(self).optimizer)

    def connect(self, model: LightningModule) -> None:
        model.configure_optimizers = functools.partial(self.optimizers, model)  # type: ignore[method-assign, assignment]

    def __call__(self, model: LightningModule, megatron_parallel: MegatronParallel = None) -> object:
        return self.optimizers(model if megatron_parallel is None else megatron_parallel)

    def optimizers(self, model: LightningModule) -> list[object]:
        trainer, report = trainer_of(model), Report()
        settings = resolve(self, report)
        if isinstance(model, MegatronParallel) or isinstance(getattr(trainer, "strategy", None), MegatronStrategy):
            raise refusal("optim", settings.optimizer.name, wrong_path("pytorch"))
        optimizer = assemble_optimizer(model, settings, report)
        self._optimizers = [optimizer]
        if trainer is not None and self not in trainer.callbacks:
            trainer.callbacks.append(self)

        shape = settings.schedule.shape
        if shape and shape.is_constant and not settings.groups.ramps_decay:
            # Lightning gets no scheduler, as from NeMo's flat factories.
            if trainer is not None:
                optimizer.register_load_state_dict_post_hook(functools.partial(_leave_saved_schedule, trainer))
            return [optimizer]
        schedule = self.lr_scheduler or ScheduleModule(SCHEDULES[settings.schedule.name], {"max_steps": None})
        configured = schedule.scheduler(model, optimizer)
        self._remember_scheduler(configured)
        return [configured]


def _leave_saved_schedule(trainer: Trainer, optimizer: Optimizer) -> None:
    """A checkpoint's rate is a point on its schedule, if it had one. A rate that a callback set is left as it is."""
    if trainer._checkpoint_connector._loaded_checkpoint.get("lr_schedulers") and not trainer.lr_scheduler_configs:
        for group in optimizer.param_groups:
            set_rate(group, peak_of(group))

"""The Megatron path, as NeMo's MegatronOptimizerModule."""

from typing import Any

import fiddle as fdl
from fiddle.experimental.dataclasses import convert_dataclasses_to_configs
from lightning.pytorch import LightningModule
from nemo.lightning.megatron_parallel import MegatronParallel
from nemo.lightning.pytorch.optim import MegatronOptimizerModule

from optim_factories.compat.megatron_core import setup_optimizer
from optim_factories.core.checks import check_fields
from optim_factories.core.errors import Report, refusal
from optim_factories.core.megatron import CHECKS, LOSS_SCALE_DEFAULTS, check_against_plugin, precision_of
from optim_factories.core.resolve import resolve, wrong_path
from optim_factories.core.settings import warn_of_unset_warmup
from optim_factories.hosts.nemo.common import RateKeeper, checked_settings
from optim_factories.hosts.nemo.length import trainer_of
from optim_factories.hosts.nemo.megatron_groups import group_for_megatron
from optim_factories.hosts.nemo.megatron_resume import ResumeGuard
from optim_factories.runtime.checkpoint import FORMAT_VERSION


class MegatronModule(RateKeeper, MegatronOptimizerModule):
    """Its attributes are the config's root arguments, read when the strategy asks for the optimizer."""

    __wrapped_init__ = True  # NeMo would record this class in checkpoints; `_record` writes NeMo's instead

    def __init__(self, **arguments: object) -> None:
        # NeMo's __init__ only sets attributes, and once wrapped for recording it rejects a subclass's arguments.
        self.__dict__.update(arguments)
        self._guard: ResumeGuard | None = None
        self._record()

    def _record(self) -> None:
        """Check the config, and note it as it is before the precision plugin overwrites it."""
        settings = checked_settings(self)
        for name, value in check_fields(vars(self.config), "", Report(), CHECKS).items():
            if isinstance(getattr(self.config, name), str) and not isinstance(value, str):  # "1e-4" from YAML
                setattr(self.config, name, value)
        self._asked = settings.optimizer.options
        self.__io__ = fdl.Config(
            MegatronOptimizerModule,
            config=convert_dataclasses_to_configs(self.config, allow_post_init=True),
            lr_scheduler=getattr(self.lr_scheduler, "__io__", None),
        )

    def connect(self, model: LightningModule) -> None:
        self._record()
        super().connect(model)

    def __call__(self, model: LightningModule, megatron_parallel: MegatronParallel = None) -> object:
        configured = super().__call__(model, megatron_parallel)
        self._remember_scheduler(configured)
        return configured

    def optimizers(self, model: LightningModule) -> list[object]:
        trainer, report = trainer_of(model), Report()
        settings = resolve(self, report)
        if not isinstance(model, MegatronParallel):
            raise refusal("optim", settings.optimizer.name, wrong_path("megatron"))
        if dtypes := getattr(getattr(trainer, "precision_plugin", None), "dtype_config", None):
            plugin = {key: getattr(dtypes, key) for key in LOSS_SCALE_DEFAULTS}
            check_against_plugin(self._asked, plugin | {"precision": precision_of(vars(dtypes))}, report)
        if self.lr_scheduler is None:
            warn_of_unset_warmup(settings.schedule, report)
        report.raise_problems()
        groups = group_for_megatron([chunk.module for chunk in model], settings, report)
        report.conclude()

        optimizer = setup_optimizer(model, self.config, groups.skips_decay, groups.is_scaled, groups.lr_mult)
        self._guard = ResumeGuard(optimizer, trainer, settings, groups.by_name)
        return [optimizer]

    def state_dict(self) -> dict[str, Any]:
        if self._guard is None:
            return {}
        return {"format_version": FORMAT_VERSION, "groups": self._guard.groups, "settings": self._guard.unsaved}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self._guard is not None:
            self._guard.saved = state_dict

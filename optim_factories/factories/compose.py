"""The shape of a config: an optimizer, a schedule and the shared options under one root."""

from typing import Any, Callable, Optional, TypedDict

import nemo_run as run

from optim_factories.compat.versions import optional_library
from optim_factories.settings import fields
from optim_factories.targets import modules, schedules
from optim_factories.targets.types import Optim


class SharedOptions(TypedDict, total=False):
    lr_scheduler: Optional[run.Config]
    clip_grad: Optional[float]
    no_decay: Any
    param_rules: Optional[list[Any]]
    bias_lr_mult: float
    bias_weight_decay: Optional[float]
    no_weight_decay_cond: Optional[Callable]
    scale_lr_cond: Optional[Callable]
    lr_mult: float


def _with_schedule(shared: SharedOptions) -> dict[str, Any]:
    schedule = shared.get("lr_scheduler")
    return {**shared, "lr_scheduler": run.Config(schedules.flat) if schedule is None else schedule}


def pytorch_config(target: Callable, shared: SharedOptions, **options: Any) -> run.Config[Optim]:
    optimizer_fn = run.Partial(target, bind_args=False, **options)
    return run.Config(modules.pytorch_optimizer_module, optimizer_fn=optimizer_fn, **_with_schedule(shared))


def megatron_config(kind: str, precision: str, shared: SharedOptions, **values: Any) -> run.Config[Optim]:
    optional_library("megatron.core", "Megatron's optimizers")
    from megatron.core.optimizer import OptimizerConfig

    root, dtype = _with_schedule(shared), fields.precision(precision)
    clip_grad = root.pop("clip_grad", 1.0) or 0.0
    config = run.Config(
        OptimizerConfig, optimizer=kind, bf16=dtype == "bf16", fp16=dtype == "fp16", clip_grad=clip_grad, **values
    )
    return run.Config(modules.megatron_optimizer_module, config=config, **root)

"""The roots of optimizer configs."""

from typing import Any, Callable, Optional

from optim_factories.compat.versions import require_nemo
from optim_factories.settings.groups import DEFAULT_NO_DECAY, ParamRule
from optim_factories.targets.types import NoDecay, ParamRules, Schedule

_DEFAULT_NO_DECAY = "+".join(DEFAULT_NO_DECAY)


def follow_no_decay(name: str, param: Any) -> bool:
    """The default `no_weight_decay_cond`: leaves the choice to `no_decay`. Called directly, it is NeMo's default."""
    return "bias" in name


follow_no_decay.follows_no_decay = True  # type: ignore[attr-defined]


def pytorch_optimizer_module(
    optimizer_fn: Callable,
    lr_scheduler: Optional[Schedule] = None,
    no_weight_decay_cond: Optional[Callable] = follow_no_decay,
    scale_lr_cond: Optional[Callable] = None,
    lr_mult: float = 1.0,
    clip_grad: Optional[float] = None,
    no_decay: NoDecay = _DEFAULT_NO_DECAY,
    param_rules: ParamRules = None,
    bias_lr_mult: float = 1.0,
    bias_weight_decay: Optional[float] = None,
    nemo_min_lr: Optional[float] = None,
) -> Any:
    """A PytorchOptimizerModule. `nemo_min_lr` is the floor that NeMo's factory would have fixed; it is only logged."""
    arguments = dict(locals())
    require_nemo(megatron=False)
    from optim_factories.modules.pytorch import PytorchModule

    return PytorchModule(**arguments)


def megatron_optimizer_module(
    config: Any,
    lr_scheduler: Optional[Schedule] = None,
    no_weight_decay_cond: Optional[Callable] = None,
    scale_lr_cond: Optional[Callable] = None,
    lr_mult: float = 1.0,
    no_decay: NoDecay = _DEFAULT_NO_DECAY,
    param_rules: ParamRules = None,
    bias_lr_mult: float = 1.0,
    bias_weight_decay: Optional[float] = None,
    nemo_min_lr: Optional[float] = None,
) -> Any:
    """A MegatronOptimizerModule."""
    arguments = dict(locals())
    require_nemo(megatron=True)
    from optim_factories.modules.megatron import MegatronModule

    return MegatronModule(**arguments)


def param_rule(pattern: str, lr_mult: float = 1.0, weight_decay: Optional[float] = None) -> ParamRule:
    """Give the parameters whose names match the glob `pattern` a rate multiplier, a decay, or both."""
    return ParamRule(pattern, lr_mult, weight_decay)

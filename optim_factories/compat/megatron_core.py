"""megatron-core 0.14 to 0.16, under NeMo 2."""

import inspect
from collections.abc import Callable
from unittest import mock

from megatron.core import optimizer as mcore
from megatron.core.optimizer import OptimizerConfig
from nemo.core.optim import McoreDistributedOptimizer
from nemo.lightning._strategy_lib import setup_megatron_optimizer
from nemo.lightning.megatron_parallel import MegatronParallel
from torch import Tensor

Predicate = Callable[[Tensor], bool]
_CONDITIONS = ("no_weight_decay_cond", "scale_lr_cond", "lr_mult")


def setup_optimizer(
    model: MegatronParallel, config: OptimizerConfig, skips_decay: Predicate, is_scaled: Predicate, lr_mult: float
) -> McoreDistributedOptimizer:
    """NeMo's own set-up, with the same groups on every release."""
    get_optimizer = mcore.get_megatron_optimizer
    if "no_weight_decay_cond" in inspect.signature(get_optimizer).parameters:
        return setup_megatron_optimizer(model, config, lambda _, p: skips_decay(p), lambda _, p: is_scaled(p), lr_mult)

    # 0.16 takes overrides in place of the conditions, which NeMo passes all the same.
    overrides = {
        mcore.ParamKey(predicate=mcore.ParamPredicate("skips_decay", skips_decay)): {"wd_mult": 0.0},
        mcore.ParamKey(predicate=mcore.ParamPredicate("is_scaled", is_scaled)): {"lr_mult": lr_mult},
    }

    def with_overrides(*args: object, **options: object) -> McoreDistributedOptimizer:
        kept = {name: value for name, value in options.items() if name not in _CONDITIONS}
        return get_optimizer(*args, config_overrides=overrides, **kept)

    with mock.patch.object(mcore, "get_megatron_optimizer", with_overrides):
        return setup_megatron_optimizer(model, config)

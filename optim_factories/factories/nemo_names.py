"""NeMo's seven factories: the same arguments in the same order, then what NeMo hard-codes."""

from typing import Optional

import fiddle as fdl
import nemo_run as run

from optim_factories.factories.optimizers import adam, distributed_fused_adam, sgd, te_adam
from optim_factories.factories.registry import optimizer_factory
from optim_factories.factories.schedules import cosine_annealing, flat
from optim_factories.settings.fields import NEMO_GROUPS
from optim_factories.targets import optimizers as targets
from optim_factories.targets.types import Count, Optim

_BETAS_TARGETS = {targets.adam: targets.nemo_adam, targets.te_adam: targets.nemo_te_adam}


def _as_nemo(config: run.Config[Optim], schedule: run.Config) -> run.Config[Optim]:
    """Add the schedule, and keep NeMo's decay groups and its `optimizer_fn.betas` path."""
    config.lr_scheduler, config.no_decay = schedule, NEMO_GROUPS
    optimizer_fn = getattr(config, "optimizer_fn", None)
    if optimizer_fn is not None and fdl.get_callable(optimizer_fn) in _BETAS_TARGETS:
        optimizer_fn.betas = (optimizer_fn.beta1, optimizer_fn.beta2)
        del optimizer_fn.beta1, optimizer_fn.beta2
        fdl.update_callable(optimizer_fn, _BETAS_TARGETS[fdl.get_callable(optimizer_fn)])
    return config


def _with_cosine(
    config: run.Config[Optim], warmup_steps: Count, constant_steps: Count, max_lr: float, min_lr: Optional[float]
) -> run.Config[Optim]:
    if min_lr is None:
        config.nemo_min_lr = 0.1 * max_lr
    return _as_nemo(config, cosine_annealing(warmup_steps=warmup_steps, constant_steps=constant_steps, min_lr=min_lr))


@optimizer_factory("megatron")
def distributed_fused_adam_with_cosine_annealing(
    precision: str = "bf16-mixed",
    warmup_steps: Count = 2000,
    constant_steps: Count = 0,
    adam_beta1: float = 0.9,
    adam_beta2: float = 0.95,
    max_lr: float = 1e-4,
    min_lr: Optional[float] = None,
    clip_grad: float = 1.0,
    weight_decay: float = 0.1,
    eps: float = 1e-5,
) -> run.Config[Optim]:
    """Megatron's distributed AdamW with warm-up and cosine decay."""
    config = distributed_fused_adam(max_lr, adam_beta1, adam_beta2, eps, weight_decay, precision, clip_grad=clip_grad)
    return _with_cosine(config, warmup_steps, constant_steps, max_lr, min_lr)


@optimizer_factory("pytorch")
def pytorch_adam_with_cosine_annealing(
    warmup_steps: Count = 2000,
    constant_steps: Count = 0,
    max_lr: float = 1e-5,
    min_lr: Optional[float] = None,
    weight_decay: float = 0.01,
    foreach: Optional[bool] = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    clip_grad: Optional[float] = None,
) -> run.Config[Optim]:
    """Adam with L2 decay, warm-up and cosine decay."""
    config = adam(max_lr, beta1, beta2, eps, weight_decay, foreach=foreach, clip_grad=clip_grad)
    return _with_cosine(config, warmup_steps, constant_steps, max_lr, min_lr)


@optimizer_factory("pytorch")
def pytorch_adam_with_flat_lr(
    lr: float = 1e-5,
    weight_decay: float = 0.01,
    foreach: Optional[bool] = None,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    clip_grad: Optional[float] = None,
) -> run.Config[Optim]:
    """Adam with L2 decay at a constant rate."""
    return _as_nemo(adam(lr, beta1, beta2, eps, weight_decay, foreach=foreach, clip_grad=clip_grad), flat())


@optimizer_factory("pytorch")
def te_adam_with_cosine_annealing(
    warmup_steps: Count = 2000,
    constant_steps: Count = 0,
    max_lr: float = 1e-5,
    min_lr: Optional[float] = None,
    weight_decay: float = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    clip_grad: Optional[float] = None,
    fallback: bool = False,
) -> run.Config[Optim]:
    """Transformer Engine's AdamW with master weights, warm-up and cosine decay."""
    config = te_adam(max_lr, beta1, beta2, eps, weight_decay, fallback=fallback, clip_grad=clip_grad)
    return _with_cosine(config, warmup_steps, constant_steps, max_lr, min_lr)


@optimizer_factory("pytorch")
def te_adam_with_flat_lr(
    lr: float = 1e-5,
    weight_decay: float = 0.01,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    clip_grad: Optional[float] = None,
    fallback: bool = False,
) -> run.Config[Optim]:
    """Transformer Engine's AdamW with master weights at a constant rate."""
    return _as_nemo(te_adam(lr, beta1, beta2, eps, weight_decay, fallback=fallback, clip_grad=clip_grad), flat())


@optimizer_factory("pytorch")
def pytorch_sgd_with_cosine_annealing(
    warmup_steps: Count = 2000,
    constant_steps: Count = 0,
    max_lr: float = 1e-5,
    min_lr: Optional[float] = None,
    wd: float = 1e-4,
    momentum: float = 0.0,
    nesterov: bool = False,
    foreach: Optional[bool] = None,
    clip_grad: Optional[float] = None,
) -> run.Config[Optim]:
    """SGD with warm-up and cosine decay."""
    config = sgd(max_lr, momentum, wd, nesterov, foreach=foreach, clip_grad=clip_grad)
    return _with_cosine(config, warmup_steps, constant_steps, max_lr, min_lr)


@optimizer_factory("pytorch")
def pytorch_sgd_with_flat_lr(
    lr: float = 1e-5,
    wd: float = 1e-4,
    momentum: float = 0.0,
    nesterov: bool = False,
    foreach: Optional[bool] = None,
    clip_grad: Optional[float] = None,
) -> run.Config[Optim]:
    """SGD at a constant rate."""
    return _as_nemo(sgd(lr, momentum, wd, nesterov, foreach=foreach, clip_grad=clip_grad), flat())

"""Targets of `optimizer_fn`: each takes parameters and returns an optimizer.

They take their factory's arguments, and a few more that are reached by override. `betas` replaces all the betas.
"""

from typing import Any, List, Optional

from optim_factories.settings.errors import Report
from optim_factories.settings.optimizer import resolve_options
from optim_factories.targets.types import Count


def _create(name: str, arguments: dict[str, Any]) -> Any:
    from optim_factories.optimizers.create import create_optimizer

    report = Report()
    settings = resolve_options(name, {key: value for key, value in arguments.items() if key != "params"}, report)
    report.conclude()
    return create_optimizer(arguments["params"], settings)


def te_adam(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    adam_w_mode: bool = True,
    bias_correction: bool = True,
    master_weights: bool = True,
    fallback: bool = False,
    betas: Any = None,
    amsgrad: bool = False,
    store_param_remainders: bool = False,
    master_weight_dtype: Any = "float32",
    exp_avg_dtype: Any = "float32",
    exp_avg_sq_dtype: Any = "float32",
) -> Any:
    return _create("te_adam", locals())


def adam(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    betas: Any = None,
    fused: Optional[bool] = None,
    maximize: bool = False,
    capturable: bool = False,
) -> Any:
    return _create("adam", locals())


def adamw(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    amsgrad: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    betas: Any = None,
    fused: Optional[bool] = None,
    maximize: bool = False,
    capturable: bool = False,
) -> Any:
    return _create("adamw", locals())


def fused_adam(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    adam_w_mode: bool = True,
    bias_correction: bool = True,
    eps_inside_sqrt: bool = False,
    amsgrad: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    backend: str = "torch",
    betas: Any = None,
) -> Any:
    return _create("fused_adam", locals())


def cpu_adam(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    master_weights: bool = True,
    backend: str = "torch",
    betas: Any = None,
) -> Any:
    return _create("cpu_adam", locals())


def sgd(
    params: Any,
    lr: float = 1e-3,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    dampening: float = 0.0,
    fused: Optional[bool] = None,
    maximize: bool = False,
) -> Any:
    return _create("sgd", locals())


def lamb(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-6,
    weight_decay: float = 0.01,
    adam_w_mode: bool = True,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    max_grad_norm: Optional[float] = 1.0,
    use_nvlamb: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    backend: str = "torch",
    betas: Any = None,
) -> Any:
    return _create("lamb", locals())


def novograd(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    bias_correction: bool = True,
    grad_averaging: bool = True,
    reg_inside_moment: bool = False,
    init_zero: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    backend: str = "torch",
    betas: Any = None,
) -> Any:
    return _create("novograd", locals())


def lion(
    params: Any,
    lr: float = 1e-4,
    beta1: float = 0.9,
    beta2: float = 0.99,
    weight_decay: float = 0.0,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    betas: Any = None,
) -> Any:
    return _create("lion", locals())


def adan(
    params: Any,
    lr: float = 1e-3,
    beta1: float = 0.98,
    beta2: float = 0.92,
    beta3: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    betas: Any = None,
) -> Any:
    return _create("adan", locals())


def adafactor(
    params: Any,
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps1: Optional[float] = None,
    eps2: float = 1e-3,
    clip_threshold: float = 1.0,
    weight_decay: float = 0.0,
    scale_parameter: Optional[bool] = None,
    master_weights: bool = False,
    backend: str = "torch",
) -> Any:
    return _create("adafactor", locals())


def muon(
    params: Any,
    lr: float = 1e-3,
    momentum: float = 0.95,
    nesterov: bool = True,
    weight_decay: float = 0.1,
    ns_steps: Count = 5,
    adjust_lr_fn: str = "match_rms_adamw",
    beta1: float = 0.9,
    beta2: float = 0.95,
    eps: float = 1e-8,
    adamw_params: Optional[List[str]] = None,
    master_weights: bool = False,
    betas: Any = None,
) -> Any:
    return _create("muon", locals())


def nemo_adam(
    params: Any,
    lr: float = 1e-3,
    beta1: Optional[float] = None,
    beta2: Optional[float] = None,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    betas: Any = (0.9, 0.999),
    fused: Optional[bool] = None,
    maximize: bool = False,
    capturable: bool = False,
    decoupled_weight_decay: bool = False,
) -> Any:
    """`adam` for NeMo's factory names, whose configs hold `betas`; `beta1` or `beta2` replaces one of them."""
    return _create("nemo_adam", locals())


def nemo_te_adam(
    params: Any,
    lr: float = 1e-3,
    beta1: Optional[float] = None,
    beta2: Optional[float] = None,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    adam_w_mode: bool = True,
    bias_correction: bool = True,
    master_weights: bool = True,
    fallback: bool = False,
    betas: Any = (0.9, 0.999),
    amsgrad: bool = False,
    store_param_remainders: bool = False,
    master_weight_dtype: Any = "float32",
    exp_avg_dtype: Any = "float32",
    exp_avg_sq_dtype: Any = "float32",
) -> Any:
    """`te_adam` for NeMo's factory names, whose configs hold `betas`; `beta1` or `beta2` replaces one of them."""
    return _create("nemo_te_adam", locals())

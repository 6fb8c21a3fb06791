"""One factory per optimizer. Each also takes the shared options: a schedule, clipping and parameter groups."""

from typing import List, Optional

import nemo_run as run
from typing_extensions import Unpack

from optim_factories.factories.compose import SharedOptions, megatron_config, pytorch_config
from optim_factories.factories.registry import optimizer_factory
from optim_factories.targets import optimizers as targets
from optim_factories.targets.types import Count, Optim


@optimizer_factory("megatron", clip_grad=1.0)
def distributed_fused_adam(
    lr: float = 1e-4,
    beta1: float = 0.9,
    beta2: float = 0.95,
    eps: float = 1e-5,
    weight_decay: float = 0.1,
    precision: str = "bf16-mixed",
    use_distributed_optimizer: bool = True,
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Megatron's AdamW, with its state sharded over the data-parallel ranks. The defaults are NeMo's."""
    fields = {"adam_beta1": beta1, "adam_beta2": beta2, "adam_eps": eps}
    return megatron_config(
        "adam",
        precision,
        shared,
        lr=lr,
        weight_decay=weight_decay,
        use_distributed_optimizer=use_distributed_optimizer,
        **fields,
    )


@optimizer_factory("megatron", clip_grad=1.0)
def megatron_sgd(
    lr: float = 1e-3,
    momentum: float = 0.9,
    weight_decay: float = 0.0,
    precision: str = "bf16-mixed",
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Megatron's SGD with momentum and L2 decay. Megatron does not shard its state."""
    return megatron_config(
        "sgd",
        precision,
        shared,
        lr=lr,
        weight_decay=weight_decay,
        use_distributed_optimizer=False,
        sgd_momentum=momentum,
    )


@optimizer_factory("pytorch")
def te_adam(
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    adam_w_mode: bool = True,
    bias_correction: bool = True,
    master_weights: bool = True,
    fallback: bool = False,
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Transformer Engine's FusedAdam. Configuring it does not need TE.

    Where TE is not usable, building fails, or with `fallback=True` runs the same maths in torch and logs it.
    """
    return pytorch_config(targets.te_adam, **locals())


@optimizer_factory("pytorch")
def adam(
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Adam with L2 decay, which joins the gradient. Fused unless `foreach` is given."""
    return pytorch_config(targets.adam, **locals())


@optimizer_factory("pytorch")
def adamw(
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    amsgrad: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Adam with decoupled decay (Loshchilov and Hutter, 2017). Fused unless `foreach` is given."""
    return pytorch_config(targets.adamw, **locals())


@optimizer_factory("pytorch")
def fused_adam(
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
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Multi-tensor Adam with Apex's options. `eps_inside_sqrt` divides by sqrt(v + eps). `amsgrad` is refused."""
    return pytorch_config(targets.fused_adam, **locals())


@optimizer_factory("pytorch")
def cpu_adam(
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
    master_weights: bool = True,
    backend: str = "torch",
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """AdamW with its state and its update on the host, wherever the model is. Backends: torch, deepspeed."""
    return pytorch_config(targets.cpu_adam, **locals())


@optimizer_factory("pytorch")
def sgd(
    lr: float = 1e-3,
    momentum: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    backend: str = "torch",
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """SGD with L2 decay, and momentum or Nesterov momentum. Fused unless `foreach` is given."""
    return pytorch_config(targets.sgd, **locals())


@optimizer_factory("pytorch")
def lamb(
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
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """LAMB (You et al., 2019) by Apex's rule: the trust ratio applies to decayed tensors, or with `use_nvlamb` all."""
    return pytorch_config(targets.lamb, **locals())


@optimizer_factory("pytorch")
def novograd(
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
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """NovoGrad (Ginsburg et al., 2019) by Apex's rule. `reg_inside_moment=True` is the paper's form."""
    return pytorch_config(targets.novograd, **locals())


@optimizer_factory("pytorch")
def lion(
    lr: float = 1e-4,
    beta1: float = 0.9,
    beta2: float = 0.99,
    weight_decay: float = 0.0,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Lion (Chen et al., 2023). Every weight moves by `lr`, so use a smaller rate than for AdamW."""
    return pytorch_config(targets.lion, **locals())


@optimizer_factory("pytorch")
def adan(
    lr: float = 1e-3,
    beta1: float = 0.98,
    beta2: float = 0.92,
    beta3: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    master_weights: bool = False,
    foreach: Optional[bool] = None,
    compile: Optional[bool] = None,
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Adan (Xie et al., 2022). The betas are decay rates, as in Adam: one minus the paper's."""
    return pytorch_config(targets.adan, **locals())


@optimizer_factory("pytorch")
def adafactor(
    lr: float = 1e-2,
    beta2_decay: float = -0.8,
    eps1: Optional[float] = None,
    eps2: float = 1e-3,
    clip_threshold: float = 1.0,
    weight_decay: float = 0.0,
    scale_parameter: Optional[bool] = None,
    master_weights: bool = False,
    backend: str = "torch",
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """Adafactor (Shazeer and Stern, 2018).

    In torch's, `lr` is a cap on a relative step: a tensor moves by min(lr, 1/sqrt(t)) times its own RMS.
    `backend="transformers"` is the fixed-rate form, where `lr` is the step size itself.
    """
    return pytorch_config(targets.adafactor, **locals())


@optimizer_factory("pytorch")
def muon(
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
    **shared: Unpack[SharedOptions],
) -> run.Config[Optim]:
    """torch's Muon on the hidden matrices and AdamW (`beta1`, `beta2`, `eps`) on the rest, under one rate.

    The output head is found by itself; `adamw_params` instead lists, as globs, the matrices to keep from Muon.
    """
    return pytorch_config(targets.muon, **locals())

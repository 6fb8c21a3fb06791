"""Picks the class for checked settings, and builds it."""

from typing import Any

import torch

from optim_factories.optimizers import fused, library, rules, vendors
from optim_factories.optimizers.base import ManagedOptimizer
from optim_factories.optimizers.checkpoint import FORMAT_VERSION
from optim_factories.optimizers.te import TEAdam, te_state_options
from optim_factories.settings.catalogue import OPTIMIZERS
from optim_factories.settings.errors import OptimConfigError, refusal
from optim_factories.settings.log import logger
from optim_factories.settings.optimizer import OptimizerSettings

_CLASSES: dict[tuple[str, str], type[ManagedOptimizer]] = {
    ("adam", "te"): TEAdam,
    ("adam", "apex"): vendors.ApexAdam,
    ("adam", "deepspeed"): vendors.DeepSpeedAdam,
    ("sgd", "torch"): fused.SGD,
    ("sgd", "te"): vendors.VendorSGD,
    ("sgd", "apex"): vendors.VendorSGD,
    ("lamb", "torch"): rules.Lamb,
    ("lamb", "apex"): vendors.ApexLamb,
    ("novograd", "torch"): rules.NovoGrad,
    ("novograd", "apex"): vendors.ApexNovoGrad,
    ("lion", "torch"): rules.Lion,
    ("adan", "torch"): rules.Adan,
    ("adafactor", "torch"): library.Adafactor,
    ("adafactor", "transformers"): library.FixedRateAdafactor,
    ("muon", "torch"): library.Muon,
}


def optimizer_class(settings: OptimizerSettings, backend: str) -> type[ManagedOptimizer]:
    rule, options = OPTIMIZERS[settings.name].rule, settings.options
    if (rule, backend) != ("adam", "torch"):
        return _CLASSES[rule, backend]
    if not options.get("bias_correction", True) or options.get("eps_inside_sqrt") or options.get("compile"):
        return rules.FusedAdam
    if settings.name == "cpu_adam":
        return fused.CPUAdam
    if settings.name in ("te_adam", "fused_adam"):
        return fused.WideAdam
    return fused.Adam if settings.decay == "L2" else fused.AdamW


def require_backend(settings: OptimizerSettings) -> None:
    """Fail before the model is built if a GPU library is missing."""
    if settings.foreign is None and settings.backend in ("te", "apex") and not settings.options.get("fallback"):
        library.library_class(settings.backend, "FusedAdam")


def create_optimizer(params: Any, settings: OptimizerSettings, clip_grad: float | None = None) -> ManagedOptimizer:
    params = params if isinstance(params, torch.Tensor) else list(params)
    try:
        optimizer = _create(params, settings, settings.backend, clip_grad)
    except OptimConfigError as error:
        if not settings.options.get("fallback") or error.field != "optimizer_fn.backend":
            raise
        for key, value in te_state_options(dict(settings.options)).items():
            raise refusal(
                f"optimizer_fn.{key}", value, "only Transformer Engine has it, so there is no fallback"
            ) from error
        optimizer = _create(params, settings, "torch", clip_grad)
        logger.warning(
            "te_adam: Transformer Engine is not usable here; falling back to the same maths on %s.",
            optimizer.describe_kernel(),
        )
    else:
        logger.info("%s: backend %s, on %s.", settings.name, settings.backend, optimizer.describe_kernel())
    if any(optimizer.working_dtype(p) == torch.float16 for group in optimizer.param_groups for p in group["params"]):
        logger.warning(
            "%s keeps fp16 state for fp16 parameters, which underflows; set master_weights=True.", settings.name
        )
    return optimizer


def _create(params: Any, settings: OptimizerSettings, backend: str, clip_grad: float | None) -> ManagedOptimizer:
    rule = OPTIMIZERS[settings.name].rule
    defaults = {"foreach": None, "compile": None, **settings.options} | {
        "optimizer": settings.name,
        "rule": "fixed-rate adafactor" if backend == "transformers" else rule,
        "decay": settings.decay,
        "backend": backend,
        "clip_grad": clip_grad,
        "format_version": FORMAT_VERSION,
    }
    # torch fills the defaults into the dicts that it is given, which would leak into a second attempt.
    groups = (
        [dict(group) if isinstance(group, dict) else group for group in params] if isinstance(params, list) else params
    )
    return optimizer_class(settings, backend)(groups, defaults)

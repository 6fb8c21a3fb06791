"""Optimizers and learning-rate schedules for NeMo-Run, as lazy configs. See README.md."""

import importlib
from typing import TYPE_CHECKING, Any

from optim_factories.factories.executors import local, slurm
from optim_factories.factories.nemo_names import (
    distributed_fused_adam_with_cosine_annealing,
    pytorch_adam_with_cosine_annealing,
    pytorch_adam_with_flat_lr,
    pytorch_sgd_with_cosine_annealing,
    pytorch_sgd_with_flat_lr,
    te_adam_with_cosine_annealing,
    te_adam_with_flat_lr,
)
from optim_factories.factories.optimizers import (
    adafactor,
    adam,
    adamw,
    adan,
    cpu_adam,
    distributed_fused_adam,
    fused_adam,
    lamb,
    lion,
    megatron_sgd,
    muon,
    novograd,
    sgd,
    te_adam,
)
from optim_factories.factories.presets import (
    deepseek_v3_optim,
    llama2_7b_optim,
    olmo2_7b_optim,
    pythia_160m_optim,
    smollm2_135m_optim,
)
from optim_factories.factories.schedules import (
    cosine_annealing,
    cosine_restarts,
    flat,
    inverse_sqrt,
    linear,
    multistep,
    param_rule,
    phase,
    phases,
    polynomial,
    wsd,
)
from optim_factories.plain import build, learning_rates
from optim_factories.preflight.explain import Explanation, explain
from optim_factories.preflight.plugin import CheckPlugin
from optim_factories.preflight.validate import validate
from optim_factories.settings.errors import OptimConfigError
from optim_factories.training.job import train
from optim_factories.training.launch import JobFailed, launch, raise_if_failed

if TYPE_CHECKING:
    from optim_factories.modules.precision import ScaledFP16 as ScaledFP16
    from optim_factories.optimizers.scaler import LossScaler as LossScaler

__all__ = [
    "CheckPlugin",
    "Explanation",
    "JobFailed",
    "OptimConfigError",
    "adafactor",
    "adam",
    "adamw",
    "adan",
    "build",
    "cosine_annealing",
    "cosine_restarts",
    "cpu_adam",
    "deepseek_v3_optim",
    "distributed_fused_adam",
    "distributed_fused_adam_with_cosine_annealing",
    "explain",
    "flat",
    "fused_adam",
    "inverse_sqrt",
    "lamb",
    "launch",
    "learning_rates",
    "linear",
    "lion",
    "llama2_7b_optim",
    "local",
    "megatron_sgd",
    "multistep",
    "muon",
    "novograd",
    "olmo2_7b_optim",
    "param_rule",
    "phase",
    "phases",
    "polynomial",
    "pythia_160m_optim",
    "pytorch_adam_with_cosine_annealing",
    "pytorch_adam_with_flat_lr",
    "pytorch_sgd_with_cosine_annealing",
    "pytorch_sgd_with_flat_lr",
    "raise_if_failed",
    "sgd",
    "slurm",
    "smollm2_135m_optim",
    "te_adam",
    "te_adam_with_cosine_annealing",
    "te_adam_with_flat_lr",
    "train",
    "validate",
    "wsd",
]

_LAZY = {"LossScaler": "optim_factories.optimizers.scaler", "ScaledFP16": "optim_factories.modules.precision"}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

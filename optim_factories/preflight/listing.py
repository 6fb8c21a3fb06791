"""Every factory, what it is and where it runs, as rows for `list` and for the docs' tables."""

import inspect
from typing import Any

from optim_factories.factories import nemo_names
from optim_factories.factories.presets import PRESETS
from optim_factories.settings.catalogue import OPTIMIZERS, SCHEDULES, OptimizerSpec

_NEMO_PREFIXES = {
    "distributed_fused_adam": "distributed_fused_adam",
    "pytorch_adam": "adam",
    "te_adam": "te_adam",
    "pytorch_sgd": "sgd",
}
_EVERYWHERE = "Megatron, DDP, FSDP2"


def _where(spec: OptimizerSpec) -> str:
    return ("Megatron" if spec.path == "megatron" else "DDP, FSDP2") + "; needs a GPU" * spec.needs_gpu


def _summary(factory: Any) -> str:
    return (inspect.getdoc(factory) or "").splitlines()[0].rstrip(".")


def factory_rows() -> dict[str, list[tuple[str, str, str]]]:
    """(name, what it is, where it runs), by kind."""
    return {
        "optimizer": [(name, spec.summary, _where(spec)) for name, spec in OPTIMIZERS.items()],
        "schedule": [(name, spec.summary, _EVERYWHERE) for name, spec in SCHEDULES.items()],
        "NeMo's name": [
            (name, _summary(factory), _where(OPTIMIZERS[optimizer]))
            for name, factory in vars(nemo_names).items()
            for prefix, optimizer in _NEMO_PREFIXES.items()
            if name.startswith(f"{prefix}_with_")
        ],
        "preset": [(preset.__name__, _summary(preset), _EVERYWHERE) for preset in PRESETS],
        "part": [
            ("param_rule", "A rate multiplier or decay for names that match a glob", _EVERYWHERE),
            ("phase", "One hold or decay of `phases`", _EVERYWHERE),
        ],
        "launch": [
            ("local", "run.executor=local: this machine, torchrun for several ranks", "this machine"),
            ("slurm", "run.executor=slurm: from a login node or over SSH", "Slurm"),
            ("check_optim", "run.plugins=check_optim: the check at submission", "any executor"),
        ],
    }

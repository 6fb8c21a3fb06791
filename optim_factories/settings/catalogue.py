"""Every optimizer and schedule, with what it can do. Checks, `list`, `explain` and the docs read this."""

from dataclasses import dataclass
from typing import Literal

Path = Literal["pytorch", "megatron"]


@dataclass(frozen=True, kw_only=True)
class OptimizerSpec:
    summary: str
    rule: str
    """Optimizers with one rule keep the same state."""
    decay: Literal["L2", "decoupled"] = "decoupled"
    backends: tuple[str, ...] = ("torch",)
    path: Path = "pytorch"
    needs_gpu: bool = False


_VENDORS = ("torch", "te", "apex")

OPTIMIZERS = {
    "distributed_fused_adam": OptimizerSpec(
        summary="Megatron's AdamW, its state sharded over ranks",
        rule="adam",
        backends=("megatron",),
        path="megatron",
        needs_gpu=True,
    ),
    "megatron_sgd": OptimizerSpec(
        summary="Megatron's SGD with momentum",
        rule="sgd",
        decay="L2",
        backends=("megatron",),
        path="megatron",
        needs_gpu=True,
    ),
    "te_adam": OptimizerSpec(summary="Transformer Engine's FusedAdam", rule="adam", backends=("te",), needs_gpu=True),
    "adam": OptimizerSpec(summary="torch's fused Adam, with L2 decay", rule="adam", decay="L2", backends=_VENDORS),
    "adamw": OptimizerSpec(summary="torch's fused AdamW", rule="adam", backends=_VENDORS),
    "fused_adam": OptimizerSpec(summary="Multi-tensor Adam with Apex's options", rule="adam", backends=_VENDORS),
    "cpu_adam": OptimizerSpec(
        summary="AdamW with state and update on the host", rule="adam", backends=("torch", "deepspeed")
    ),
    "sgd": OptimizerSpec(summary="torch's fused SGD, momentum or Nesterov", rule="sgd", decay="L2", backends=_VENDORS),
    "lamb": OptimizerSpec(summary="Adam with a trust ratio per tensor", rule="lamb", backends=("torch", "apex")),
    "novograd": OptimizerSpec(summary="One second moment per tensor", rule="novograd", backends=("torch", "apex")),
    "lion": OptimizerSpec(summary="The sign of the momentum", rule="lion"),
    "adan": OptimizerSpec(summary="Adaptive Nesterov momentum", rule="adan"),
    "adafactor": OptimizerSpec(summary="Factored second moments", rule="adafactor", backends=("torch", "transformers")),
    "muon": OptimizerSpec(summary="Muon on hidden matrices, AdamW on the rest", rule="muon"),
}


@dataclass(frozen=True, kw_only=True)
class ScheduleSpec:
    summary: str
    default_floor: float = 0.0
    """`min_lr=None` as a share of the peak."""


SCHEDULES = {
    "flat": ScheduleSpec(summary="The peak throughout"),
    "cosine_annealing": ScheduleSpec(summary="Half a cosine from peak to floor", default_floor=0.1),
    "linear": ScheduleSpec(summary="A straight line from peak to floor"),
    "polynomial": ScheduleSpec(summary="A power of the remaining share"),
    "inverse_sqrt": ScheduleSpec(summary="One over the root of the step", default_floor=0.1),
    "wsd": ScheduleSpec(summary="Warm-up, stable, decay"),
    "cosine_restarts": ScheduleSpec(summary="Cosine cycles, each with a warm-up", default_floor=0.1),
    "multistep": ScheduleSpec(summary="Drops by gamma at each milestone"),
    "phases": ScheduleSpec(summary="A sequence of holds and decays"),
}


def optimizers_on(path: Path) -> str:
    return ", ".join(name for name, spec in OPTIMIZERS.items() if spec.path == path)


WRONG_PATH: dict[Path, str] = {
    "pytorch": "a PyTorch-path optimizer cannot run under MegatronStrategy; use "
    f"distributed_fused_adam_with_cosine_annealing, {optimizers_on('megatron')}",
    "megatron": "a Megatron optimizer runs only under MegatronStrategy, as in `nemo llm pretrain`; here use "
    f"pytorch_adam_with_cosine_annealing, {optimizers_on('pytorch')}",
}

"""The one interpreter: everything that builds, checks or explains a config starts from `resolve`."""

from dataclasses import dataclass
from typing import Any

from optim_factories.settings.calls import read_call
from optim_factories.settings.catalogue import Path
from optim_factories.settings.errors import Report, refusal
from optim_factories.settings.fields import check_fields
from optim_factories.settings.groups import GroupSettings, check_for_megatron, resolve_groups
from optim_factories.settings.log import same_value
from optim_factories.settings.megatron import resolve_megatron
from optim_factories.settings.optimizer import OptimizerSettings, resolve_optimizer
from optim_factories.settings.schedule import ScheduleSettings, resolve_schedule


@dataclass(frozen=True)
class Settings:
    path: Path
    optimizer: OptimizerSettings
    schedule: ScheduleSettings
    groups: GroupSettings
    clip_grad: float | None


def resolve(config: Any, report: Report) -> Settings:
    """Read an optimizer config or built module, ours or NeMo's. Use the result only if `report` has no problems."""
    call = read_call(config)
    root = dict(call.arguments)
    if "optimizer_fn" not in root and "config" not in root:
        raise refusal("optim", config, "call an optimizer factory, as in adamw(lr=3e-4)")
    megatron = "optimizer_fn" not in root
    extras = check_fields({key: root.get(key) for key in ("clip_grad", "nemo_min_lr")}, "", report)
    if megatron:
        optimizer = resolve_megatron(root["config"], report)
        extras["clip_grad"] = optimizer.options.get("clip_grad")
    else:
        optimizer = resolve_optimizer(root["optimizer_fn"], report)
        if optimizer.foreign is not None and extras.get("clip_grad"):
            remedy = "it needs one of this package's optimizers; use the trainer's gradient_clip_val"
            report.error("clip_grad", extras["clip_grad"], remedy)
        if not call.ours and (root.pop("scale_lr_cond", None), root.pop("lr_mult", 1.0)) != (None, 1.0):
            report.warn("NeMo's PytorchOptimizerModule ignores scale_lr_cond and lr_mult.")
    schedule = resolve_schedule(root.get("lr_scheduler"), report)
    groups = resolve_groups(root, megatron, report)
    if megatron and "weight_decay" in optimizer.options:
        check_for_megatron(groups, optimizer.weight_decay, report)
    if "lr" in optimizer.options:
        _warn_of_moved_floor(schedule, optimizer.lr, extras.get("nemo_min_lr"), report)
    return Settings("megatron" if megatron else "pytorch", optimizer, schedule, groups, extras.get("clip_grad") or None)


def _warn_of_moved_floor(schedule: ScheduleSettings, peak: float, nemo_floor: float | None, report: Report) -> None:
    follows_peak = schedule.name == "cosine_annealing" and "min_lr" not in schedule.options
    if follows_peak and nemo_floor is not None and not same_value(nemo_floor, 0.1 * peak):
        report.warn(
            f"The peak is now {peak:g}, so the default floor is {0.1 * peak:g}; NeMo's factory would keep "
            f"{nemo_floor:g}. Set lr_scheduler.min_lr to choose."
        )

"""Bytes of optimizer state on the fullest rank: moments and master weights, not weights, gradients or counters."""

import math

import torch
from torch import Tensor

from optim_factories.core.declarations import Shape
from optim_factories.core.resolve import Settings
from optim_factories.core.update import Update
from optim_factories.groups.matrices import layout_in_run
from optim_factories.groups.roles import Members, Role
from optim_factories.runtime.sharding import Placement
from optim_factories.runtime.slots import slots_of, working_dtype


def state_bytes(settings: Settings, members: Members, world_size: int) -> dict[str, int]:
    """Returns the bytes for each way to run in parallel. Empty for an optimizer whose arithmetic is not known here."""
    optimizer = settings.optimizer
    if optimizer.update is None:
        return {}
    if settings.path == "megatron":
        ranks = world_size if optimizer.options["use_distributed_optimizer"] else 1
        count = sum(entry.param.numel() for entry, _ in members)
        each, _ = megatron_bytes(settings, optimizer.options["precision"], (), Role())
        return {"Megatron": math.ceil(count / ranks) * each}
    totals = {"DDP": 0, "FSDP2": 0}
    for entry, role in members:
        param, layout = entry.param, layout_in_run(entry, settings)
        each, statistics = _slot_bytes(role.route_in(settings).update, param, Placement(param.shape, layout=layout))
        rows, *others = param.shape or (1,)
        totals["DDP"] += param.numel() * each + statistics
        totals["FSDP2"] += math.ceil(rows / world_size) * math.prod(others) * each + statistics
    return totals


def megatron_bytes(settings: Settings, precision: str, shape: Shape, role: Role) -> tuple[int, int]:
    """Returns the bytes for each element that a rank owns, and for the statistics, which every rank has."""
    options = settings.optimizer.options
    master = 0 if precision == "fp32" else _width(options.get("main_params_dtype", "float32"))
    if settings.path != "megatron":
        each, statistics = _slot_bytes(role.route_in(settings).update, torch.empty(0), Placement(shape))
        return master + each, statistics
    if "betas" in options:
        return master + sum(_width(options.get(key, "float32")) for key in ("exp_avg_dtype", "exp_avg_sq_dtype")), 0
    return master + (4 if options["momentum"] else 0), 0


def _slot_bytes(update: Update, param: Tensor, placement: Placement) -> tuple[int, int]:
    """Returns the bytes per element, and those of the statistics. A meta parameter stands for one on a GPU."""
    slots, width = slots_of(update, param, placement), working_dtype(update, param).itemsize
    each = sum(_width(slot.dtype) if slot.dtype else width for slot in slots if slot.shape is None)
    return each, width * sum(math.prod(slot.shape) for slot in slots if slot.shape)


def _width(dtype_name: str) -> int:
    return getattr(torch, dtype_name).itemsize

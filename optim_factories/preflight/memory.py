"""Bytes of optimizer state on the fullest rank: moments and master weights, not weights, gradients or counters."""

import math

import torch
from torch import Tensor

from optim_factories.core.declarations import Shape
from optim_factories.core.resolve import Settings
from optim_factories.core.update import Update, route_for
from optim_factories.runtime.batch import Group
from optim_factories.runtime.slots import slots_of, working_dtype


def state_bytes(settings: Settings, groups: list[Group], world_size: int) -> dict[str, int]:
    """Returns the bytes for each way to run in parallel. Empty for an optimizer whose arithmetic is not known here."""
    optimizer, routes = settings.optimizer, settings.optimizer.routes
    if optimizer.update is None:
        return {}
    if settings.path == "megatron":
        ranks = world_size if optimizer.options["use_distributed_optimizer"] else 1
        count = sum(param.numel() for group in groups for param in group["params"])
        each, _ = megatron_bytes(settings, optimizer.options["precision"], (), 0)
        return {"Megatron": math.ceil(count / ranks) * each}
    totals = {"DDP": 0, "FSDP2": 0}
    for group, param in ((each, param) for each in groups for param in each["params"]):
        each, statistics = _slot_bytes(routes[route_for(routes, group, param.shape)].update, param, param.shape)
        rows, *others = param.shape or (1,)
        totals["DDP"] += param.numel() * each + statistics
        totals["FSDP2"] += math.ceil(rows / world_size) * math.prod(others) * each + statistics
    return totals


def megatron_bytes(settings: Settings, precision: str, shape: Shape, route: int) -> tuple[int, int]:
    """Returns the bytes for each element that a rank owns, and for the statistics, which every rank has."""
    options = settings.optimizer.options
    master = 0 if precision == "fp32" else _width(options.get("main_params_dtype", "float32"))
    if settings.path != "megatron":
        each, statistics = _slot_bytes(settings.optimizer.routes[route].update, torch.empty(0), shape)
        return master + each, statistics
    if "betas" in options:
        return master + sum(_width(options.get(key, "float32")) for key in ("exp_avg_dtype", "exp_avg_sq_dtype")), 0
    return master + (4 if options["momentum"] else 0), 0


def _slot_bytes(update: Update, param: Tensor, shape: Shape) -> tuple[int, int]:
    """Returns the bytes per element, and those of the statistics. A meta parameter stands for one on a GPU."""
    slots, width = slots_of(update, param, shape), working_dtype(update, param).itemsize
    each = sum(_width(slot.dtype) if slot.dtype else width for slot in slots if slot.shape is None)
    return each, width * sum(math.prod(slot.shape) for slot in slots if slot.shape)


def _width(dtype_name: str) -> int:
    return getattr(torch, dtype_name).itemsize

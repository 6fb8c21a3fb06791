"""Bytes of optimizer state on the fullest rank: moments and master weights, not weights, gradients or counters."""

import math

import torch
from torch import Tensor

from optim_factories.core.resolve import Settings
from optim_factories.core.settings import OptimizerSettings
from optim_factories.core.update import Update
from optim_factories.runtime.batch import MASTER, Group, keeps_master, working_dtype


def state_bytes(settings: Settings, groups: list[Group], world_size: int) -> dict[str, int]:
    """By how the run is parallel. Empty for an optimizer whose arithmetic is not known here."""
    optimizer, update = settings.optimizer, settings.optimizer.update
    if update is None:
        return {}
    if settings.path == "megatron":
        ranks = world_size if optimizer.options["use_distributed_optimizer"] else 1
        count = sum(param.numel() for group in groups for param in group["params"])
        return {"Megatron": math.ceil(count / ranks) * _megatron_bytes(optimizer)}
    updates = [update if group.get(update.matrix_key or "", True) else update.for_the_rest() for group in groups]
    params = [(own, param) for own, group in zip(updates, groups, strict=True) for param in group["params"]]
    return {
        name: sum(_tensor_bytes(own, param, shards) for own, param in params)
        for name, shards in (("DDP", 1), ("FSDP2", world_size))
    }


def _width(dtype_name: str) -> int:
    return getattr(torch, dtype_name).itemsize


def _megatron_bytes(optimizer: OptimizerSettings) -> int:
    options = optimizer.options
    if "betas" in options:
        moments = sum(_width(options.get(key, "float32")) for key in ("exp_avg_dtype", "exp_avg_sq_dtype"))
    else:
        moments = 4 * bool(options["momentum"])
    return moments + (options["precision"] != "fp32") * _width(options.get("main_params_dtype", "float32"))


def _tensor_bytes(update: Update, param: Tensor, shards: int) -> int:
    shape, narrow, width = tuple(param.shape), update.narrow_state(), working_dtype(update, param).itemsize
    rows = shape[0] if shape else 1
    elements = param.numel() // max(rows, 1) * math.ceil(rows / shards)
    # A meta model stands for one on a GPU, whose fp32 weights an update on the host copies too.
    keys = (*update.state_for(shape), *[MASTER] * keeps_master(update, param))
    statistics = sum(math.prod(size) for size in update.statistics_for(shape).values() if size)
    return elements * sum(_width(narrow[key]) if key in narrow else width for key in keys) + statistics * width

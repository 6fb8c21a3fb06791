"""Bytes of optimizer state on the fullest rank: moments and master weights, not weights, gradients or counters."""

import math

import torch
from torch import Tensor

from optim_factories.core.resolve import Settings
from optim_factories.core.update import Shape, Update
from optim_factories.runtime.batch import MASTER, Group, keeps_master, working_dtype


def state_bytes(settings: Settings, groups: list[Group], world_size: int) -> dict[str, int]:
    """By how the run is parallel. Empty for an optimizer whose arithmetic is not known here."""
    optimizer, update = settings.optimizer, settings.optimizer.update
    if update is None:
        return {}
    if settings.path == "megatron":
        ranks = world_size if optimizer.options["use_distributed_optimizer"] else 1
        count = sum(param.numel() for group in groups for param in group["params"])
        return {
            "Megatron": math.ceil(count / ranks)
            * megatron_bytes(settings, optimizer.options["precision"], (), False)[0]
        }
    updates = [update if group.get(update.matrix_key or "", True) else update.for_the_rest() for group in groups]
    params = [(own, param) for own, group in zip(updates, groups, strict=True) for param in group["params"]]
    return {
        name: sum(_tensor_bytes(own, param, shards) for own, param in params)
        for name, shards in (("DDP", 1), ("FSDP2", world_size))
    }


def _width(dtype_name: str) -> int:
    return getattr(torch, dtype_name).itemsize


def megatron_bytes(settings: Settings, precision: str, shape: Shape, is_matrix: bool) -> tuple[int, int]:
    """For each element that a rank owns, and for the statistics, which every rank has."""
    options, update = settings.optimizer.options, settings.optimizer.update
    master = (precision != "fp32") * _width(options.get("main_params_dtype", "float32"))
    if settings.path == "megatron":
        moments = sum(_width(options.get(key, "float32")) for key in ("exp_avg_dtype", "exp_avg_sq_dtype"))
        return master + (moments if "betas" in options else 4 * bool(options["momentum"])), 0
    assert update is not None
    own = update.for_the_rest() if update.matrix_key and not is_matrix else update
    return master + _element_bytes(own, own.state_for(shape), 4), 4 * _statistics(own, shape)


def _element_bytes(update: Update, keys: tuple[str, ...], width: int) -> int:
    narrow = update.narrow_state()
    return sum(_width(narrow[key]) if key in narrow else width for key in keys)


def _statistics(update: Update, shape: Shape) -> int:
    return sum(math.prod(size) for size in update.statistics_for(shape).values() if size)


def _tensor_bytes(update: Update, param: Tensor, shards: int) -> int:
    shape, width = tuple(param.shape), working_dtype(update, param).itemsize
    rows = shape[0] if shape else 1
    elements = param.numel() // max(rows, 1) * math.ceil(rows / shards)
    # A meta model stands for one on a GPU, whose fp32 weights an update on the host copies too.
    keys = (*update.state_for(shape), *[MASTER] * keeps_master(update, param))
    return elements * _element_bytes(update, keys, width) + _statistics(update, shape) * width

"""Bytes of optimizer state on the fullest rank: moments and master weights, not weights, gradients or counters."""

import math
from typing import Any

from torch import Tensor

from optim_factories.optimizers.base import LOW_PRECISION
from optim_factories.optimizers.create import optimizer_class
from optim_factories.settings.optimizer import OptimizerSettings

_MOMENTS = {"adam": 2, "lamb": 2, "novograd": 1, "lion": 1, "adan": 4, "muon": 2, "sgd": 1, "adafactor": 1}
_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "uint8": 1}


def state_bytes(optimizer: OptimizerSettings, groups: list[dict[str, Any]], world_size: int) -> dict[str, int]:
    """By how the run is parallel. Empty for an optimizer that is not in the catalogue."""
    if optimizer.spec is None:
        return {}
    params = [(param, group.get("use_muon", False)) for group in groups for param in group["params"]]
    if optimizer.spec.path == "megatron":
        ranks = world_size if optimizer.options["use_distributed_optimizer"] else 1
        return {"Megatron": math.ceil(sum(p.numel() for p, _ in params) / ranks) * _megatron_bytes(optimizer)}
    return {
        name: sum(_tensor_bytes(optimizer, param, on_muon, shards) for param, on_muon in params)
        for name, shards in (("DDP", 1), ("FSDP2", world_size))
    }


def _adam_bytes(options: Any) -> int:
    return sum(_BYTES[options.get(key, "float32")] for key in ("exp_avg_dtype", "exp_avg_sq_dtype"))


def _megatron_bytes(optimizer: OptimizerSettings) -> int:
    options = optimizer.options
    moments = _adam_bytes(options) if "betas" in options else 4 * bool(options["momentum"])
    return moments + (options["precision"] != "fp32") * _BYTES[options.get("main_params_dtype", "float32")]


def _tensor_bytes(optimizer: OptimizerSettings, param: Tensor, on_muon: bool, shards: int) -> int:
    assert optimizer.spec is not None
    options, rule = optimizer.options, optimizer.spec.rule
    rows = param.shape[0] if param.ndim else 1
    elements = param.numel() // max(rows, 1) * math.ceil(rows / shards)
    low = param.dtype in LOW_PRECISION
    widened = low and (options.get("master_weights") or optimizer_class(optimizer, optimizer.backend).always_fp32_state)
    width = 4 if widened else param.element_size()
    # cpu_adam also copies fp32 weights that live on a GPU, which is what a meta model stands for.
    has_master = options.get("master_weights") and (low or (optimizer.name == "cpu_adam" and not param.is_cpu))
    master_width = 2 if options.get("store_param_remainders") else _BYTES[options.get("master_weight_dtype", "float32")]
    master = elements * master_width if has_master else 0

    if optimizer.name == "te_adam" and width == 4:
        return master + elements * _adam_bytes(options)
    if rule == "adafactor" and param.ndim > 1:  # the factors are not sharded
        return master + width * math.prod(param.shape[:-2]) * (param.shape[-2] + param.shape[-1])
    if rule == "sgd" and not options.get("momentum") and optimizer.backend == "torch":
        return master
    return master + elements * width * (_MOMENTS[rule] + bool(options.get("amsgrad")) - on_muon)

"""What each named setting may be. A name means the same everywhere, so one table checks them all."""

import math
import numbers
import re
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

from optim_factories.settings.errors import Report, suggest

Check = Callable[[Any], Any]
"""Returns the value in its proper type, or raises ValueError with the remedy."""

DECAY_SHAPES = ("linear", "cosine", "1-sqrt")
PARAMETER_KINDS = ("biases", "norms", "embeddings")
NEMO_GROUPS = "nemo"

_PRECISIONS = {
    **dict.fromkeys(("bf16", "bf16-mixed", "bf16-true"), "bf16"),
    **dict.fromkeys(("16", "16-mixed", "16-true", "fp16", "fp16-mixed"), "fp16"),
    **dict.fromkeys(("32", "32-true", "fp32"), "fp32"),
}


def number(wanted: str, accepts: Callable[[float], bool]) -> Check:
    def check(value: Any) -> float:
        # Text is allowed because PyYAML reads 1e-4 as a string.
        try:
            result = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            result = math.nan
        if not (math.isfinite(result) and accepts(result)):
            raise ValueError(f"use {wanted}")
        return result

    return check


def count(least: int) -> Check:
    as_float = number(f"a whole number, {least} or more", lambda x: x >= least and x.is_integer())

    def check(value: Any) -> int:
        result = as_float(value)
        return int(value) if isinstance(value, numbers.Integral) else int(result)

    return check


def optional(check: Check) -> Check:
    def check_unless_none(value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.lower() in ("none", "null")):
            return None
        return check(value)

    return check_unless_none


def choice(*names: str) -> Check:
    def check(value: Any) -> str:
        if value not in names:
            raise ValueError(suggest(str(value), names))
        return str(value)

    return check


def flag(value: Any) -> bool:
    spelled = str(value).lower()
    if spelled not in ("true", "false", "1", "0"):
        raise ValueError("use True or False")
    return spelled in ("true", "1")


def text(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("use non-empty text")
    return value


def sequence(check: Check, example: str) -> Check:
    def check_each(value: Any) -> tuple[Any, ...]:
        if isinstance(value, (str, Mapping)) or not hasattr(value, "__iter__"):
            raise ValueError(f"use a list, such as {example}")
        return tuple(check(item) for item in value)

    return check_each


def precision(value: Any) -> str:
    """Lightning's and NeMo's spellings, as bf16, fp16 or fp32."""
    return _PRECISIONS[choice(*_PRECISIONS)(str(value))]


def _milestones(value: Any) -> tuple[int, ...]:
    steps = sequence(count(1), "[60000, 80000]")(value)
    if any(earlier >= later for earlier, later in pairwise(steps)):
        raise ValueError("list the milestones in increasing order, each once")
    return steps


def _no_decay(value: Any) -> tuple[str, ...]:
    # NeMo-Run splits a factory call on commas, so "biases+norms" is a list too.
    words = re.findall(r"\w+", value) if isinstance(value, str) else sequence(text, "['biases']")(value or ())
    plurals = {"bias": "biases", "norm": "norms", "embedding": "embeddings"}
    kind = choice(*PARAMETER_KINDS, NEMO_GROUPS)
    kinds = {kind(plurals.get(word, word)) for word in words if word.lower() != "none"}
    if NEMO_GROUPS in kinds and len(kinds) > 1:
        raise ValueError(f"'{NEMO_GROUPS}' stands alone; list the kinds instead: {', '.join(PARAMETER_KINDS)}")
    return tuple(sorted(kinds))


def _dtype_name(value: Any) -> str:
    return choice("float32", "bfloat16", "float16", "uint8")(str(value).removeprefix("torch."))


def _condition(value: Any) -> Any:
    if not (callable(value) or hasattr(value, "__fn_or_cls__")):
        raise ValueError("use a function of (name, parameter)")
    return value


positive = number("a finite number above 0", lambda x: x > 0)
non_negative = number("a finite number, 0 or more", lambda x: x >= 0)
_beta = number("a number from 0 up to, but not including, 1", lambda x: 0 <= x < 1)
_share = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
_positive_share = number("a number above 0, at most 1", lambda x: 0 < x <= 1)
_at_least_one = number("a number, 1 or more", lambda x: x >= 1)

_NAMES_BY_CHECK: list[tuple[Check, str]] = [
    (positive, "lr max_lr eps adam_eps eps2 power initial_loss_scale min_loss_scale"),
    (optional(positive), "eps1 loss_scale"),
    (non_negative, "lr_mult bias_lr_mult weight_decay wd"),
    (optional(non_negative), "min_lr nemo_min_lr end_lr end_factor clip_grad max_grad_norm bias_weight_decay"),
    (_beta, "beta1 beta2 beta3 adam_beta1 adam_beta2 momentum sgd_momentum"),
    (sequence(_beta, "[0.9, 0.95]"), "betas"),
    (_share, "dampening warmup_factor"),
    (optional(_share), "warmup_ratio"),
    (_positive_share, "gamma peak_decay"),
    (optional(_positive_share), "decay_ratio ratio"),
    (_at_least_one, "cycle_mult clip_threshold"),
    (number("a number below 0", lambda x: x < 0), "beta2_decay"),
    (count(1), "frequency loss_scale_window hysteresis ns_steps nodes batch_size seq_length world_size"),
    (count(1), "val_every checkpoint_every"),
    (count(0), "seed retries"),
    (optional(count(0)), "warmup_steps warmup_tokens constant_steps constant_tokens"),
    (optional(count(1)), "max_steps max_tokens tokens_per_step decay_steps decay_tokens cycle_steps cycle_tokens"),
    (optional(count(1)), "steps tokens gpus_per_node ntasks_per_node cpus_per_task port"),
    (optional(_milestones), "milestones milestone_tokens"),
    (flag, "amsgrad maximize capturable nesterov master_weights adam_w_mode bias_correction eps_inside_sqrt fallback"),
    (flag, "grad_averaging use_nvlamb reg_inside_moment init_zero decoupled_weight_decay store_param_remainders"),
    (flag, "megatron bf16 fp16 use_distributed_optimizer use_precision_aware_optimizer"),
    (optional(flag), "foreach fused compile scale_parameter"),
    (choice("step", "epoch"), "interval"),
    (choice("linear", "constant"), "warmup_method"),
    (choice(*DECAY_SHAPES), "decay_shape"),
    (choice("hold", *DECAY_SHAPES), "shape"),
    (choice("match_rms_adamw", "original"), "adjust_lr_fn"),
    (text, "pattern backend"),
    (_dtype_name, "master_weight_dtype main_params_dtype exp_avg_dtype exp_avg_sq_dtype"),
    (optional(sequence(text, "['lm_head.*']")), "adamw_params"),
    (precision, "precision"),
    (_no_decay, "no_decay"),
    (optional(_condition), "no_weight_decay_cond scale_lr_cond"),
]
FIELDS: dict[str, Check] = {name: check for check, names in _NAMES_BY_CHECK for name in names.split()}


def check_fields(
    values: Mapping[str, Any], prefix: str, report: Report, checks: Mapping[str, Check] = FIELDS
) -> dict[str, Any]:
    """The values in their proper types. A bad one is reported and left out; a name with no check passes as it is."""
    checked = {}
    for name, value in values.items():
        try:
            checked[name] = checks[name](value) if name in checks else value
        except ValueError as error:
            report.error(prefix + name, value, str(error))
    return checked

"""Checked settings of the parameter groups."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from optim_factories.settings.errors import Report
from optim_factories.settings.fields import FIELDS, NEMO_GROUPS, check_fields, non_negative, optional
from optim_factories.settings.records import resolve_records

DEFAULT_NO_DECAY = ("biases", "norms")
Condition = Callable[[str, Any], bool]


@dataclass(frozen=True)
class ParamRule:
    pattern: str
    lr_mult: float = 1.0
    weight_decay: float | None = None


RULE_FIELDS = FIELDS | {"weight_decay": optional(non_negative)}


@dataclass(frozen=True)
class GroupSettings:
    no_decay: tuple[str, ...] = DEFAULT_NO_DECAY
    param_rules: tuple[ParamRule, ...] = ()
    bias_lr_mult: float = 1.0
    bias_weight_decay: float | None = None
    no_weight_decay_cond: Condition | None = None
    scale_lr_cond: Condition | None = None
    lr_mult: float = 1.0


def resolve_groups(root: Mapping[str, Any], megatron: bool, report: Report) -> GroupSettings:
    plain = {key: root[key] for key in GroupSettings.__annotations__ if key in root and key != "param_rules"}
    # NeMo's own modules have no `no_decay`.
    values = check_fields({"no_decay": NEMO_GROUPS} | plain, "", report)
    condition = values.get("no_weight_decay_cond")
    if getattr(condition, "follows_no_decay", False):
        values["no_weight_decay_cond"] = None
    elif condition is not None or not megatron:  # on NeMo's PyTorch path, None decays everything
        if values.get("no_decay", ()) not in ((), DEFAULT_NO_DECAY, (NEMO_GROUPS,)):
            report.error("no_decay", root["no_decay"], "no_weight_decay_cond replaces it; set only one of the two")
        values["no_decay"] = ()
    if values.get("lr_mult", 1.0) != 1.0 and root.get("scale_lr_cond") is None:
        report.error(
            "lr_mult", values["lr_mult"], "it applies where scale_lr_cond is true; set that, or use param_rules"
        )
    rules = resolve_records(ParamRule, "param_rule", root.get("param_rules"), "param_rules", report, RULE_FIELDS)
    return GroupSettings(**values, param_rules=rules)


def check_for_megatron(groups: GroupSettings, weight_decay: float, report: Report) -> None:
    """Megatron groups by two yes-or-no questions: is the rate scaled, and is there decay."""
    multipliers = {"lr_mult": groups.lr_mult, "bias_lr_mult": groups.bias_lr_mult}
    decays = {"bias_weight_decay": groups.bias_weight_decay}
    for index, rule in enumerate(groups.param_rules):
        multipliers[f"param_rules[{index}].lr_mult"] = rule.lr_mult
        decays[f"param_rules[{index}].weight_decay"] = rule.weight_decay
    scaled = [(field, value) for field, value in multipliers.items() if value != 1.0]
    for field, value in scaled:
        if value != scaled[0][1]:
            first = "{} is {}".format(*scaled[0])
            report.error(field, value, f"Megatron takes one rate multiplier besides 1, and {first}; use the same")
    for field, decay in decays.items():
        if decay not in (None, 0.0, weight_decay):
            report.error(field, decay, f"Megatron's decay is on or off; use 0 or config.weight_decay ({weight_decay})")

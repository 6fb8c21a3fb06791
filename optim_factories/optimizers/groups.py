"""Gives each parameter its rate multiplier and decay, and gathers equals into groups."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from optim_factories.optimizers.base import is_flattened
from optim_factories.optimizers.parameters import Entry, list_parameters, output_heads
from optim_factories.settings.errors import Report, refusal
from optim_factories.settings.fields import NEMO_GROUPS
from optim_factories.settings.groups import GroupSettings
from optim_factories.settings.resolve import Settings


class Role(NamedTuple):
    """Why a parameter is treated as it is. Groups form by role and not by value, so a new value keeps the groups."""

    on_muon: bool = False
    rule: int = -1
    scaled: bool = False
    own_bias: bool = False
    exempt: bool = False

    def lr_mult(self, groups: GroupSettings) -> float:
        by_rule = groups.param_rules[self.rule].lr_mult if self.rule >= 0 else 1.0
        return by_rule * (groups.lr_mult if self.scaled else 1.0) * (groups.bias_lr_mult if self.own_bias else 1.0)

    def weight_decay(self, groups: GroupSettings, default: float) -> float:
        if self.rule >= 0 and (by_rule := groups.param_rules[self.rule].weight_decay) is not None:
            return by_rule
        if self.own_bias and groups.bias_weight_decay is not None:
            return groups.bias_weight_decay
        return 0.0 if self.exempt else default

    def label(self, groups: GroupSettings) -> str:
        parts = ["Muon"] * self.on_muon + ([groups.param_rules[self.rule].pattern] if self.rule >= 0 else [])
        parts += ["scale_lr_cond"] * self.scaled + ["biases"] * self.own_bias + ["no_decay"] * self.exempt
        return ", ".join(parts) or "default"


def _matcher(pattern: str) -> Callable[[str], Any]:
    return re.compile(fnmatch.translate(pattern)).match


def assign_roles(entries: list[Entry], groups: GroupSettings, megatron: bool) -> list[Role]:
    matchers = [_matcher(rule.pattern) for rule in groups.param_rules]
    biases_differ = groups.bias_lr_mult != 1.0 or groups.bias_weight_decay is not None
    roles = []
    for entry in entries:
        # Conditions written for NeMo's Megatron module expect the names that Megatron passes.
        name = entry.raw_name if megatron else entry.name
        if groups.no_weight_decay_cond is not None:
            exempt = bool(groups.no_weight_decay_cond(name, entry.param))
        elif groups.no_decay == (NEMO_GROUPS,):
            exempt = name.endswith(".bias") or entry.param.ndim == 1 if megatron else "bias" in name
        else:
            exempt = entry.kind in groups.no_decay
        rule = next((i for i, matches in enumerate(matchers) if any(map(matches, entry.names))), -1) if matchers else -1
        scaled = groups.scale_lr_cond is not None and bool(groups.scale_lr_cond(name, entry.param))
        roles.append(Role(False, rule, scaled, biases_differ and entry.kind == "biases", exempt))
    return roles


def check_rules(
    groups: GroupSettings, trainable: Sequence[str], frozen: Sequence[str], rules_used: set[int], report: Report
) -> None:
    for index, rule in enumerate(groups.param_rules):
        if index in rules_used:
            continue
        field, matches = f"param_rules[{index}].pattern", _matcher(rule.pattern)
        if any(map(matches, trainable)):
            report.warn(f"{field}={rule.pattern!r} has no effect: an earlier rule takes every parameter it matches.")
        elif any(map(matches, frozen)):
            report.warn(f"{field}={rule.pattern!r} has no effect: it matches only frozen parameters.")
        else:
            report.error(field, rule.pattern, _no_match(rule.pattern, trainable))


def _no_match(pattern: str, names: Iterable[str]) -> str:
    # One name for each run of numbered layers keeps the search short and the suggestions distinct.
    examples = list({re.sub(r"\d+", "0", name): name for name in names}.values())
    core = pattern.strip("*.")
    near = [name for name in examples if core in name][:3] or difflib.get_close_matches(core, examples, 3, cutoff=0)
    return f"it matches no parameter (a pattern is a glob on the whole name); near names: {', '.join(near)}"


def names_of(entries: list[Entry], trainable: bool) -> list[str]:
    return [name for entry in entries if entry.param.requires_grad == trainable for name in entry.names]


def group_parameters(model: nn.Module, settings: Settings, report: Report) -> list[dict[str, Any]]:
    """Parameter groups as torch's optimizers take them, with `param_names` and a `label`."""
    if not isinstance(model, nn.Module):
        raise refusal("model", type(model).__name__, "pass the module itself: groups are formed by its names")
    groups, optimizer = settings.groups, settings.optimizer
    everything = list_parameters(model)
    entries = [entry for entry in everything if entry.param.requires_grad]
    if not entries:
        raise refusal("model", type(model).__name__, "it has no trainable parameters; unfreeze some")
    if {"norms", "embeddings"} & set(groups.no_decay) and any(is_flattened(entry.param) for entry in entries):
        remedy = "FSDP1 flattens parameters, which hides their kinds; use no_decay='biases', or FSDP2"
        report.error("no_decay", list(groups.no_decay), remedy)
    roles = assign_roles(entries, groups, settings.path == "megatron")
    if groups.param_rules:
        check_rules(groups, names_of(entries, True), names_of(everything, False), {role.rule for role in roles}, report)
    if optimizer.name == "muon":
        hidden = _hidden_matrices(model, everything, optimizer.options["adamw_params"], report)
        roles = [role._replace(on_muon=id(entry) in hidden) for entry, role in zip(entries, roles, strict=True)]

    members: dict[Role, list[Entry]] = defaultdict(list)
    if settings.path == "pytorch" and (groups.no_decay in ((NEMO_GROUPS,), ()) and optimizer.name != "muon"):
        # NeMo always makes these two, even if empty, and its checkpoints have to fit.
        members.update({Role(): [], Role(exempt=True): []})
    for entry, role in zip(entries, roles, strict=True):
        members[role].append(entry)
    return [
        {
            "params": [entry.param for entry in members[role]],
            "param_names": [entry.name for entry in members[role]],
            "label": role.label(groups),
            "lr_mult": role.lr_mult(groups),
            "lr": optimizer.lr * role.lr_mult(groups),
            "weight_decay": role.weight_decay(groups, optimizer.weight_decay),
        }
        | ({"use_muon": role.on_muon} if optimizer.name == "muon" else {})
        for role in sorted(members)
    ]


def _hidden_matrices(
    model: nn.Module, entries: list[Entry], patterns: Sequence[str] | None, report: Report
) -> set[int]:
    matrices = [entry for entry in entries if entry.kind == "weights" and entry.param.ndim == 2]
    if patterns is None:
        heads = output_heads(model, entries)
        return {id(entry) for entry in matrices if heads.isdisjoint(map(id, entry.owners))}
    names = [name for entry in entries for name in entry.names]
    for pattern in patterns:
        matches = _matcher(pattern)
        if not any(map(matches, names)):
            report.error("optimizer_fn.adamw_params", pattern, _no_match(pattern, names))
        matrices = [entry for entry in matrices if not any(map(matches, entry.names))]
    return set(map(id, matrices))

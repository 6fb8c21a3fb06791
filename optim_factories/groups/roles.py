"""Gives each parameter its rate multiplier and decay, and gathers equals into groups."""

import difflib
import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from optim_factories.core.declarations import HIDDEN
from optim_factories.core.errors import Report, refusal
from optim_factories.core.groups import NEMO_GROUPS, GroupSettings
from optim_factories.core.resolve import Settings
from optim_factories.groups.heads import head_entries
from optim_factories.groups.layers import NO_BLOCKS, Place, depths_of, places_of
from optim_factories.groups.parameters import Entry, list_parameters


class Role(NamedTuple):
    """Why a parameter is treated as it is. Groups form by role and not by value, so a new value keeps the groups."""

    route: int = 0
    rule: int = -1
    scaled: bool = False
    own_bias: bool = False
    exempt: bool = False
    depth: int = 0
    """The power of `layer_decay`."""

    def lr_mult(self, groups: GroupSettings) -> float:
        by_rule = groups.param_rules[self.rule].lr_mult if self.rule >= 0 else 1.0
        by_kind = (groups.lr_mult if self.scaled else 1.0) * (groups.bias_lr_mult if self.own_bias else 1.0)
        return by_rule * by_kind * (groups.layer_decay or 1.0) ** self.depth

    def own_decay(self, groups: GroupSettings) -> float | None:
        """Returns its weight decay, or None if it takes the optimizer's."""
        if self.rule >= 0 and (by_rule := groups.param_rules[self.rule].weight_decay) is not None:
            return by_rule
        if self.own_bias and groups.bias_weight_decay is not None:
            return groups.bias_weight_decay
        return 0.0 if self.exempt else None

    def as_group(self, settings: Settings) -> dict[str, Any]:
        groups, optimizer, own = settings.groups, settings.optimizer, self.own_decay(settings.groups)
        decay, multiplier = optimizer.weight_decay if own is None else own, self.lr_mult(groups)
        group = {
            "label": self._label(settings),
            "lr_mult": multiplier,
            "lr": optimizer.lr * multiplier,
            "weight_decay": decay,
        }
        if (final := groups.final_weight_decay) is not None:
            if own is not None:  # in proportion, where there is one
                final = own * final / optimizer.weight_decay if optimizer.weight_decay else own
            group.update(
                initial_weight_decay=decay, final_weight_decay=final, weight_decay_shape=groups.weight_decay_shape
            )
        return group | dict(optimizer.routes[self.route].marks)

    def _label(self, settings: Settings) -> str:
        reasons = (
            self.route and type(settings.optimizer.routes[self.route].update).__name__,
            self.rule >= 0 and settings.groups.param_rules[self.rule].pattern,
            self.scaled and "scale_lr_cond",
            self.own_bias and "biases",
            self.exempt and "no_decay",
            self.depth and f"layer_decay^{self.depth}",
        )
        return ", ".join(str(reason) for reason in reasons if reason) or "default"


class Survey(NamedTuple):
    """What checking the settings needs to know of a model. Those of its parts add up, as for pipeline stages."""

    trainable: list[str]
    frozen: list[str]
    rules_used: list[int]
    places: list[Place]


def _matcher(pattern: str) -> Callable[[str], object]:
    return re.compile(fnmatch.translate(pattern)).match


def is_flattened(param: Tensor) -> bool:
    return hasattr(param, "_fsdp_flattened") or hasattr(param, "_is_flat_param")


def assign_roles(
    parts: Sequence[tuple[nn.Module, list[Entry]]],
    settings: Settings,
    report: Report,
    with_other_ranks: Callable[[Survey], Survey] = lambda survey: survey,
    under_megatron: bool = False,
) -> list[tuple[Entry, Role]]:
    """Gives each trainable parameter of a model's parts a role. Problems are judged on the whole model."""
    groups, routes, entries = settings.groups, settings.optimizer.routes, []
    routed: dict[int, int] = {}
    places: list[Place] = []
    for model, listed in parts:
        entries += listed
        places += places_of(model, listed) if groups.layer_decay else [None] * len(listed)
        for index, route in enumerate(routes):
            if route.takes == HIDDEN:
                routed |= dict.fromkeys(_hidden_matrices(model, listed, route.spared), index)
    role_of = _role_finder(groups, settings.path == "megatron", under_megatron)
    found = [
        (entry, role_of(entry), place)
        for entry, place in zip(entries, places, strict=True)
        if entry.param.requires_grad
    ]
    trainable, frozen = (
        [name for e in entries if e.param.requires_grad == flag for name in e.names] for flag in (True, False)
    )
    survey = with_other_ranks(
        Survey(trainable, frozen, list({role.rule for _, role, _ in found}), list(dict.fromkeys(places)))
    )

    _check_rules(groups, survey, report)
    for option, pattern in ((route.option, pattern) for route in routes for pattern in route.spared or ()):
        if not any(map(_matcher(pattern), survey.trainable + survey.frozen)):
            report.error(f"optimizer_fn.{option}", pattern, _no_match(pattern, survey.trainable + survey.frozen))
    depths = depths_of(survey.places)
    if groups.layer_decay and not depths:
        report.error("layer_decay", groups.layer_decay, NO_BLOCKS)
    if not (depths or routed):
        return [(entry, role) for entry, role, _ in found]
    return [(e, role._replace(route=routed.get(id(e), 0), depth=depths.get(place, 0))) for e, role, place in found]


def _role_finder(groups: GroupSettings, megatrons_own: bool, under_megatron: bool) -> Callable[[Entry], Role]:
    matchers = [_matcher(rule.pattern) for rule in groups.param_rules]
    biases_differ = groups.bias_lr_mult != 1.0 or groups.bias_weight_decay is not None

    def role_of(entry: Entry) -> Role:
        # Conditions written for NeMo's Megatron module expect the names that Megatron passes.
        name = entry.raw_name if megatrons_own or under_megatron else entry.name
        if groups.no_weight_decay_cond is not None:
            exempt = bool(groups.no_weight_decay_cond(name, entry.param))
        elif groups.no_decay == (NEMO_GROUPS,):
            exempt = name.endswith(".bias") or entry.param.ndim == 1 if megatrons_own else "bias" in name
        else:
            exempt = entry.kind in groups.no_decay or (entry.marked and bool(groups.no_decay))
        rule = next((i for i, matches in enumerate(matchers) if any(map(matches, entry.names))), -1) if matchers else -1
        scaled = groups.scale_lr_cond is not None and bool(groups.scale_lr_cond(name, entry.param))
        return Role(0, rule, scaled, biases_differ and entry.kind == "biases", exempt)

    return role_of


def _hidden_matrices(model: nn.Module, entries: list[Entry], patterns: Sequence[str] | None) -> set[int]:
    matrices = [entry for entry in entries if entry.kind == "weights" and entry.param.ndim == 2 and not entry.marked]
    if patterns is None:
        return set(map(id, matrices)) - head_entries(model, entries)
    matchers = list(map(_matcher, patterns))
    return {id(entry) for entry in matrices if not any(matches(name) for matches in matchers for name in entry.names)}


def _check_rules(groups: GroupSettings, survey: Survey, report: Report) -> None:
    for index, rule in enumerate(groups.param_rules):
        if index in survey.rules_used:
            continue
        field, matches = f"param_rules[{index}].pattern", _matcher(rule.pattern)
        if any(map(matches, survey.trainable)):
            report.warn(f"{field}={rule.pattern!r} has no effect: an earlier rule takes every parameter it matches.")
        elif any(map(matches, survey.frozen)):
            report.warn(f"{field}={rule.pattern!r} has no effect: it matches only frozen parameters.")
        else:
            report.error(field, rule.pattern, _no_match(rule.pattern, survey.trainable))


def _no_match(pattern: str, names: Iterable[str]) -> str:
    # One name for each run of numbered layers keeps the search short and the suggestions distinct.
    examples = list({re.sub(r"\d+", "0", name): name for name in names}.values())
    core = pattern.strip("*.")
    near = [name for name in examples if core in name][:3] or difflib.get_close_matches(core, examples, 3, cutoff=0)
    return f"it matches no parameter (a pattern is a glob on the whole name); near names: {', '.join(near)}"


def entries_of(model: nn.Module) -> list[Entry]:
    if not isinstance(model, nn.Module):
        raise refusal("model", type(model).__name__, "pass the module itself: groups are formed by its names")
    entries = list_parameters(model)
    if not any(entry.param.requires_grad for entry in entries):
        raise refusal("model", type(model).__name__, "it has no trainable parameters; unfreeze some")
    return entries


def group_parameters(
    model: nn.Module, entries: list[Entry], settings: Settings, report: Report
) -> list[dict[str, Any]]:
    """Returns parameter groups as torch's optimizers take them, with `param_names` and a `label`."""
    no_decay = settings.groups.no_decay
    if {"norms", "embeddings"} & set(no_decay) and any(is_flattened(entry.param) for entry in entries):
        remedy = "FSDP1 flattens parameters, which hides their kinds; use no_decay='biases', or FSDP2"
        report.error("no_decay", list(no_decay), remedy)
    is_nemos = settings.path == "pytorch" and no_decay == (NEMO_GROUPS,) and len(settings.optimizer.routes) == 1
    always = (Role(), Role(exempt=True)) if is_nemos else ()  # NeMo makes these two, even if empty
    return as_groups(assign_roles([(model, entries)], settings, report), settings, always)


def as_groups(
    members: list[tuple[Entry, Role]], settings: Settings, always: Iterable[Role] = ()
) -> list[dict[str, Any]]:
    by_role: dict[Role, list[Entry]] = defaultdict(list, {role: [] for role in always})
    for entry, role in members:
        by_role[role].append(entry)
    return [
        {"params": [entry.param for entry in own], "param_names": [entry.name for entry in own]}
        | role.as_group(settings)
        for role, own in sorted(by_role.items())
    ]

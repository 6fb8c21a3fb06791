"""Decides whether saved optimizer state fits, ours or that of NeMo's factories, and what to take from it."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from optim_factories.core.declarations import MASTER
from optim_factories.core.errors import OptimConfigError, refusal
from optim_factories.core.log import logger
from optim_factories.core.settings import mirror_of
from optim_factories.core.update import Update
from optim_factories.runtime.batch import Group, State
from optim_factories.runtime.sharding import Placement, local, whole
from optim_factories.runtime.slots import STEP, slots_of, working_device, working_dtype
from optim_factories.runtime.state import HostState, new_step

FORMAT_VERSION = 1
START_AFRESH = "restore the config that wrote it, or start afresh in another directory"
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", MASTER}

Saved = Mapping[str, Any]
Pairs = list[tuple[int, Any, int, object]]
"""A group's index and one of its parameters, with the saved group's index and that parameter's key."""
Members = list[tuple[int, list[tuple[str | None, Tensor | int | str]]]]
"""Each group's index, and its parameters' names with the parameters or their keys."""


def check_version(saved: Saved) -> None:
    if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        remedy = f"this release reads up to version {FORMAT_VERSION}; upgrade optim-factories"
        raise refusal("checkpoint.format_version", saved["format_version"], remedy)


def identity_of(update: Update) -> Group:
    """Returns the keys by which a group tells whose state it is. `rule` is format 1's word for the family."""
    return {"optimizer": update.name, "rule": update.family, "decay": update.decay}


def check_same_optimizer(theirs: Group, ours: Group) -> None:
    same_maths = theirs["optimizer"] == ours["optimizer"] or theirs["decay"] == ours["decay"]
    if theirs["rule"] != ours["rule"] or not same_maths:
        written_by = theirs["optimizer"]
        if written_by == ours["optimizer"]:
            written_by += f" with backend {theirs['backend']!r}"
        raise refusal("optim", ours["optimizer"], f"the checkpoint holds the state of {written_by}; {START_AFRESH}")


def _identify_foreign(saved: Saved) -> Group:
    """Recognises torch's Adam and SGD and Transformer Engine's FusedAdam by the keys that they write."""
    group, mirror = saved["param_groups"][0], None
    if "betas" in group and {key for state in saved["state"].values() for key in state} <= _ADAM_STATE:
        if "amsgrad" in group and "bias_correction" not in group:
            mirror = mirror_of("torch", "AdamW" if group.get("decoupled_weight_decay") else "Adam")
        elif "bias_correction" in group and "grad_averaging" not in group:
            mirror = mirror_of("transformer_engine", "FusedAdam")
    elif "dampening" in group:
        mirror = mirror_of("torch", "SGD")
    if mirror is None:
        return {"optimizer": "another optimizer", "rule": "unknown", "decay": "unknown"}
    return identity_of(mirror())


@dataclass(frozen=True)
class Pairing:
    """Which saved groups and states today's continue."""

    groups: list[int | None]
    """For each group, the saved one that it continues."""
    states: dict[Tensor, State]

    def state_of(self, param: Tensor) -> State:
        # torch.distributed.checkpoint's flat form gives {} for what it lacks.
        found = self.states.get(param, {})
        return {key: v for key, v in found.items() if v is not None and not (isinstance(v, dict) and not v)}


def pair(saved: Saved, groups: list[Group], regrouped: frozenset[str]) -> Pairing:
    """Matches a state dict with today's groups, or refuses it."""
    if not saved.get("param_groups") or "state" not in saved:
        raise refusal("checkpoint", sorted(saved), "this is not the state of a PyTorch-path optimizer")
    saved_groups = saved["param_groups"]
    first = next((group for group in saved_groups if "rule" in group), None) or _identify_foreign(saved)
    check_version(saved)
    check_version(first)
    check_same_optimizer(first, groups[0])

    ours, theirs = _members(groups), _members(saved_groups)
    try:
        pairs = _in_order(ours, theirs)
    except OptimConfigError:
        if not (pairs := _with_corrected_groups(ours, theirs, regrouped)):
            raise
    states = {}
    continued: dict[int, int] = {}
    for index, param, saved_index, key in pairs:
        continued.setdefault(index, saved_index)
        saved_group = saved_groups[saved_index]
        states[param] = state = dict(saved["state"].get(key, {}))
        if state and "step" in saved_group:  # Transformer Engine counts steps per group
            state.setdefault("step", saved_group["step"])
    return Pairing([continued.get(index) for index in range(len(groups))], states)


def _members(groups: list[Group]) -> Members:
    members = []
    for index, group in enumerate(groups):
        names, keys = group.get("param_names", ()), group["params"]
        # torch.distributed.checkpoint has matched the parameters by name already, and left stale `param_names`.
        usable = len(names) == len(keys) and not any(isinstance(key, str) for key in keys[:1])
        members.append((index, list(zip(names if usable else [None] * len(keys), keys, strict=True))))
    return members


def _same_name(name: str | None, other: str | None) -> bool:
    """Tells whether the names can be the same parameter's. A wrapper around the model adds a prefix."""
    return not (name and other) or f".{name}".endswith(f".{other}") or f".{other}".endswith(f".{name}")


def _in_order(ours: Members, theirs: Members) -> Pairs:
    ours, theirs = ([(index, members) for index, members in each if members] for each in (ours, theirs))
    sizes, saved_sizes = ([len(members) for _, members in each] for each in (ours, theirs))
    if sizes != saved_sizes:
        remedy = f"the checkpoint's parameter groups hold {saved_sizes} tensors; {START_AFRESH}"
        raise refusal("parameter groups", sizes, remedy)
    pairs: Pairs = []
    for (index, members), (saved_index, saved_members) in zip(ours, theirs, strict=True):
        for (name, param), (saved_name, key) in zip(members, saved_members, strict=True):
            if not _same_name(name, saved_name):
                remedy = f"the checkpoint's groups have {saved_name!r} in its place; {START_AFRESH}"
                raise refusal("parameter groups", name, remedy)
            pairs.append((index, param, saved_index, key))
    return pairs


def _with_corrected_groups(ours: Members, theirs: Members, regrouped: frozenset[str]) -> Pairs:
    """Pairs the regrouped parameters by name, wherever they were, and the others in order. Empty if that fails."""
    saved = {name: (index, key) for index, members in theirs for name, key in members if name}
    counterparts = {
        name: name if name in saved else next((s for s in saved if _same_name(name, s)), None) for name in regrouped
    }
    if not regrouped or None in counterparts.values():
        return []

    def without(groups: Members, names: Container[str | None]) -> Members:
        return [(index, [member for member in members if member[0] not in names]) for index, members in groups]

    try:
        pairs = _in_order(without(ours, regrouped), without(theirs, set(counterparts.values())))
    except OptimConfigError:
        return []
    logger.warning(
        "The checkpoint groups %d parameters as an earlier release did, such as %s. They resume in today's groups.",
        len(regrouped),
        min(regrouped),
    )
    moved = ((index, param, name) for index, members in ours for name, param in members if name in regrouped)
    return pairs + [(index, param, *saved[counterparts[name]]) for index, param, name in moved]  # type: ignore[index]


def import_state(update: Update, param: Tensor, placement: Placement, saved: State) -> State:
    """Returns copies of the saved tensors, in the working dtype and cut as the parameter is."""
    dtype, device = working_dtype(update, param), working_device(update, param)
    slots, state = {slot.name: slot for slot in slots_of(update, param, placement.shape)}, {}
    moments, saved_moments = slots.keys() - {MASTER}, saved.keys() - {MASTER, STEP}
    if moments and saved_moments and moments.isdisjoint(saved_moments):  # it has moved to another route
        logger.warning(
            "A parameter of shape %s is now updated in another way; its moments start again.", [*param.shape]
        )
        saved = {key: value for key, value in saved.items() if key == MASTER}
    for key, value in saved.items():
        slot = slots.get(key)
        if slot and value.shape != (param.shape if slot.shape is None else tuple(slot.shape)):
            remedy = f"the checkpoint's state for it has shape {list(value.shape)}; {START_AFRESH}"
            raise refusal("parameter shape", list(param.shape), remedy)
        if key == MASTER and not slot:
            continue
        if key == STEP:
            state[key] = new_step(value)
        elif not isinstance(value, Tensor):
            state[key] = value
        elif (slot and slot.shape is not None) or value.shape != param.shape:
            state[key] = whole(value).to(device, dtype, copy=True)
        elif value.is_floating_point() or value.is_complex() or (slot and slot.dtype):
            own_dtype = value.dtype if value.dtype == torch.int16 else dtype
            state[key] = torch.empty_like(param, dtype=own_dtype, device=device)
            local(state[key]).copy_(_own_part(value, param, placement))
    return HostState(state) if update.on_host else state


def _own_part(value: Tensor, param: Tensor, placement: Placement) -> Tensor:
    if isinstance(value, DTensor) and isinstance(param, DTensor) and value.placements == param.placements:
        return local(value)
    return placement.part_of(value.to_dense() if value.is_sparse else whole(value))

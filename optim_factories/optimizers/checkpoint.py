"""Decides whether saved optimizer state fits, ours or that of NeMo's factories, and what to take from it."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from optim_factories.settings.catalogue import OPTIMIZERS
from optim_factories.settings.errors import refusal
from optim_factories.settings.log import log_resume_changes

FORMAT_VERSION = 1
MASTER = "master_param"
START_AFRESH = "restore the config that wrote it, or start afresh in another directory"

Groups = list[dict[str, Any]]
_PARAMETER_SHAPED = ("exp_avg", "exp_avg_sq", "momentum_buffer", MASTER)
_NOT_SETTINGS = ("params", "param_names", "label", "lr", "initial_lr", "step", "format_version")
_ADAM_STATE = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", MASTER}


def check_version(saved: Mapping[str, Any]) -> None:
    if saved.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
        remedy = f"this release reads up to version {FORMAT_VERSION}; upgrade optim-factories"
        raise refusal("checkpoint.format_version", saved["format_version"], remedy)


def check_fits(saved: Mapping[str, Any], groups: Groups) -> None:
    if not saved.get("param_groups") or "state" not in saved:
        raise refusal("checkpoint", sorted(saved), "this is not the state of a PyTorch-path optimizer")
    saved_groups, ours = saved["param_groups"], groups[0]
    check_version(saved)
    check_version(saved_groups[0])
    theirs = saved_groups[0] if "rule" in saved_groups[0] else _identify_foreign(saved)
    same_maths = theirs["optimizer"] == ours["optimizer"] or theirs["decay"] == ours["decay"]
    if theirs["rule"] != ours["rule"] or not same_maths:
        written_by = theirs["optimizer"]
        if written_by == ours["optimizer"]:
            written_by += f" with backend {theirs['backend']!r}"
        raise refusal("optim", ours["optimizer"], f"the checkpoint holds the state of {written_by}; {START_AFRESH}")

    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (groups, saved_groups))
    if sizes != saved_sizes:
        remedy = f"the checkpoint's parameter groups hold {saved_sizes} tensors; {START_AFRESH}"
        raise refusal("parameter groups", sizes, remedy)
    for group, saved_group in zip(groups, saved_groups, strict=True):
        for name, saved_name in zip(group.get("param_names", ()), saved_group.get("param_names", ()), strict=False):
            # A wrapper around the model only adds a prefix.
            if not (f".{name}".endswith(f".{saved_name}") or f".{saved_name}".endswith(f".{name}")):
                remedy = f"the checkpoint's groups have {saved_name!r} in its place; {START_AFRESH}"
                raise refusal("parameter groups", name, remedy)


def _identify_foreign(saved: Mapping[str, Any]) -> dict[str, str]:
    """torch's Adam and SGD and Transformer Engine's FusedAdam, by the keys they write."""
    group = saved["param_groups"][0]
    state_keys = {key for state in saved["state"].values() for key in state}
    if "betas" in group and state_keys <= _ADAM_STATE:
        if "amsgrad" in group and "bias_correction" not in group:
            return _identity("adamw" if group.get("decoupled_weight_decay") else "adam")
        if "bias_correction" in group and "grad_averaging" not in group:
            return _identity("te_adam")
    if "dampening" in group:
        return _identity("sgd")
    return {"optimizer": "another optimizer", "rule": "unknown", "decay": "unknown"}


def _identity(name: str) -> dict[str, str]:
    return {"optimizer": name, "rule": OPTIMIZERS[name].rule, "decay": OPTIMIZERS[name].decay}


def params_by_key(saved_groups: Groups, groups: Groups) -> dict[Any, Tensor]:
    return {
        key: param
        for saved_group, group in zip(saved_groups, groups, strict=True)
        for key, param in zip(saved_group["params"], group["params"], strict=True)
    }


def saved_states(saved: Mapping[str, Any], groups: Groups) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    for saved_group, group in zip(saved["param_groups"], groups, strict=True):
        for key, param in zip(saved_group["params"], group["params"], strict=True):
            state = {name: value for name, value in saved["state"].get(key, {}).items() if value is not None}
            for name in _PARAMETER_SHAPED:
                if name in state and state[name].shape != param.shape:
                    remedy = f"the checkpoint's state for it has shape {list(state[name].shape)}; {START_AFRESH}"
                    raise refusal("parameter shape", list(param.shape), remedy)
            if state and "step" in saved_group:  # Transformer Engine counts steps per group
                state.setdefault("step", saved_group["step"])
            if state:
                yield param, state


def carry_rates_and_log(saved_groups: Groups, groups: Groups) -> None:
    """Keep each group at its place in the schedule, under the configured peak, and log what changed."""
    pairs = []
    for saved, group in zip(saved_groups, groups, strict=True):
        saved_peak = float(next(saved[key] for key in ("peak_lr", "initial_lr", "lr") if key in saved))
        if saved_peak:
            group["lr"] = float(saved["lr"]) * (group["peak_lr"] / saved_peak)
        old, new = ({k: v for k, v in each.items() if k not in _NOT_SETTINGS} for each in (saved, group))
        old.pop("peak_lr", None)
        pairs.append(({"lr": saved_peak} | old, {"lr": new.pop("peak_lr")} | new))
    log_resume_changes(*pairs)

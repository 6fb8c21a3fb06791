"""Makes the config win over a Megatron checkpoint, and refuses one that does not fit."""

from collections.abc import Iterator
from typing import Any

from optim_factories.optimizers.checkpoint import START_AFRESH, check_version
from optim_factories.settings.errors import refusal
from optim_factories.settings.log import log_resume_changes
from optim_factories.settings.resolve import Settings

_CONFIGURED = (
    *("lr", "initial_lr", "pre_mult_lr", "max_lr", "min_lr", "weight_decay", "pre_mult_wd"),
    *("betas", "eps", "momentum", "decoupled_weight_decay", "fused", "foreach"),
)
_LOGGED = {"pre_mult_lr": "lr", "pre_mult_wd": "weight_decay", "betas": "betas", "eps": "eps", "momentum": "momentum"}


class ResumeGuard:
    """Takes the place of the optimizer's `load_state_dict`."""

    def __init__(self, optimizer: Any, settings: Settings, by_name: dict[str, tuple[bool, float]]) -> None:
        self.groups = {name: list(treatment) for name, treatment in by_name.items()}
        self.unsaved = {"clip_grad": settings.clip_grad, "decay": settings.optimizer.decay}
        """Settings that Megatron's own state leaves out."""
        self.saved: dict[str, Any] = {}
        """Our record in the checkpoint, which Lightning loads before the optimizer. NeMo's factories write none."""
        self._optimizer, self._name, self._load = optimizer, settings.optimizer.name, optimizer.load_state_dict
        optimizer.load_state_dict = self.load_state_dict
        optimizer.reports_changes = True

    def load_state_dict(self, state_dict: Any) -> None:
        saved_groups = list(_groups_in(state_dict))
        self._check_fits(saved_groups)
        configured = [{key: g[key] for key in _CONFIGURED if key in g} for g in self._optimizer.param_groups]
        self._load(state_dict)
        for group, values in zip(self._optimizer.param_groups, configured, strict=True):
            group.update(values)
        pairs = [(_logged(saved), _logged(ours)) for saved, ours in zip(saved_groups[:1], configured, strict=False)]
        log_resume_changes(*pairs, (self.saved.get("settings", {}), self.unsaved))

    def _check_fits(self, saved_groups: list[dict[str, Any]]) -> None:
        check_version(self.saved)
        groups = self._optimizer.param_groups
        if saved_groups and groups and ("betas" in saved_groups[0]) != ("betas" in groups[0]):
            raise refusal("optim", self._name, f"the checkpoint holds the state of another optimizer; {START_AFRESH}")
        saved, ours = ({_multipliers(group) for group in each} for each in (saved_groups, groups))
        saved_rates, rates = (sorted({rate for _, rate in each}) for each in (saved, ours))
        if saved and saved_rates != rates:
            remedy = f"the checkpoint has the rate multipliers {saved_rates}, which Megatron cannot change"
            raise refusal("lr_mult", rates, f"{remedy}; {START_AFRESH}")
        if saved and saved != ours:
            remedy = f"the checkpoint's (decay, rate) multipliers are {sorted(saved)}; {START_AFRESH}"
            raise refusal("parameter groups", sorted(ours), remedy)
        for name, treatment in self.saved.get("groups", {}).items():
            if self.groups.get(name, treatment) != treatment:
                remedy = (
                    f"its [decayed, rate multiplier] was {treatment} and is now {self.groups[name]}; {START_AFRESH}"
                )
                raise refusal("parameter groups", name, remedy)


def _groups_in(state: Any) -> Iterator[dict[str, Any]]:
    """Megatron nests the groups differently for each optimizer class and checkpoint format."""
    if isinstance(state, dict):
        if "lr" in state and ("pre_lr_mult" in state or "lr_mult" in state):
            yield state
        else:
            yield from _groups_in([value for key, value in state.items() if key not in ("state", "param_state")])
    elif isinstance(state, list):
        for value in state:
            yield from _groups_in(value)


def _multipliers(group: dict[str, Any]) -> tuple[float, float]:
    return group.get("pre_wd_mult", group.get("wd_mult")), group.get("pre_lr_mult", group.get("lr_mult"))


def _logged(group: dict[str, Any]) -> dict[str, Any]:
    return {shown: group[key] for key, shown in _LOGGED.items() if key in group}

"""Makes the config win over a Megatron checkpoint, and refuses one that does not fit."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import Trainer
from megatron.core import dist_checkpointing
from megatron.core.optimizer import OptimizerConfig
from nemo.core.optim import McoreDistributedOptimizer
from nemo.lightning.io.pl import ckpt_to_weights_subdir
from torch.optim import Optimizer

from optim_factories.core.errors import OptimConfigError, refusal
from optim_factories.core.log import log_resume_changes
from optim_factories.core.resolve import Settings
from optim_factories.runtime.checkpoint import START_AFRESH, check_version
from optim_factories.runtime.group_settings import carry_rate

_CONFIGURED = (
    *("lr", "initial_lr", "pre_mult_lr", "max_lr", "min_lr", "weight_decay", "pre_mult_wd"),
    *("betas", "eps", "momentum", "decoupled_weight_decay", "fused", "foreach"),
)
_LOGGED = {"pre_mult_lr": "lr", "pre_mult_wd": "weight_decay", "betas": "betas", "eps": "eps", "momentum": "momentum"}


class ResumeGuard:
    """Takes the place of the optimizer's `sharded_state_dict` and `load_state_dict`."""

    def __init__(
        self,
        optimizer: McoreDistributedOptimizer,
        trainer: Trainer,
        settings: Settings,
        by_name: dict[str, tuple[bool, float]],
    ) -> None:
        self.groups = {name: list(treatment) for name, treatment in by_name.items()}
        self.unsaved = {"clip_grad": settings.clip_grad, "decay": settings.optimizer.decay}
        """Settings that Megatron's own state leaves out."""
        self.saved: dict[str, Any] = {}
        """Our record in the checkpoint, which Lightning loads before the optimizer. NeMo's factories write none."""
        self._optimizer, self._name, self._load = optimizer, settings.optimizer.name, optimizer.load_state_dict
        self._trainer, self._describe_shards = trainer, optimizer.sharded_state_dict
        optimizer.load_state_dict, optimizer.sharded_state_dict = self.load_state_dict, self.sharded_state_dict
        optimizer.reports_changes = True
        for part in optimizer.mcore_optimizer.chained_optimizers if self._name == "megatron_sgd" else ():
            part.init_state_fn = part.init_state_fn or _add_momentum_buffers

    def sharded_state_dict(
        self, *args: object, is_loading: bool = False, metadata: dict | None = None, **kwargs: object
    ) -> dict:
        """Checks before the tensors are read, since a misfit there is blamed on the parallelism."""
        if is_loading and self._name == "megatron_sgd" and "distrib_optim_sharding_type" in (metadata or {}):
            raise self._other_optimizer()
        if is_loading and (path := getattr(self._trainer, "ckpt_path", None)):
            folder = ckpt_to_weights_subdir(path, is_saving=False)
            if dist_checkpointing.core.check_is_distributed_checkpoint(folder):
                self._check_fits(list(_groups_in(dist_checkpointing.load_common_state_dict(folder).get("optimizer"))))
        return self._describe_shards(*args, is_loading=is_loading, metadata=metadata, **kwargs)

    def _other_optimizer(self) -> OptimConfigError:
        return refusal("optim", self._name, f"the checkpoint holds the state of another optimizer; {START_AFRESH}")

    def load_state_dict(self, state_dict: dict) -> None:
        saved_groups = list(_groups_in(state_dict))
        self._check_fits(saved_groups)
        configured = [{key: g[key] for key in _CONFIGURED if key in g} for g in self._optimizer.param_groups]
        self._load(state_dict)
        for group, values in zip(self._optimizer.param_groups, configured, strict=True):
            loaded = dict(group)
            group.update(values)
            if self._trainer.lr_scheduler_configs:  # or else the saved rate is a point on a schedule that is gone
                carry_rate({"lr": loaded["lr"]}, loaded["pre_mult_lr"], group, group["pre_mult_lr"])
        pairs = [(_logged(saved), _logged(ours)) for saved, ours in zip(saved_groups[:1], configured, strict=False)]
        log_resume_changes(*pairs, (self.saved.get("settings", {}), self.unsaved))

    def _check_fits(self, saved_groups: list[dict[str, Any]]) -> None:
        check_version(self.saved)
        groups = self._optimizer.param_groups
        if saved_groups and groups and ("betas" in saved_groups[0]) != ("betas" in groups[0]):
            raise self._other_optimizer()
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


def _add_momentum_buffers(optimizer: Optimizer, config: OptimizerConfig) -> None:
    """A checkpoint is read into existing state. Megatron 0.15 makes none for SGD, and so cannot resume it."""
    for group in optimizer.param_groups:
        # torch's SGD keeps no buffer without momentum; TE's and Apex's do.
        if group["momentum"] or not isinstance(optimizer, torch.optim.SGD):
            for param in group["params"]:
                optimizer.state[param].setdefault("momentum_buffer", torch.zeros_like(param))


def _groups_in(state: object) -> Iterator[dict[str, Any]]:
    """Megatron nests the groups differently for each optimizer class and checkpoint format."""
    if isinstance(state, dict):
        if "lr" in state and ("pre_lr_mult" in state or "lr_mult" in state):
            yield state
        else:
            yield from _groups_in([value for key, value in state.items() if key not in ("state", "param_state")])
    elif isinstance(state, list):
        for value in state:
            yield from _groups_in(value)


def _multipliers(group: dict[str, Any]) -> tuple[Any, Any]:
    return group.get("pre_wd_mult", group.get("wd_mult")), group.get("pre_lr_mult", group.get("lr_mult"))


def _logged(group: dict[str, Any]) -> dict[str, Any]:
    return {shown: group[key] for key, shown in _LOGGED.items() if key in group}

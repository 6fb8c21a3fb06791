"""A curve as a torch LRScheduler. Its state is the step; the rate is always recomputed from the config."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_factories.optimizers.checkpoint import FORMAT_VERSION, check_version
from optim_factories.schedules.curves import Curve
from optim_factories.settings.errors import refusal
from optim_factories.settings.log import log_resume_changes, same_value


class ScheduledLR(LRScheduler):
    """Scales the whole curve, floor included, by each group's share of the peak."""

    def __init__(self, optimizer: Optimizer, curve: Curve) -> None:
        self.curve = curve
        self.was_loaded = False
        super().__init__(optimizer)
        # Loading the optimizer after the scheduler must not bring the saved rate back.
        if hasattr(optimizer, "_optimizer_load_state_dict_post_hooks"):
            optimizer.register_load_state_dict_post_hook(self._write_rates)

    def get_lr(self) -> list[Any]:
        for group in self.optimizer.param_groups[len(self.base_lrs) :]:  # added in mid-run
            self.base_lrs.append(group.setdefault("initial_lr", group["lr"]))
        rate = self.curve(self.last_epoch)
        return [base / self.curve.peak * rate for base in self.base_lrs]

    def move_to(self, step: int) -> None:
        self.last_epoch, self._step_count = step, step + 1
        self._write_rates()

    def _write_rates(self, _: object = None) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr, strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        schedule = self.curve.facts | {"lr": self.curve.peak}
        return {"format_version": FORMAT_VERSION, "last_epoch": self.last_epoch, "schedule": schedule}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Reads our state, or that of any torch or NeMo scheduler."""
        check_version(state_dict)
        if "last_epoch" not in state_dict:
            raise refusal("checkpoint", sorted(state_dict), "this is not the state of a learning-rate scheduler")
        saved = dict(state_dict.get("schedule") or state_dict | {"lr": (state_dict.get("base_lrs") or [None])[0]})
        configured = self.state_dict()["schedule"]
        if getattr(self.optimizer, "reports_changes", False):
            # The optimizer logs a new peak, and a floor that only follows it is no second change.
            floors = [each.get("min_lr", 0.0) / (each["lr"] or 1.0) for each in (saved, configured)]
            if same_value(*floors):
                saved.pop("min_lr", None)
            del saved["lr"]
        log_resume_changes((saved, configured))
        self.was_loaded = True
        self.move_to(state_dict["last_epoch"])

"""Each rule's coefficients for one update. The arithmetic is in `kernels`, and the formulas in docs/optimizers.md."""

import math

import torch

from optim_factories.optimizers import kernels
from optim_factories.optimizers.base import Group
from optim_factories.optimizers.batches import Batch
from optim_factories.optimizers.rule import RuleOptimizer


def _unbias(group: Group, beta: float, step: int) -> float:
    return 1 / (1 - beta**step) if group.get("bias_correction", True) else 1.0


def _split_decay(group: Group) -> tuple[float, float]:
    """The weight decay as (L2, decoupled); one of them is 0."""
    return (group["weight_decay"], 0.0) if group["decay"] == "L2" else (0.0, group["weight_decay"])


class FusedAdam(RuleOptimizer):
    """Adam with the options that torch's kernel lacks."""

    state_keys = ("exp_avg", "exp_avg_sq")

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        (beta1, beta2), (l2, decoupled) = group["betas"], _split_decay(group)
        inside = group.get("eps_inside_sqrt", False)
        batch.run(
            kernels.adam,
            scale=scale,
            l2=l2,
            beta1=beta1,
            mix1=1 - beta1,
            beta2=beta2,
            mix2=1 - beta2,
            keep=1 - group["lr"] * decoupled,
            rate=group["lr"] * _unbias(group, beta1, batch.step),
            unbias2=_unbias(group, beta2, batch.step),
            eps_inside=group["eps"] if inside else 0.0,
            eps_outside=0.0 if inside else group["eps"],
        )


class Lamb(RuleOptimizer):
    state_keys = ("exp_avg", "exp_avg_sq")
    elementwise = False

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        (beta1, beta2), (l2, decoupled) = group["betas"], _split_decay(group)
        direction = {
            "unbias1": _unbias(group, beta1, batch.step),
            "unbias2": _unbias(group, beta2, batch.step),
            "eps": group["eps"],
            "decay": decoupled,
        }
        weight_squares, update_squares = batch.run(
            kernels.lamb_moments,
            scale=scale,
            l2=l2,
            beta1=beta1,
            mix1=1 - beta1 if group["grad_averaging"] else 1.0,
            beta2=beta2,
            mix2=1 - beta2,
            **direction,
        )
        if group["weight_decay"] != 0 or group["use_nvlamb"]:
            defined = (weight_squares != 0) & (update_squares != 0)
            trust = torch.where(defined, weight_squares.sqrt() / update_squares.sqrt(), 1.0)
        else:
            trust = torch.ones_like(weight_squares)
        batch.run(kernels.lamb_apply, rate=trust * group["lr"], **direction)


class NovoGrad(RuleOptimizer):
    state_keys = ("exp_avg",)
    elementwise = False
    keeps_norms = True

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        (beta1, beta2), (l2, decoupled) = group["betas"], _split_decay(group)
        norms = batch.grad_norms() * scale
        if batch.step > 1 or group["init_zero"]:
            norms = (batch.kept_norms().square() * beta2 + norms.square() * (1 - beta2)).sqrt()
        batch.keep_norms(norms)
        inverse = (norms * math.sqrt(_unbias(group, beta2, batch.step)) + group["eps"]).reciprocal()
        inside, outside = (inverse, 1.0) if group["reg_inside_moment"] else (1.0, inverse)
        mix = 1 - beta1 if group["grad_averaging"] else 1.0
        batch.run(
            kernels.novograd,
            beta1=beta1,
            mix=inside * (mix * scale),
            l2=mix * l2,
            keep=1 - group["lr"] * decoupled,
            rate=outside * (group["lr"] * _unbias(group, beta1, batch.step)),
        )


class Lion(RuleOptimizer):
    state_keys = ("exp_avg",)

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        beta1, beta2 = group["betas"]
        batch.run(
            kernels.lion,
            lr=group["lr"],
            keep=1 - group["lr"] * group["weight_decay"],
            beta1=beta1,
            mix1=(1 - beta1) * scale,
            beta2=beta2,
            mix2=(1 - beta2) * scale,
        )


class Adan(RuleOptimizer):
    state_keys = ("exp_avg", "exp_avg_diff", "exp_avg_sq", "previous_grad")

    def _update(self, batch: Batch, group: Group, scale: float) -> None:
        beta1, beta2, beta3 = group["betas"]
        batch.run(
            kernels.adan,
            scale=scale,
            has_previous=float(batch.step > 1),
            beta1=beta1,
            mix1=1 - beta1,
            beta2=beta2,
            mix2=1 - beta2,
            beta3=beta3,
            mix3=1 - beta3,
            rate1=group["lr"] * _unbias(group, beta1, batch.step),
            rate2=group["lr"] * beta2 * _unbias(group, beta2, batch.step),
            unbias3=_unbias(group, beta3, batch.step),
            eps=group["eps"],
            shrink=1 / (1 + group["lr"] * group["weight_decay"]),
        )

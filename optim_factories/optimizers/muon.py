import math
from typing import Annotated, Literal

import torch
from torch import Tensor

from optim_factories.compat.torch import has_fast_bf16
from optim_factories.core.checks import Beta, NonNegative, Positive, count, sequence, text
from optim_factories.core.declarations import HIDDEN, REST, Route
from optim_factories.core.registry import added_option, define
from optim_factories.core.update import Coefficients, MatrixPass, Pass, Passes, Result, Step, Tensors, Update
from optim_factories.optimizers.fused_adam import FusedAdam

_QUINTIC = (3.4445, -4.7750, 2.0315)


def direction(p: Tensor, g: Tensor, state: Tensors, c: Coefficients) -> Result:
    m = torch.lerp(state[0], g, 1 - c.momentum)
    return p, (m,), (torch.lerp(g, m, c.momentum) if c.nesterov else m,)


def move(p: Tensor, orthogonal: Tensor, state: Tensors, c: Coefficients) -> Result:
    return p * (1 - c.lr * c.decay) - c.lr * orthogonal, state, ()


@define
class Muon(Update):
    """Muon on hidden matrices, AdamW on the rest.

    Jordan et al. (2024), as in torch.optim.Muon. Both run under one rate, and `beta1`, `beta2` and `eps` are AdamW's.
    The output head is found by itself; `adamw_params` instead lists, as globs, the matrices to keep from Muon.
    Under Megatron, `split_fused` treats the fused QKV as three matrices and a gated `linear_fc1` as two.
    """

    lr: Positive = 1e-3
    momentum: Beta = 0.95
    nesterov: bool = True
    weight_decay: NonNegative = 0.1
    ns_steps: Annotated[int, count(1, 99)] = 5
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    beta1: Beta = 0.9
    beta2: Beta = 0.95
    eps: Positive = 1e-8
    adamw_params: Annotated[tuple[str, ...], sequence(text, "['lm_head.*']")] | None = None
    master_weights: bool = False
    split_fused: bool = added_option(True)

    state = ("momentum_buffer",)
    counts_steps = False
    runners = ("triton",)

    def update(self, step: Step) -> Passes:
        yield MatrixPass(
            Pass(direction, momentum=self.momentum, nesterov=self.nesterov),
            self._orthogonalize,
            Pass(move, lr=self.lr, decay=self.weight_decay),
            dtype=torch.bfloat16 if has_fast_bf16(step.device) else torch.float32,
            split_fused=self.split_fused,
        )

    def _orthogonalize(self, matrices: Tensor) -> Tensor:
        """Moves each singular value towards 1 by Newton-Schulz steps, and scales the result for its shape."""
        (a, b, c), (rows, columns) = _QUINTIC, matrices.shape[-2:]
        x = matrices.mT if rows > columns else matrices
        x = x / torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp(min=1e-7)
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        original = self.adjust_lr_fn == "original"
        size = math.sqrt(max(1, rows / columns)) if original else 0.2 * math.sqrt(max(rows, columns))
        return torch.mul(x.mT if rows > columns else x, size, out=torch.empty_like(matrices))

    def default_routes(self) -> tuple[Route, ...]:
        shared = ("lr", "beta1", "beta2", "eps", "weight_decay", "master_weights", "triton")
        adamw = Route(FusedAdam(**{name: getattr(self, name) for name in shared}), REST, {"use_muon": False})
        return adamw, Route(self, HIDDEN, {"use_muon": True}, "adamw_params", self.adamw_params)

"""The arithmetic of each rule, written once for compiled, eager and foreach execution.

A kernel takes the weights `p`, the gradient `g`, its state tensors, and `c`, the coefficients. Options are folded
into the coefficients, so that no option and no step changes the code that is compiled.
"""

from typing import Any

from optim_factories.optimizers.tensor_list import square_sum


def adam(p: Any, g: Any, m: Any, v: Any, c: Any) -> None:
    _adam_moments(p, g, m, v, c)
    p.mul_(c.keep).sub_(m * c.rate / ((v * c.unbias2 + c.eps_inside).sqrt() + c.eps_outside))


def _adam_moments(p: Any, g: Any, m: Any, v: Any, c: Any) -> None:
    g = g * c.scale + p * c.l2
    m.mul_(c.beta1).add_(g * c.mix1)
    v.mul_(c.beta2).add_(g * g * c.mix2)


def lamb_moments(p: Any, g: Any, m: Any, v: Any, c: Any) -> tuple[Any, Any]:
    _adam_moments(p, g, m, v, c)
    return square_sum(p), square_sum(_lamb_direction(p, m, v, c))


def lamb_apply(p: Any, g: Any, m: Any, v: Any, c: Any) -> None:
    # Computing the direction twice is cheaper than writing it to memory and reading it back.
    p.sub_(_lamb_direction(p, m, v, c) * c.rate)


def _lamb_direction(p: Any, m: Any, v: Any, c: Any) -> Any:
    return m * c.unbias1 / ((v * c.unbias2).sqrt() + c.eps) + p * c.decay


def novograd(p: Any, g: Any, m: Any, c: Any) -> None:
    m.mul_(c.beta1).add_(g * c.mix + p * c.l2)
    p.mul_(c.keep).sub_(m * c.rate)


def lion(p: Any, g: Any, m: Any, c: Any) -> None:
    p.mul_(c.keep).sub_((m * c.beta1 + g * c.mix1).sign() * c.lr)
    m.mul_(c.beta2).add_(g * c.mix2)


def adan(p: Any, g: Any, m: Any, d: Any, n: Any, previous: Any, c: Any) -> None:
    g = g * c.scale
    change = (g - previous) * c.has_previous
    ahead = g + change * c.beta2
    m.mul_(c.beta1).add_(g * c.mix1)
    d.mul_(c.beta2).add_(change * c.mix2)
    n.mul_(c.beta3).add_(ahead * ahead * c.mix3)
    p.sub_((m * c.rate1 + d * c.rate2) / ((n * c.unbias3).sqrt() + c.eps)).mul_(c.shrink)
    previous.copy_(g)

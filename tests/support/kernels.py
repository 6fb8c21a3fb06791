"""Users' kernels: how to register one, how to call it directly, and how to draw one at random."""

import math
import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F

import optim_factories as of
from optim_factories.compat.versions import release_of
from support.nets import gradients_at, weights

# torch 2.8's functions take no traced value as a number, a size or a device, though its methods do.
ADDCMUL, ONES = "torch.addcmul({x}, {y}, {z}, value={n})", "torch.ones({x}.shape, device={x}.device)"
if release_of("torch") < (2, 9):
    ADDCMUL, ONES = "{x}.addcmul({y}, {z}, value={n})", "{x}.new_ones({x}.shape)"
# {x}, {y} and {z} are values from earlier lines, and {n} is a number.
ELEMENTWISE = [
    *("{x} + {y}", "{x} - {n}", "{n} - {x}", "{n} * {x}", "{x} * {y}", "-{x}", "+{x}", "abs({x})", "{x} ** 2"),
    *("torch.add({x}, {y}, alpha=2)", "{x}.sub({y})", "torch.mul({x}, other={y})", "{x} / (1 + {y}.abs())"),
    *("{x}.where({y} > 0, {z})", "{x}.where({y} > 0, 0.0)", "torch.where({x} > {y}, {z}, {n})"),
    *("torch.where(({x} > 0) & ({y} < 0.3), 1.0, -1.0)", "({x} > 0) * {y}", "(({x} > 0) + ({y} > 0)) * {z}"),
    *("({x} >= 0).float() - {y}", "({x} > 0).to({y}.dtype)", "(~({x} < 0)) * {n}", "({x} > 0) * 2 * {y}"),
    *("{x}.clamp(-0.3, 0.4)", "{x}.clamp(min=-{n}, max=0.4)", "{x}.clamp_min({n})", "{x}.clip(max={n})"),
    *("torch.maximum({x}, {y})", "torch.min({x}, {y})", "torch.lerp({x}, {y}, {n})", "{x}.lerp({y}, {z}.sigmoid())"),
    *("({x}.abs() + 1).sqrt()", "({x} * {x} + 1).rsqrt()", "({x}.abs() + 1) ** {n}", "2 ** {x}.tanh()"),
    *("{x}.tanh().exp()", "({x}.abs() + 1).log()", "{x}.sign()", "torch.atan2({x}, {y}.abs() + 1)", "F.softplus({x})"),
    *(ADDCMUL, "F.leaky_relu({x}, {n})", "torch.copysign({x}, {y})"),
    *("{x}.float()", "{x}.detach()", "{x}.data", "{x}.contiguous()", "{x}.type_as({y})", "{x}.view_as({y})"),
    *("torch.zeros_like({x}) + {n}", "{x}.new_ones(()) * {y}", ONES + " - {y}"),
    *("{x}.double().sin().float()", "g.bfloat16().float() - {x}", "g.half().to(torch.float32) + {x}"),
    *("{x} * c.each", "torch.where(c.flag, {x}, {y})", "c.each.sqrt() + {x}", "{x} * (c.t > 2)"),
]
NUMBERS = ["0.5", "c.beta", "(1 - c.beta**c.t)", "math.sqrt(c.beta)", "(1 / c.t)"]


def own(kernel, states=0, **coefficients):
    """Registers an update of one pass. A coefficient may be a function of the step's number."""

    def update(self, step):
        yield of.Pass(kernel, **{k: v(step.number) if callable(v) else v for k, v in coefficients.items()})

    members = {"update": update, "state": tuple("abcd"[:states]), "__module__": __name__}
    return of.register_optimizer(type("Own", (of.Update,), members))


def descend(p, g, state, c):
    return p - c.rate * g, state, ()


def draw_kernel(seed, operations=ELEMENTWISE):
    """Returns a kernel with two states and one term. It has a branch, `c.late`, and moves values between columns."""
    rng, names, lines = random.Random(seed), ["p", "g", "state[0]", "state[1]"], []

    def expression(template):
        return template.format(**{key: rng.choice(names) for key in "xyz"}, n=rng.choice(NUMBERS))

    # In turn, so that a few seeds use every operation.
    for index in range(6):
        always, late = operations[(6 * seed + index) % len(operations)], rng.choice(operations)
        lines.append(f"v{index} = " + expression(f"({late}) if c.late else ({always})" if index == 5 else always))
        names.append(f"v{index}")
    first, second = rng.choice(names), rng.choice(["p", "p.float()", "state[0].detach()", "v5", "c.beta"])
    lines.append(f"return p - 0.05 * (v0 + v1 + v2 + v3 + v4 + v5), ({first}, {second}), ({rng.choice(names)},)")
    source = "def kernel(p, g, state, c):\n" + "".join(f"    {line}\n" for line in lines)
    print(source)
    exec(source, scope := {"torch": torch, "F": F, "math": math})
    return scope["kernel"]


def squares(p, g, state, c):
    return p, state, (g * g,)


def coefficients_at(number, grad_squares):
    each = 1 / (1 + grad_squares)
    return {"beta": 0.7, "t": number, "late": number > 2, "each": each, "flag": each > 0.2}


def drawn_update(kernel):
    """Registers an update that gives the kernel a value for each tensor, and keeps its sum."""

    class Drawn(of.Update):
        def state_slots(self, shape):
            return of.Slot("a"), of.Slot("b"), of.Slot("total", shape=())

        def update(self, step):
            (grad_squares,) = yield of.Pass(squares)
            (step.statistics["total"],) = yield of.Pass(kernel, **coefficients_at(step.number, grad_squares))

    return of.register_optimizer(Drawn)


def assert_as_direct_calls(kernel, model, **options):
    """Takes four steps. Each is compared with a direct call on each tensor, from the same weights and state."""
    optimizer = of.build_optimizer(drawn_update(kernel)(no_decay=None, **options), model)
    for step in range(4):
        wanted = []
        for param, p, g in zip(model, weights(model), gradients_at(model, step), strict=True):
            param.grad = g.to(param.device)
            state = tuple(optimizer.state[param].get(key, torch.zeros_like(p)).cpu().clone() for key in "ab")
            c = SimpleNamespace(**coefficients_at(step + 1, (g * g).sum()))
            p, state, (term,) = kernel(p, g, state, c)
            wanted.append([p, *(each + 0 * p for each in state), term.mean()])
        optimizer.step()
        got = [[p, *(optimizer.state[p][key] for key in "ab"), optimizer.state[p]["total"] / p.numel()] for p in model]
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-5, check_device=False)
    return optimizer

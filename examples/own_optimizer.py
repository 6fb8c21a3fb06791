"""Your own optimizer and schedule. They get groups, clipping, master weights, FSDP2, resuming and `explain`."""

import torch

import optim_factories as of


def quasi_hyperbolic(p, g, state, c):
    m = c.beta * state[0] + (1 - c.beta) * g
    direction = (1 - c.nu) * g + c.nu * m
    return p * (1 - c.lr * c.decay) - c.lr * direction, (m,), ()  # new weights, new state, terms to sum


class QHM(of.Update):
    """Quasi-hyperbolic momentum (Ma and Yarats, 2018)."""

    lr: of.Positive = 0.1
    beta: of.Beta = 0.999
    nu: of.Share = 0.7

    state = ("momentum",)

    def update(self, step):
        yield of.Pass(quasi_hyperbolic, lr=self.lr, decay=self.weight_decay, beta=self.beta, nu=self.nu)


class Exponential(of.Schedule):
    """Falls by the same factor at each step, to `final` times the peak."""

    final: of.Share = 0.01

    def rate(self, t, span):
        return span.peak * self.final ** (min(t, span.length) / span.length)


qhm = of.register_optimizer(QHM)
exponential = of.register_schedule(Exponential)

if __name__ == "__main__":
    config = qhm(lr=1.0, beta=0.9, clip_grad=1.0, lr_scheduler=exponential(warmup_steps=10))
    model, inputs = torch.nn.Linear(4, 1), torch.randn(64, 4)
    print(of.explain(config, model, max_steps=200))
    optimizer, scheduler = of.build(config, model, max_steps=200)
    for _ in range(200):
        optimizer.zero_grad()
        (loss := (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()).backward()
        optimizer.step()
        scheduler.step()
    print(f"loss {loss:.2f}")

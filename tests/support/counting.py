"""Counts what a step would cost a GPU, on any device."""

import collections

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class Operations(TorchDispatchMode):
    """`counts` has torch's operations by name, without the views, which launch nothing."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "profiler" not in function.name():
            self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))


def steps_without_reading_a_value(config, shapes, dtype=torch.float32):
    """A meta tensor has no values, so whatever would stall a GPU to read one raises here."""
    import optim_factories as of

    model = torch.nn.ParameterList(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)
    optimizer, scheduler = of.build(config, model, 10)
    for _ in range(2):
        for param in model:
            param.grad = torch.empty_like(param)
        optimizer.step()
        scheduler.step()
    return optimizer

"""What the Triton runner's step would cost a GPU, as far as that shows without one. It measures no GPU time.

The runner runs on CPU tensors with its launches counted and not made, so the time is the host's alone.
"""

import collections
import logging
import statistics
import time
from unittest import mock

from contenders import MODELS, races
from step_time import new_model
from torch.utils._python_dispatch import TorchDispatchMode

import optim_factories as of
from optim_factories.runtime.runners import triton, triton_kernels


class Counter(TorchDispatchMode):
    """torch's operations that would launch a kernel. The step counts stay on the host, and launch none."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        on_counts = name in ("_foreach_add_", "full") or (name == "stack" and args[0][0].ndim == 0 and len(args[0]) > 9)
        self.count += not (function.is_view or on_counts or "profiler" in function.name() or "empty" in name)
        return function(*args, **(kwargs or {}))


class Launcher:
    def __init__(self) -> None:
        self.launches, self.bytes = 0, 0.0

    def __getitem__(self, grid: tuple[int, ...]):
        return self

    def __call__(self, *args, **constants) -> None:
        self.launches += 1
        if program := self.programs.get(constants.get("KERNEL")):
            weight, grad = (constants[name].primitive_bitwidth // 8 for name in ("PARAM", "GRAD"))
            widths = collections.defaultdict(lambda: 4, {0: weight + 4 * constants["MASTER"], 1: grad})
            self.bytes += sum(widths[column] for column in (*program.reads, *program.writes))

    programs: dict = {}  # noqa: RUF012


def measure(race, shapes) -> tuple[int, float, float]:
    launcher, real = Launcher(), triton.function_of

    def function_of(program):
        launcher.programs[real(program)] = program
        return real(program)

    race.config.optimizer_fn.triton, race.config.no_decay = True, None
    with (
        mock.patch.multiple(triton_kernels, run_pass=launcher, sum_per_tensor=launcher, move_numbers=launcher),
        mock.patch.multiple(triton, is_interpreted=lambda: True, function_of=function_of),
        mock.patch.object(triton.Triton, "is_right", lambda *_: True),
    ):
        step, times = of.build_optimizer(race.config, new_model(shapes, race.dtype, "cpu")).step, []
        for _ in range(15):
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        launcher.launches, launcher.bytes = 0, 0
        with Counter() as others:
            step()
    return launcher.launches + others.count, launcher.bytes, 1e3 * statistics.median(times)


def main() -> None:
    logging.getLogger("optim_factories").setLevel(logging.WARNING)
    print("| step | launches, 20 tensors | 2,000 tensors | bytes per parameter | least | host ms, 2,000 tensors |")
    print("|---" * 6 + "|")
    for race in races(on_gpu=False, model="small"):
        if race.name not in ("adafactor", "muon", "pytorch_adam_*"):
            (few, _, _), (many, moved, host) = (measure(race, MODELS["small"][:count]) for count in (20, 2000))
            print(f"| {race.name} | {few} | {many} | {moved:g} | {race.least_bytes} | {host:.1f} |", flush=True)


if __name__ == "__main__":
    main()

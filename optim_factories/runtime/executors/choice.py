"""Which executor runs an update on which tensors."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from optim_factories.core.errors import refusal
from optim_factories.core.log import warn_once
from optim_factories.core.update import Update
from optim_factories.runtime.batch import LOW_PRECISION, Batch, State, working_device, working_dtype
from optim_factories.runtime.executors import triton
from optim_factories.runtime.executors.base import Executor
from optim_factories.runtime.executors.foreach import Foreach
from optim_factories.runtime.executors.stacked import Compiled, Eager
from optim_factories.runtime.executors.te_adam import TEAdam
from optim_factories.runtime.executors.torch_kernels import TorchKernels, has_fused_kernel
from optim_factories.runtime.executors.vendors import Vendor
from optim_factories.runtime.sharding import Sharding, local
from optim_factories.runtime.state import count_step

COMPILE_FROM = 4_000_000
"""Parameters. From here compiling saves 1 to 10 ms a step, which repays its 15 s or so within an ordinary run."""
_triton_works: dict[tuple, bool] = {}


class Executors:
    """One optimizer's executors, made when first needed."""

    def __init__(self, count_parameters: Callable[[], int]) -> None:
        self._count_parameters, self._size = count_parameters, 0
        self._made: dict[Hashable, Executor] = {}

    def _get(self, key: Hashable, make: Callable[[], Executor]) -> Executor:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def choose(self, update: Update, param: Tensor, sparse: bool = False) -> Executor:
        kernel, device, dtype = update.library_kernel(), working_device(update, param), working_dtype(update, param)
        if sparse and not (update.accepts_sparse and update.backend == "torch"):
            remedy = "it cannot use sparse gradients; build the embedding with sparse=False, or use sgd"
            raise refusal("optim", update.name, remedy)
        if param.is_complex() and (kernel is None or update.backend != "torch"):
            raise refusal("optim", update.name, "it cannot update complex parameters; use adam, adamw or sgd")
        if kernel and update.backend != "torch":
            vendor = TEAdam if (update.backend, kernel.class_name) == ("te", "FusedAdam") else Vendor
            return self._get((vendor, device, *kernel.constructor.items()), lambda: vendor(update, device))

        only_torch = sparse or param.is_complex() or dtype in LOW_PRECISION
        if not only_torch and _wants_triton(update, param) and _triton_passes(update, param):
            return self._get((triton.Triton, device), lambda: triton.Triton(device))
        self._size = self._size or self._count_parameters()
        repays = (
            "compile" in update.executors and self._size >= COMPILE_FROM and (device.type == "cpu" or update.by_shape)
        )
        # torch's kernels take one dtype, and the casts around them cost more than the update.
        saves_casts = repays and dtype != param.dtype and not _chose_a_kernel(update)
        if kernel and (only_torch or not (update.compile or saves_casts)):
            fused = update.option("fused") if update.option("fused") is not None else update.foreach is None
            kind = "fused" if fused and has_fused_kernel(update, param) else "foreach" if update.foreach else "unfused"
            return self._get(kind, lambda: TorchKernels(kind))
        foreach = device.type != "cpu" and not update.compile if update.foreach is None else update.foreach
        if foreach and not update.by_shape:
            return self._get(Foreach, Foreach)
        stacked = Compiled if (repays if update.compile is None else update.compile) else Eager
        return self._get(stacked, stacked)


def _chose_a_kernel(update: Update) -> bool:
    is_set = any(update.option(name) is not None for name in ("fused", "foreach", "compile"))
    return is_set or bool(update.option("capturable"))


def _wants_triton(update: Update, param: Tensor) -> bool:
    if update.triton and not (param.is_cuda or param.is_meta or triton.is_interpreted()):
        remedy = f"the parameters are on {param.device}; move them to a GPU, or for a test set TRITON_INTERPRET=1"
        raise refusal("optimizer_fn.triton", True, remedy)
    by_default = param.is_cuda and not _chose_a_kernel(update)
    # A tensor subclass, such as a quantized weight, has no plain address.
    covered = type(local(param)) in (Tensor, torch.nn.Parameter) and param.dtype in triton.DTYPES and not param.is_meta
    able = covered and not (update.by_shape or update.on_host)
    return able and (by_default if update.triton is None else update.triton)


def _triton_passes(update: Update, param: Tensor) -> bool:
    """Whether a tiny update on this device equals the eager one. It is tried once."""
    switches = tuple(value for value in vars(update).values() if isinstance(value, bool))
    key = (type(update), switches, update.state_for(()), param.device, param.dtype)
    if key not in _triton_works:
        try:
            _compare_with_eager(update, param.device, param.dtype)
            _triton_works[key] = True
        except Exception as error:  # Triton is missing, or its compiler or driver fails in any of many ways
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}"
            warn_once(f"{update.name}: Triton is not usable on {param.device} ({cause}); using torch's operations.")
            _triton_works[key] = False
    return _triton_works[key]


@torch.no_grad()
def _compare_with_eager(update: Update, device: torch.device, dtype: torch.dtype) -> None:
    # A rate that is large enough to show, whatever the schedule's is just now.
    update = type(update).from_group(update.as_group() | {"lr": 0.05, "weight_decay": 0.1})
    outcomes = []
    for executor in (triton.Triton(device), Eager()):
        generator = torch.Generator().manual_seed(0)

        def draw(generator: torch.Generator = generator) -> list[Tensor]:
            # Each fills one block and part of the next.
            return [torch.randn(48, 64, generator=generator, device="cpu").to(device, dtype) for _ in range(2)]

        weights = draw()
        states: list[State] = [{} for _ in weights]
        for _ in range(2):
            for batch in executor.prepare(Batch(update, Sharding(), None, weights, states, weights, draw())):
                list(executor.step(batch, torch.full((), 0.5, device=device)))
                count_step(batch)
        outcomes.append([tensor.float() for tensor in (*weights, *(v for state in states for v in state.values()))])
    tolerance = max(1e-2 if update.matrix_key else 1e-4, 2 * torch.finfo(dtype).eps)
    for ours, eager in zip(*outcomes, strict=True):
        # A sign may flip where its argument is rounding noise.
        if (wrong := (~torch.isclose(ours, eager, tolerance, tolerance)).float().mean().item()) > 1e-3:
            raise ArithmeticError(f"a test update differs from the eager one in {wrong:.0%} of a tensor")

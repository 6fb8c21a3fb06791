"""What an optimizer is: options, state and pure arithmetic. docs/your-own.md shows how to write one."""

import dataclasses
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

from optim_factories.core.checks import NonNegative, Positive, Text, Values
from optim_factories.core.registry import Definition

if TYPE_CHECKING:
    import torch
    from torch import Tensor

OPTIMIZERS: dict[str, type["Update"]] = {}
BETAS = ("beta1", "beta2", "beta3")

Shape = tuple[int, ...]
Tensors = tuple["Tensor", ...]
Result = tuple["Tensor", Tensors, Tensors]
"""The new weights, the new state, and the terms to be summed over each tensor."""
Decay = Literal["L2", "decoupled"]


class Coefficients(Protocol):
    """What a Pass was given, as attributes."""

    def __getattr__(self, name: str) -> Any: ...


Kernel = Callable[["Tensor", "Tensor", Tensors, Coefficients], Result]
"""A pure, elementwise function of weights, gradient, state and coefficients."""


def gradient_squares(p: "Tensor", g: "Tensor", state: Tensors, c: Coefficients) -> Result:
    return p, state, (g * g,)


class Pass:
    """One sweep of a kernel over the tensors. Yielding it gives back the kernel's sums, one number per tensor.

    A coefficient is a number, a tensor with one number per parameter, or a bool, on which the kernel may branch.
    """

    axes: tuple[int | None, ...] | None = None

    def __init__(self, kernel: Kernel, /, **coefficients: "float | Tensor") -> None:
        self.kernel, self.coefficients = kernel, coefficients

    def summed_along(self, *axes: int | None) -> "Pass":
        """For an update with `by_shape`: sums each term along one axis, or with None over the whole tensor."""
        self.axes = axes
        return self


@dataclass(frozen=True)
class MatrixPass:
    """Takes the one term of `direction` as whole matrices, and runs `then` with their transform as the gradient."""

    direction: Pass
    transform: Callable[["Tensor"], "Tensor"]
    """Of a stack of matrices."""
    then: Pass
    dtype: "torch.dtype"
    """What the matrices are sent between ranks in."""
    split_fused: bool = True
    """Under Megatron, a matrix that holds several, such as Q, K and V, is transformed part by part."""


@dataclass(frozen=True)
class Step:
    """What an update knows of the tensors that it is about to change."""

    number: int
    """From 1."""
    dtype: "torch.dtype"
    device: "torch.device"
    shape: Shape
    """That of each whole tensor, if the update has `by_shape`."""
    statistics: dict[str, "Tensor"]
    """Stacked, with a row per tensor. Assign to an entry to keep a new value."""


Passes = Generator[Pass | MatrixPass, list["Tensor"], None]


@dataclass(frozen=True)
class LibraryKernel:
    """A library's optimizer class that does the same arithmetic, and how to call it."""

    class_name: str
    group: Mapping[str, object]
    constructor: Mapping[str, object] = field(default_factory=dict)


def added_option(default: object) -> Any:
    """A keyword-only option that groups hold only when it is set: torch.distributed.checkpoint needs every key of a
    group in the checkpoints that it reads, older ones included."""
    return field(default=default, kw_only=True, metadata={"added": True})


@dataclass(frozen=True)
class Traits(Definition):
    """What an update can do. The runtime asks these, and never for a name."""

    registry: ClassVar[dict[str, type]] = OPTIMIZERS
    state: ClassVar[tuple[str, ...]] = ()
    """The names of the state tensors that have the parameter's shape. They start at 0."""
    elementwise: ClassVar[bool] = True
    """False if an element's update depends on other elements, as through a norm."""
    by_shape: ClassVar[bool] = False
    """Each call of `update` gets tensors of one shape, and per-tensor values broadcast against them."""
    counts_steps: ClassVar[bool] = True
    """If False, no count is kept, and `Step.number` only tells the first step (1) from the later ones (2)."""
    fp32_state: ClassVar[bool] = True
    """If False, low-precision parameters without master weights get state of their own dtype, as in torch."""
    on_host: ClassVar[bool] = False
    accepts_sparse: ClassVar[bool] = False
    matrix_key: ClassVar[str | None] = None
    """If set, the update is for hidden matrices. This key marks their groups, and the others get `for_the_rest`."""
    backends: ClassVar[tuple[str, ...]] = ("torch",)
    executors: ClassVar[tuple[str, ...]] = ("foreach", "compile", "triton")
    torch_only: ClassVar[tuple[str, ...]] = ()
    """Options that the other backends cannot honour."""
    mirrors: ClassVar[tuple[str, str] | None] = None
    """The library and class that it equals, whose configs and checkpoints are then understood."""


@dataclass(frozen=True, kw_only=True)
class Update(Traits):
    """An optimizer. Subclass it with options as fields, name the `state`, and write `update`."""

    lr: Positive = 1e-3
    weight_decay: NonNegative = 0.0
    master_weights: bool = False
    foreach: bool | None = None
    compile: bool | None = None
    triton: bool | None = added_option(None)
    backend: Text = "torch"

    def update(self, step: Step) -> Passes:
        """Yields the passes of one update. The options are the group's, with its current rate and decay."""
        raise NotImplementedError

    @property
    def decay(self) -> Decay:
        """Whether the decay joins the gradient (L2) or acts on the weights."""
        return "decoupled"

    @property
    def family(self) -> str:
        """Optimizers of one family and decay read each other's checkpoints."""
        return self.name

    @property
    def own_clip(self) -> float | None:
        """A limit on the global gradient norm that is part of the update itself."""
        return None

    def state_for(self, shape: Shape) -> tuple[str, ...]:
        return self.state

    def statistics_for(self, shape: Shape) -> Mapping[str, Shape]:
        """The names and shapes of the state that is smaller than the parameter. It is never sharded."""
        return {}

    def narrow_state(self) -> Mapping[str, str]:
        """By key, the name of the dtype of any state that a backend keeps in less than fp32."""
        return {}

    def for_the_rest(self) -> "Update":
        raise NotImplementedError

    def not_matrices(self) -> tuple[str, tuple[str, ...] | None]:
        """The option that lists, as globs, the matrices to leave to `for_the_rest`, and its value."""
        return "", None

    def library_kernel(self) -> LibraryKernel | None:
        """The backend's own kernel, if it has one for these options."""
        return None

    def option(self, name: str) -> Any:
        """For the options that only some optimizers have, such as torch's `fused`."""
        return getattr(self, name, None)

    def problems(self) -> Iterator[tuple[str, str]]:
        """(option, remedy) for each option that does not fit the others."""
        chosen = [name for name in ("foreach", "fused", "compile", "triton") if self.option(name)]
        if len(chosen) > 1:
            yield chosen[0], f"{chosen[0]} and {chosen[1]} are different kernels; set only one"
        if self.triton and self.option("capturable"):
            yield "triton", "capturable needs torch's kernel; set only one"
        if self.backend not in self.backends:
            yield "backend", f"{self.name} runs on {', '.join(self.backends)}"
        elif self.backend != "torch":
            refused = [name for name in (*self.torch_only, "foreach", "compile", "triton") if self.option(name)]
            for name in refused + ["fused"] * (self.option("fused") is False):
                yield name, f"backend {self.backend!r} cannot honour it; use backend='torch'"

    @classmethod
    def beta_names(cls) -> tuple[str, ...]:
        names = tuple(name for name in BETAS if name in cls.__dataclass_fields__)
        return names if len(names) > 1 else ()

    def as_group(self) -> Values:
        """The options as torch's groups hold them, with the betas as one tuple."""
        betas = self.beta_names()
        values = {
            each.name: getattr(self, each.name)
            for each in dataclasses.fields(self)
            if each.name not in betas and not (each.metadata.get("added") and getattr(self, each.name) == each.default)
        }
        return values | ({"betas": tuple(getattr(self, name) for name in betas)} if betas else {})

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> "Update":
        values = {name: group[name] for name in cls.__dataclass_fields__ if name in group}
        values |= dict(zip(cls.beta_names(), group.get("betas", ()), strict=False))
        return cls(**{name: values[name] for name in cls.option_names() if name in values})

"""What a modifier is: something that any update can gain, written once. Each has a file in modifiers/."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from optim_factories.core.declarations import Slot
from optim_factories.core.update import Coefficients, Tensors, Update, shared_options

MODIFIERS: dict[str, type["Modifier"]] = {}


@dataclass(frozen=True)
class Modifier:
    """Arithmetic that is traced into the end of the pass that moves the weights, so it costs no pass of its own."""

    update: Update
    option: ClassVar[str]
    """The option of every optimizer that turns it on."""
    slots: ClassVar[tuple[Slot, ...]] = ()

    def __init_subclass__(cls) -> None:
        MODIFIERS[cls.option] = cls

    def adjust(self, update: Update) -> Update:
        """Returns the options that the update's own arithmetic is to see."""
        return update

    def coefficients(self) -> dict[str, float]:
        return {}

    @staticmethod
    def kernel(p: Any, moved: Any, state: Tensors, c: Coefficients) -> tuple[Any, Tensors]:
        """Maps the weights before and after the update's move, and its own slots, to the final weights and slots."""
        raise NotImplementedError

    def problems(self) -> Iterator[str]:
        """Yields a remedy for each of the update's options that it cannot work with."""
        if self.update.backend != "torch" and self.update.library_kernel():
            yield f"the kernel of backend {self.update.backend!r} lacks it; use an optimizer with backend='torch'"
        elif self.update.library_kernel() and (self.update.fused or self.update.capturable):
            yield "torch's own kernel lacks it; leave fused and capturable unset"


def modifiers_of(update: Update) -> tuple[Modifier, ...]:
    """Lists the modifiers that the update's options turn on."""
    options = shared_options(update)
    return tuple(cls(update) for name, cls in MODIFIERS.items() if options.get(name))

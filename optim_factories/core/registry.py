"""The optimizers and schedules that exist, by name."""

import dataclasses
import inspect
import re
from typing import TYPE_CHECKING, ClassVar, TypeVar

from optim_factories.core.errors import refusal

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:
    dataclass_transform = lambda **_: lambda function: function  # noqa: E731


@dataclasses.dataclass(frozen=True)
class Definition:
    """A frozen dataclass of options. The first line of its docstring is its summary."""

    name: ClassVar[str]
    """By default the class's name, in lower case with underscores."""
    registry: ClassVar[dict[str, type]]

    @classmethod
    def option_names(cls) -> tuple[str, ...]:
        return tuple(field.name for field in dataclasses.fields(cls))


Defined = TypeVar("Defined", bound=Definition)


def name_of(cls: type) -> str:
    return vars(cls).get("name") or re.sub(r"(?<=[a-z0-9])(?=[A-Z][a-z])", "_", cls.__name__).lower()


@dataclass_transform(frozen_default=True)
def define(cls: type[Defined], name: str | None = None) -> type[Defined]:
    """Makes the class a frozen dataclass, unless it is one already, and enters it in its kind's registry."""
    for option in inspect.get_annotations(cls):
        if not hasattr(cls, option) and "__dataclass_fields__" not in vars(cls):
            raise refusal(f"{cls.__name__}.{option}", None, "give the option a default")
    if "__dataclass_fields__" not in vars(cls):
        cls = dataclasses.dataclass(frozen=True)(cls)
    cls.name = name or name_of(cls)
    cls.registry[cls.name] = cls
    return cls

"""Writes the stub that lets editors complete the generated factories: `make stubs`."""

import inspect
import re
from pathlib import Path

from optim_factories.factories import generated
from optim_factories.factories.compose import SharedOptions

STUB = Path(generated.__file__).with_suffix(".pyi")
HEAD = """# Written by `make stubs` from the optimizers' and schedules' classes.
from typing import Any, Dict, List, Optional, Union

import nemo_run as run
from typing_extensions import Unpack

from optim_factories.factories.compose import SharedOptions
"""


def _argument(parameter):
    annotation = re.sub(r"optim_factories[\w.]+", "run.Config", inspect.formatannotation(parameter.annotation))
    default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
    return f"{parameter.name}: {annotation.replace('NoneType', 'None')}{default}"


def _function(name):
    factory = getattr(generated, name)
    parameters = inspect.signature(factory).parameters
    shared = SharedOptions.__annotations__ if "lr_scheduler" in parameters else ()
    own = [each for each in parameters.values() if each.name not in shared]
    lines = [_argument(each) for each in own if each.kind is not each.KEYWORD_ONLY]
    keywords = [_argument(each) for each in own if each.kind is each.KEYWORD_ONLY]
    lines += ["*"] * bool(keywords) + keywords + ["**shared: Unpack[SharedOptions]"] * bool(shared)
    doc = "\n".join(f"    {line}".rstrip() for line in inspect.getdoc(factory).splitlines()).lstrip()
    return (
        f"\ndef {name}(\n" + "".join(f"    {line},\n" for line in lines) + f') -> run.Config:\n    """{doc}\n    """\n'
    )


def stub_text():
    return f"{HEAD}\n__all__ = {generated.__all__}\n" + "".join(map(_function, generated.__all__))


if __name__ == "__main__":
    STUB.write_text(stub_text())

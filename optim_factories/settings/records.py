"""Lists of small records in a config (parameter rules, phases), given as configs, objects or mappings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from optim_factories.settings.calls import read_call
from optim_factories.settings.errors import Report, suggest
from optim_factories.settings.fields import FIELDS, Check, check_fields

Record = TypeVar("Record")


def resolve_records(
    kind: type[Record], factory: str, items: Any, field: str, report: Report, checks: Mapping[str, Check] = FIELDS
) -> tuple[Record, ...]:
    if items is None:
        return ()
    if not isinstance(items, (list, tuple)):
        report.error(field, items, f"use a list, as in [{factory}(...)]")
        return ()
    fields = dataclasses.fields(kind)  # type: ignore[arg-type]
    names = [entry.name for entry in fields]
    required = {entry.name: None for entry in fields if entry.default is dataclasses.MISSING}
    records = []
    for index, item in enumerate(items):
        known_problems, prefix = len(report.problems), f"{field}[{index}]"
        if not isinstance(item, Mapping) and read_call(item).name not in (factory, kind.__name__):
            report.error(prefix, item, f"use {factory}(...)")
            continue
        given = required | dict(item if isinstance(item, Mapping) else read_call(item).arguments)
        for key in [key for key in given if key not in names]:
            report.error(f"{prefix}.{key}", given.pop(key), f"no such setting; {suggest(str(key), names)}")
        values = check_fields(given, prefix + ".", report, checks)
        if len(report.problems) == known_problems:
            records.append(kind(**values))
    return tuple(records)

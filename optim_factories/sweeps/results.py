"""Finds runs, and reads how each one stands."""

import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from optim_factories.training.folder import Row, RunFolder

RATE = "optimizer_fn.lr"
Settings = dict[str, Any]


@dataclass(frozen=True)
class Result:
    path: str
    status: str
    """done, diverged, failed or running."""
    val_loss: float | None
    """The final one, of a run that is done."""
    steps: int
    settings: Settings
    error: str | None
    changes: dict[str, list[str]]
    """The settings that a resume changed, by step."""
    rows: list[Row] = field(repr=False)
    name: str = ""
    """Runs that differ only in their seed share it."""
    family: str = ""
    """Runs that differ only in their seed and rate share it."""


def runs_under(root: Path) -> Iterator[RunFolder]:
    """A link is followed where it names a run, so that a folder of links can gather some."""
    if (folder := RunFolder(root)).is_a_run():
        yield folder
    for parent, names, _ in os.walk(root):
        names[:] = sorted(name for name in names if not name.startswith("."))
        yield from (folder for name in names if (folder := RunFolder(Path(parent, name))).is_a_run())


def read_result(folder: RunFolder) -> Result:
    record, rows = folder.record(), folder.rows()
    last_loss = float(rows[-1]["val_loss"]) if rows and rows[-1]["val_loss"] else None
    status, error = record.get("status", "done"), record.get("error")  # format 1's release recorded none
    if folder.is_owned() or (status in ("queued", "running") and RunFolder(folder.path.parent).is_owned()):
        status = "running" if status in ("queued", "running", "failed") or not record else status
    elif status in ("queued", "running") or not (record or folder.model.is_dir()):
        status, error = "failed", "It ended early; launch it again to resume."
    if status == "done" and last_loss is None:
        status, error = "failed", "Its metrics.csv has no final validation loss."
    elif status == "done" and not math.isfinite(last_loss or 0):
        status = "diverged"
    steps, loss = int(rows[-1]["step"]) + 1 if rows else 0, last_loss if status == "done" else None
    return Result(
        str(folder.path), status, loss, steps, record.get("settings", {}), error, record.get("changes", {}), rows
    )


def mean_and_spread(runs: list[Result]) -> tuple[float | None, float | None]:
    """The spread is the sample standard deviation."""
    losses = [each.val_loss for each in runs if each.val_loss is not None]
    return statistics.fmean(losses) if losses else None, statistics.stdev(losses) if len(losses) > 1 else None

"""Everything that decides a run's result, as one flat record. Two runs are the same if these are equal."""

import dataclasses
import json
import os
import zlib
from pathlib import Path
from typing import Any

from optim_factories.core.calls import is_config, read_call
from optim_factories.core.errors import Report
from optim_factories.core.files import absolute
from optim_factories.core.resolve import resolve
from optim_factories.preflight.job import Job

JOB_SETTINGS = ("model", "data", "max_steps", "batch_size", "seq_length", "precision", "resume_from")
"""Losses compare only where these agree."""
_SAMPLES, _SAMPLE = 256, 4096


def settings_of(job: Job, optim: object, data_checksum: str) -> dict[str, Any]:
    found = resolve(optim, Report(), job.batch_size * job.seq_length)
    paths = {name: _located(getattr(job, name)) for name in ("model", "resume_from")}
    if (model := paths["model"]) and os.path.isdir(model):
        paths["model"] = f"{model}@{_sampled_checksum(Path(model))}"
    settings = {
        "optimizer": found.optimizer.name,
        **{f"optimizer_fn.{name}": value for name, value in found.optimizer.options.items()},
        "lr_scheduler": found.schedule.name,
        **{f"lr_scheduler.{name}": value for name, value in found.schedule.options.items()},
        "clip_grad": found.clip_grad,
        **vars(found.groups),
        **{name: getattr(job, name) for name in (*JOB_SETTINGS, "seed")} | paths | {"data": job.data and data_checksum},
        **job.loss_scaling,
    }
    return json.loads(json.dumps(settings, default=_plain))


def _located(name: str | None) -> str | None:
    """Links stay as they are, since a worker in a container may see others."""
    return os.path.abspath(absolute(name)) if name and os.path.exists(absolute(name)) else name


def _sampled_checksum(folder: Path) -> str:
    """Tells a retrained model from the last one in its folder, without reading gigabytes for each run."""
    checksum = 0
    for file in sorted(file for file in folder.iterdir() if file.suffix in (".safetensors", ".bin")):
        with file.open("rb") as stream:
            for offset in range(0, size := file.stat().st_size, max(_SAMPLE, size // _SAMPLES)):
                stream.seek(offset)
                checksum = zlib.crc32(stream.read(_SAMPLE), checksum)
    return f"{checksum:08x}"


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    return read_call(value).name if callable(value) or is_config(value) else str(value)

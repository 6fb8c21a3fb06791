"""The bundled job: its arguments and their checks. Heavy imports wait until it runs."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional

import nemo_run as run

from optim_factories.compat.versions import check_age, check_for_nemo
from optim_factories.factories.optimizers import adamw
from optim_factories.factories.schedules import cosine_annealing
from optim_factories.settings.errors import Report, refusal
from optim_factories.settings.fields import FIELDS, check_fields, count, optional, text
from optim_factories.settings.megatron import LOSS_SCALE_DEFAULTS
from optim_factories.targets.types import Count, Optim


def _path(value: Any) -> str:
    return text(os.fspath(value) if isinstance(value, os.PathLike) else value)


_JOB_FIELDS = (
    FIELDS
    | {"max_steps": count(1)}
    | dict.fromkeys(("model", "data", "out_dir"), optional(_path))
    | {name: optional(FIELDS[name]) for name in LOSS_SCALE_DEFAULTS}
)


def train(
    optim: Optional[Optim] = None,
    max_steps: Count = 400,
    model: Optional[str] = None,
    data: Optional[str] = None,
    out_dir: Optional[str] = None,
    batch_size: Count = 16,
    seq_length: Count = 128,
    precision: str = "32-true",
    val_every: Count = 50,
    checkpoint_every: Count = 100,
    seed: int = 0,
    loss_scale: Optional[float] = None,
    initial_loss_scale: Optional[float] = None,
    min_loss_scale: Optional[float] = None,
    loss_scale_window: Optional[Count] = None,
    hysteresis: Optional[Count] = None,
) -> None:
    """Train a causal language model on text, with any PyTorch-path optimizer factory.

    Args:
        optim: An optimizer factory. The default is AdamW at 3e-3 with a cosine.
        max_steps: The number of optimizer updates.
        model: A Hugging Face name or folder. The default is a small byte-level GPT.
        data: A text file, or a folder of them. The default is Python's own reference manual.
        out_dir: Where metrics.csv, checkpoints and the final model go. A run resumes from it.
            The default is a new folder under runs/.
        batch_size: Sequences per update, over all ranks.
        seq_length: Tokens per sequence.
        precision: 32-true, bf16-mixed, bf16-true, 16-mixed or 16-true.
        val_every: Updates between validations.
        checkpoint_every: Updates between checkpoints.
        seed: Seeds the initial weights, the batches and dropout.
        loss_scale: A fixed fp16 loss scale. This and the next four are LossScaler's options.
    """
    arguments, report = dict(locals()), Report()
    job = resolve_job(arguments, report)
    check_for_nemo(report, megatron=False)
    check_age("transformers", report)
    report.raise_problems()
    assert job is not None
    from optim_factories.training.fit import fit

    fit(job, default_optim() if optim is None else optim)


def default_optim() -> run.Config:
    return adamw(lr=3e-3, beta2=0.95, weight_decay=0.1, clip_grad=1.0, lr_scheduler=cosine_annealing(warmup_ratio=0.05))


def new_out_dir() -> str:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise refusal("out_dir", None, "the ranks have to agree on it; name a folder")
    return str(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}").absolute())


@dataclass(frozen=True)
class Job:
    max_steps: int
    model: str | None
    data: str | None
    out_dir: str | None
    batch_size: int
    seq_length: int
    precision: str
    val_every: int
    checkpoint_every: int
    seed: int
    loss_scaling: dict[str, Any]


def resolve_job(arguments: dict[str, Any], report: Report) -> Job | None:
    known_problems = len(report.problems)
    values = check_fields({k: v for k, v in arguments.items() if k != "optim"}, "", report, _JOB_FIELDS)
    if len(report.problems) > known_problems:
        return None
    scaling = {name: value for name in LOSS_SCALE_DEFAULTS if (value := values.pop(name)) is not None}
    dtype = values["precision"]
    for name, value in scaling.items() if dtype != "fp16" else ():
        report.error(name, value, "loss scaling is for fp16; set precision=16-mixed or 16-true")
    is_true = dtype == "fp32" or str(arguments["precision"]).endswith("-true")
    values["precision"] = f"{dtype.removeprefix('fp')}-{'true' if is_true else 'mixed'}"
    return Job(**values, loss_scaling=scaling)


def check_ranks(batch_size: int, ranks: int, report: Report) -> None:
    if batch_size % ranks:
        report.error("batch_size", batch_size, f"it is shared by {ranks} ranks; use a multiple of {ranks}")

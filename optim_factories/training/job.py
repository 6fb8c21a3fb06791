"""The bundled job. Heavy imports wait until it runs."""

import os
import time
from pathlib import Path
from typing import Annotated, Optional

from optim_factories.compat.versions import check_age, check_for_nemo
from optim_factories.core.calls import Call
from optim_factories.core.checks import Count, CountOrZero, Positive, Precision, text
from optim_factories.core.errors import Report, refusal
from optim_factories.preflight.job import default_optim, resolve_job
from optim_factories.targets.signatures import parseable
from optim_factories.targets.types import Optim

PathText = Annotated[str, lambda value: text(os.fspath(value) if isinstance(value, os.PathLike) else value)]


@parseable
def train(
    optim: Optional[Optim] = None,
    max_steps: Count = 400,
    model: PathText | None = None,
    data: PathText | None = None,
    out_dir: PathText | None = None,
    batch_size: Count = 16,
    seq_length: Count = 128,
    precision: Precision = "32-true",
    val_every: Count = 50,
    checkpoint_every: Count = 100,
    seed: CountOrZero = 0,
    loss_scale: Positive | None = None,
    initial_loss_scale: Positive | None = None,
    min_loss_scale: Positive | None = None,
    loss_scale_window: Count | None = None,
    hysteresis: Count | None = None,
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
    job = resolve_job(Call(train, arguments), report)
    check_for_nemo(report, megatron=False)
    check_age("transformers", report)
    report.raise_problems()
    assert job is not None
    from optim_factories.training.fit import fit

    fit(job, default_optim() if optim is None else optim, job.out_dir or new_out_dir())


def new_out_dir() -> str:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise refusal("out_dir", None, "the ranks have to agree on it; name a folder")
    return str(Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}").absolute())

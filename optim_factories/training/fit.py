"""Runs the bundled job on a Lightning Trainer."""

import itertools
import os
import signal
import sys
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException
from nemo.lightning.pytorch.optim import PytorchOptimizerModule

from optim_factories.core.errors import Report
from optim_factories.core.log import logger
from optim_factories.core.megatron import NEEDS_MEGATRON
from optim_factories.hosts.lightning.precision import ScaledFP16
from optim_factories.preflight.job import Job, check_ranks
from optim_factories.runtime.assemble import built
from optim_factories.runtime.scaler import LossScaler
from optim_factories.training.model import LanguageModel
from optim_factories.training.records import Records


class _StepBar(TQDMProgressBar):
    """Counts updates up to max_steps, where Lightning's counts the batches of an epoch."""

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: object) -> None:
        self.train_progress_bar.total = trainer.max_steps
        self.train_progress_bar.n = self.train_progress_bar.initial = trainer.global_step

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: object, batch_idx: int
    ) -> None:
        if self.is_enabled and (
            trainer.global_step % self.refresh_rate == 0 or trainer.global_step == trainer.max_steps
        ):
            self.train_progress_bar.n = trainer.global_step
            self.train_progress_bar.set_postfix(self.get_metrics(trainer, pl_module))


def fit(job: Job, optim: object, folder: str) -> None:
    optim, report = built(optim), Report()
    if not isinstance(optim, PytorchOptimizerModule):
        report.error("optim", type(optim).__name__, NEEDS_MEGATRON)
    under_torchrun = TorchElasticEnvironment.detect()
    ranks = int(os.environ["WORLD_SIZE"]) if under_torchrun else 1
    per_node = int(os.environ["LOCAL_WORLD_SIZE"]) if under_torchrun else 1
    if not under_torchrun and int(os.environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        report.error("launcher", None, "each Slurm task would train alone; give the executor launcher='torchrun'")
    check_ranks(job.batch_size, ranks, report)
    report.raise_problems()

    model = LanguageModel(job)
    optim.connect(model)
    out_dir = Path(folder).expanduser()
    records = Records(job, out_dir)
    plugins: list[Any] = [TorchElasticEnvironment() if ranks > 1 else LightningEnvironment()]
    is_fp16 = job.precision.startswith("16")
    if is_fp16:
        plugins.append(ScaledFP16(job.precision, LossScaler(**job.loss_scaling)))
    precision: Any = None if is_fp16 else job.precision
    trainer = pl.Trainer(
        accelerator="auto",
        devices=per_node,
        num_nodes=ranks // per_node,
        strategy="ddp" if ranks > 1 else "auto",
        precision=precision,
        plugins=plugins,
        max_steps=job.max_steps,
        callbacks=[records, _StepBar(refresh_rate=1 if sys.stdout.isatty() else 10)],
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        default_root_dir=out_dir,
    )
    size = sum(param.numel() for param in model.parameters())
    device = trainer.strategy.root_device.type
    logger.info(
        "Training %s parameters on %s tokens: %s, %d rank(s).", f"{size:,}", f"{model.corpus.size:,}", device, ranks
    )
    try:
        # The model draws each batch from the step, so the loader only ticks.
        trainer.fit(model, itertools.count(), ckpt_path=records.latest_checkpoint())
    except SIGTERMException:  # Lightning's would exit with 0
        raise SystemExit(128 + signal.SIGTERM) from None
    if trainer.is_global_zero:
        model.network.save_pretrained(out_dir / "model")
        if model.tokenizer is not None:
            model.tokenizer.save_pretrained(out_dir / "model")
        logger.info(records.summary())

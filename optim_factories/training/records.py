"""What the job leaves in `out_dir`: metrics and checkpoints that survive a kill at any moment."""

import math
import os
import re
import zipfile
from pathlib import Path
from typing import Any

import lightning.pytorch as pl

from optim_factories.core.errors import refusal
from optim_factories.core.log import logger
from optim_factories.hosts.nemo.common import unscaled_rate
from optim_factories.preflight.job import Job

HEADER = "step,lr,train_loss,val_loss\n"
_CHECKPOINTS_KEPT = 2


class Records(pl.Callback):
    def __init__(self, job: Job, out_dir: Path) -> None:
        self._job = job
        self.metrics, self._folder = out_dir / "metrics.csv", out_dir / "checkpoints"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise refusal("out_dir", str(out_dir), f"it cannot be created: {error.strerror}") from None
        first_line = self._lines()[:1]
        if first_line and first_line[0].strip().replace('"', "") != HEADER.strip():
            raise refusal("out_dir", str(out_dir), "it holds a metrics.csv from something else; use another folder")

    def _lines(self) -> list[str]:
        return self.metrics.read_text("utf-8-sig", "replace").splitlines(True) if self.metrics.exists() else []

    def _checkpoints(self) -> dict[int, Path]:
        matches = (re.fullmatch(r"step-(\d+)\.ckpt", path.name) for path in self._folder.iterdir())
        return dict(sorted((int(match[1]), self._folder / match[0]) for match in matches if match))

    def latest_checkpoint(self) -> Path | None:
        checkpoints = self._checkpoints()
        for step, path in reversed(checkpoints.items()):
            if zipfile.is_zipfile(path):
                done = " There is nothing left to train; raise max_steps to go on." * (step >= self._job.max_steps)
                logger.info("Resuming from %s.%s", path, done)
                return path
            logger.warning("%s is cut short; trying the checkpoint before it.", path)
        if checkpoints:
            raise refusal(
                "out_dir", str(self._folder.parent), "its checkpoints are damaged; remove them to start afresh"
            )
        return None

    def on_train_start(self, trainer: pl.Trainer, pl_module: object) -> None:
        """Runs once the checkpoint has loaded. Rows after it are about to be written again."""
        if trainer.is_global_zero:
            rows = [row for row in self._lines()[1:] if row.endswith("\n")][: trainer.global_step]
            unfinished = self.metrics.with_suffix(".partial")
            unfinished.write_text(HEADER + "".join(rows))
            _finish(unfinished, self.metrics)
            for leftover in self._folder.glob("step-*.partial"):
                leftover.unlink()

    def on_before_backward(self, trainer: pl.Trainer, pl_module: object, loss: object) -> None:
        self._rate = unscaled_rate(trainer.optimizers[0])  # by the end of the batch, the schedule has moved on

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: object, batch_idx: int
    ) -> None:
        done, job = trainer.global_step, self._job
        loss = float(trainer.strategy.reduce(outputs["loss"].detach().clone()))
        if not math.isfinite(loss) and not job.precision.startswith("16"):  # there, the scaler skips the update
            raise FloatingPointError(f"The loss is {loss} at step {done - 1}; lower the rate, or set optim.clip_grad.")
        pl_module.log("train_loss", loss, prog_bar=True)
        val_loss = ""
        if done % job.val_every == 0 or done == job.max_steps:
            value = pl_module.validation_loss()
            pl_module.log("val_loss", value, prog_bar=True)
            val_loss = f"{value:.9g}"
        if trainer.is_global_zero:
            with self.metrics.open("a") as file:
                file.write(f"{done - 1},{self._rate!r},{loss:.9g},{val_loss}\n")
        if done % job.checkpoint_every == 0 or done == job.max_steps:
            self._save(trainer, done)

    def _save(self, trainer: pl.Trainer, step: int) -> None:
        unfinished = self._folder / f"step-{step:08d}.partial"
        trainer.save_checkpoint(unfinished)
        if trainer.is_global_zero:
            _finish(unfinished, unfinished.with_suffix(".ckpt"))
            for path in [path for at, path in self._checkpoints().items() if at <= step][:-_CHECKPOINTS_KEPT]:
                path.unlink()

    def summary(self) -> str:
        rows = [row.strip().split(",") for row in self._lines()[1:]]
        if not rows:
            return f"No metrics in {self.metrics}."
        first, last = float(rows[0][2]), float(rows[-1][2])
        validation = f", val_loss {float(rows[-1][3]):.3f}" if rows[-1][3] else ""
        return f"{len(rows)} steps: train_loss {first:.3f} -> {last:.3f}{validation}. Metrics: {self.metrics}"


def _finish(unfinished: Path, path: Path) -> None:
    with unfinished.open("rb") as file:
        os.fsync(file.fileno())
    unfinished.replace(path)

"""Which checkpoint a launch starts from, and whether that is the same run."""

import os
import pickle
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.io import TorchCheckpointIO

from optim_factories.core.errors import refusal
from optim_factories.core.files import absolute, replacing
from optim_factories.core.log import log_resume_changes, logger
from optim_factories.preflight.job import SIZES, Job
from optim_factories.runtime.checkpoint import START_AFRESH
from optim_factories.training.folder import RunFolder, source_of


class PlainFiles(TorchCheckpointIO):
    """Checkpoints as plain files. Lightning reads a path as a URL or pattern, and writes via the temporary folder."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: object = None) -> None:
        with replacing(Path(path)) as unfinished, unfinished.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: object, **__: object) -> dict[str, Any]:
        try:
            with open(path, "rb") as file:
                checkpoint = torch.load(file, map_location="cpu", weights_only=False)
        except (RuntimeError, pickle.UnpicklingError, EOFError) as error:
            raise refusal("checkpoint", str(path), f"it cannot be read; move it away ({error})") from None
        if not isinstance(checkpoint, dict) or "job" not in checkpoint:
            raise refusal("checkpoint", str(path), "this job did not write it; use one from a run's checkpoints/")
        return checkpoint


class Start(pl.Callback):
    """Picks the checkpoint to start from. A run's own comes first, so the command that made a branch resumes it."""

    def __init__(self, job: Job, folder: RunFolder, data_checksum: str) -> None:
        self._job, self.history, self._data_checksum = job, folder, data_checksum
        self._source = job.resume_from and os.path.realpath(absolute(job.resume_from))
        self.checkpoint = folder.latest_checkpoint()
        self.branches = self.checkpoint is None and self._source is not None
        if self._source and folder.path.resolve() in (Path(self._source), *Path(self._source).parents):
            raise refusal("resume_from", job.resume_from, "it is in out_dir; give the branch an out_dir of its own")
        if self.branches:
            self.history, self.checkpoint = source_of(str(job.resume_from))
        if self.checkpoint:
            logger.info("%s from %s.", "Branching" if self.branches else "Resuming", self.checkpoint)

    def _facts(self, model: Any) -> dict[str, Any]:
        names = ("model", "data", "batch_size", "seq_length", "precision", "seed", *SIZES)
        checksums = {"model's checksum": model.start_checksum, "data's checksum": self._data_checksum}
        return {name: getattr(self._job, name) for name in names} | {"tokens": model.corpus.size} | checksums

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["job"] = self._facts(pl_module) | {"resume_from": self._source}

    def check_fits(self, model: Any, checkpoint: dict[str, Any]) -> None:
        saved, facts, job = checkpoint["job"], self._facts(model), self._job
        shapes = {name: value.shape for name, value in model.state_dict().items()}
        saved_shapes = {name: value.shape for name, value in checkpoint["state_dict"].items()}
        if shapes != saved_shapes or not _same_start(saved, facts):
            held = f"model={saved.get('model')!r} with seq_length={saved.get('seq_length')}"
            held += "".join(f", {name}={saved[name]}" for name in SIZES if saved.get(name, facts[name]) != facts[name])
            if saved.get("model") == job.model and shapes == saved_shapes:
                held += ", and its weights were others then"
            raise refusal("model", job.model, f"the checkpoint began from {held}; {START_AFRESH}")
        if not self.branches and self._source not in (None, saved.get("resume_from")):
            raise refusal("resume_from", job.resume_from, "out_dir holds a run that began elsewhere; use a new out_dir")
        if (step := checkpoint["global_step"]) >= job.max_steps:
            if self.branches:
                remedy = f"the checkpoint is at step {step}, and max_steps counts from 0; raise it"
                raise refusal("max_steps", job.max_steps, remedy)
            logger.info("The run has done %d steps. There is nothing left to train; raise max_steps to go on.", step)
        self._source = self._source or saved.get("resume_from")
        log_resume_changes((saved, facts))


def _same_start(saved: dict[str, Any], facts: dict[str, Any]) -> bool:
    if "model's checksum" in saved:
        return saved["model's checksum"] == facts["model's checksum"]
    # Format 1's release recorded only the name, and the folder may have moved since.
    names = [name and os.path.basename(os.path.normpath(name)) for name in (saved.get("model"), facts["model"])]
    return names[0] == names[1]

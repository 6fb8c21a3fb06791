"""Reads a checkpoint's format before ModelParallelStrategy asks the optimizer which state to read from it."""

import functools
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.optim import Optimizer

from optim_factories.core.calls import is_a


def read_format_first(trainer: Any, optimizer: Optimizer) -> None:
    """Call it from `configure_optimizers`."""
    strategy: Any = getattr(trainer, "strategy", None)
    if is_a(strategy, "ModelParallelStrategy") and hasattr(optimizer, "prepare_to_load"):
        strategy.load_checkpoint = functools.partial(_load, strategy, optimizer)


def _load(strategy: Any, optimizer: Any, checkpoint_path: str | Path, *args: object, **options: object) -> object:
    from optim_factories.runtime.checkpoint import began_in_format_1
    from optim_factories.runtime.released_runs import groups_in_folder

    path, load = Path(strategy.broadcast(checkpoint_path)), functools.partial(type(strategy).load_checkpoint, strategy)
    groups = []
    if (path / ".metadata").is_file():
        groups = [group for key, group in groups_in_folder(path).items() if key.startswith("optimizer_0.")]
    elif path.is_file():
        states = torch.load(path, mmap=True, map_location="cpu", weights_only=False).get("optimizer_states")
        groups = states[0]["param_groups"] if states else []
    optimizer.prepare_to_load(groups)
    if not (path.is_dir() and began_in_format_1(groups)):
        return load(checkpoint_path, *args, **options)
    # Corrected kinds and depths may have made more or fewer groups, so the saved ones are asked for.
    as_saved: dict[str, Any] = {"param_groups": [group | {"params": []} for group in groups]}
    with mock.patch.object(optimizer, "state_dict", lambda: type(optimizer).state_dict(optimizer) | as_saved):
        return load(checkpoint_path, *args, **options)

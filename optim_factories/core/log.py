"""The package's logger: visible without any logging set-up, and quiet on all ranks but the first."""

import functools
import logging
import math
import os
import sys
from collections.abc import Mapping
from typing import Any


class _StderrUnlessConfigured(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not logging.getLogger().handlers:
            print(f"[optim-factories] {record.levelname.lower()}: {record.getMessage()}", file=sys.stderr)


def _on_first_rank(_: logging.LogRecord) -> bool:
    ranks = (os.environ[name] for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if name in os.environ)
    return next(ranks, "0") == "0"


logger = logging.getLogger("optim_factories")
logger.setLevel(logging.INFO)
logger.addHandler(_StderrUnlessConfigured())
logger.addFilter(_on_first_rank)


@functools.cache
def warn_once(message: str) -> None:
    logger.warning(message)


def same_value(old: object, new: object) -> bool:
    if isinstance(old, (list, tuple)) and isinstance(new, (list, tuple)):
        return len(old) == len(new) and all(map(same_value, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=1e-9)
    same: Any = old is new or old == new
    return bool(same.all() if hasattr(same, "all") else same)  # a tensor


def log_resume_changes(*pairs: tuple[Mapping[str, object], Mapping[str, object]]) -> None:
    """Logs one line with every value that differs between a (saved, configured) pair."""
    changes = dict.fromkeys(
        f"{key} {_shown(saved[key])} -> {_shown(value)}"
        for saved, configured in pairs
        for key, value in configured.items()
        if key in saved and not same_value(saved[key], value)
    )
    if changes:
        logger.warning("The config differs from the checkpoint, and the config wins: %s", "; ".join(changes))


def _shown(value: object) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)

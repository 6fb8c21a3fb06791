"""One fp16 loss scale for all the parts of Megatron's optimizer."""

import functools
from collections.abc import Callable
from typing import Any


def share_loss_scale(optimizer: Any) -> None:
    """Keeps the scalers of a ChainedOptimizer equal.

    The loss is multiplied by the first part's scale. Megatron would let the experts' scale drift away from it, since
    each part sees only its own overflows.
    """
    scalers = [getattr(part, "grad_scaler", None) for part in getattr(optimizer, "chained_optimizers", ())]
    if len(scalers) > 1 and all(scalers):
        optimizer.prepare_grads = functools.partial(_unscale_alike, optimizer.prepare_grads, scalers)


def _unscale_alike(unscale: Callable[[], bool], scalers: list[Any]) -> bool:
    before = scalers[0].state_dict()
    for scaler in scalers:  # a checkpoint may have brought other scales
        scaler.load_state_dict(before)
    overflowed = unscale()
    for scaler in scalers:
        scaler.load_state_dict(before)
        scaler.update(overflowed)
    return overflowed

"""Which state a parameter has, and in what dtype and where. Steps, checkpoints, Megatron and `explain` all ask here."""

from dataclasses import replace

import torch
from torch import Tensor

from optim_factories.core.declarations import MASTER, Slot
from optim_factories.core.modifier import modifiers_of
from optim_factories.core.update import Update
from optim_factories.runtime.sharding import Placement, local

STEP = "step"
LOW_PRECISION = (torch.float16, torch.bfloat16)


def slots_of(update: Update, param: Tensor, placement: Placement) -> tuple[Slot, ...]:
    """Lists the update's slots, its modifiers' and the master weight's."""
    slots = {slot.name: slot for slot in update.state_slots(placement.shape)}
    for slot in [slot for slot in slots.values() if slot.per_row]:
        count, outputs, _ = placement.known_layout.sizes(placement.shape)
        slots[slot.name] = replace(slot, shape=(count * outputs,))
    master = slots.pop(MASTER, Slot(MASTER))
    slots |= {slot.name: slot for modifier in modifiers_of(update) for slot in modifier.slots}
    is_worked_on_in_place = (working_dtype(update, param), working_device(update, param)) == (param.dtype, param.device)
    if update.master_weights and (not is_worked_on_in_place or (update.backend == "te" and is_quantized(param))):
        slots[MASTER] = master
    return tuple(slots.values())


def narrow_dtypes(update: Update) -> dict[str, str]:
    """Names the dtype of each slot that a library's kernel keeps in less than fp32."""
    return {slot.name: slot.dtype for slot in update.state_slots(()) if slot.dtype}


def working_dtype(update: Update, param: Tensor) -> torch.dtype:
    """Returns the dtype of the state, and of the weights while a library's kernel updates them."""
    keeps_fp32 = update.fp32_state or update.master_weights or update.backend != "torch"
    return torch.float32 if keeps_fp32 and param.dtype in LOW_PRECISION else param.dtype


def working_device(update: Update, param: Tensor) -> torch.device:
    return torch.device("cpu") if update.on_host else param.device


def is_quantized(param: Tensor) -> bool:
    """Tells whether it is one of Transformer Engine's FP8 weights, which claim a wider dtype."""
    return hasattr(local(param), "quantize_")

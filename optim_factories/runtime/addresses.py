"""Reaches many small tensors through their addresses, in one call where torch would take one for each.

A stale address corrupts memory. So addresses are read at every step, after the plan has checked the tensors' sizes.
"""

import types
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

LARGEST_BYTES = 1 << 14
"""For a larger tensor, a call of its own costs little beside the copy."""


def addresses_of(tensors: Sequence[Tensor]) -> np.ndarray:
    return np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Tells whether each tensor's elements lie in order from its address. A subclass may have none."""
    return set(map(type, tensors)) <= {Tensor, torch.nn.Parameter} and all(map(Tensor.is_contiguous, tensors))


class HostRows:
    """Plain CPU tensors of one size and dtype, as the rows of a block. It must not outlast their step."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        addresses, self._dtype, spacing = addresses_of(tensors), tensors[0].dtype, tensors[0].element_size()
        lowest = int(addresses.min())
        self._places = (addresses - lowest) // spacing
        # An array with an item at every place where a tensor could start. Only these tensors' items are touched.
        interface = {"data": (lowest, False), "typestr": f"|V{tensors[0].nbytes}", "strides": (spacing,), "version": 3}
        interface["shape"] = (int(self._places.max()) + 1,)
        self._memory = np.asarray(types.SimpleNamespace(__array_interface__=interface))

    def read(self) -> Tensor:
        return torch.from_numpy(self._memory[self._places].view(np.uint8)).view(self._dtype).view(len(self._places), -1)

    def write(self, block: Tensor) -> None:
        self._memory[self._places] = block.reshape(-1).view(torch.uint8).numpy().view(self._memory.dtype)

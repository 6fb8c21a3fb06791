"""transformers 4.53 and later."""

import torch
from transformers import PretrainedConfig


def dtype_argument(dtype: torch.dtype) -> dict[str, torch.dtype]:
    """For `from_pretrained`, which renamed it together with the config's attribute."""
    return {"dtype" if hasattr(PretrainedConfig(), "dtype") else "torch_dtype": dtype}

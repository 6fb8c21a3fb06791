"""transformers 4.53 and later."""

import torch
from transformers import PretrainedConfig


def dtype_argument(dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Returns the dtype under the name that this release's `from_pretrained` takes."""
    return {"dtype" if hasattr(PretrainedConfig(), "dtype") else "torch_dtype": dtype}

"""The models that the files in tests/stored were trained on. They must not change."""

import torch
from torch import nn


def small_model(dtype=torch.float32):
    """Only torch's own classes, so that a pickle of it loads anywhere."""
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(3, 2),
            "hidden": nn.Linear(2, 3),
            "norm": nn.LayerNorm(2),
            "head": nn.Linear(2, 3, False),
        }
    )
    return _filled(model).to(dtype)


def model_with_unusual_kinds():
    """Format 1 took its bias per expert and its marked table for hidden matrices."""
    model = small_model()
    model["hidden"].register_parameter("expert_bias", nn.Parameter(torch.empty(2, 3)))
    model["hidden"].register_parameter("A_log", nn.Parameter(torch.empty(2, 2)))
    model["hidden"].A_log._no_weight_decay = True
    return _filled(model)


@torch.no_grad()
def _filled(model):
    generator = torch.Generator().manual_seed(1)
    for param in model.parameters():
        param.copy_(torch.randint(-64, 65, param.shape, generator=generator) / 64)
    return model

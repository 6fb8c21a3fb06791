"""Rates and decay by parameter name, and how to see the groups that result."""

import torch

import optim_factories as of

model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(64, 4, batch_first=True), num_layers=2)
config = of.adamw(
    lr=1e-3,
    weight_decay=0.1,
    param_rules=[
        of.param_rule("layers.0.*", lr_mult=0.1),  # the first match wins
        of.param_rule("*.self_attn.*", weight_decay=0),
    ],
)
print(of.explain(config, model, max_steps=1000))

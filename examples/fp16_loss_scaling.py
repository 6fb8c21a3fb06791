"""fp16 parameters with fp32 master weights and a dynamic loss scale."""

import torch

import optim_factories as of

torch.manual_seed(0)
model, inputs = torch.nn.Linear(8, 1).half(), torch.randn(64, 8).half()
optimizer, _ = of.build(of.adamw(lr=0.1, master_weights=True), model)
scaler = of.LossScaler("cpu", initial_loss_scale=2**20, min_loss_scale=1, hysteresis=2)

for _ in range(150):
    loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).float().square().mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # skipped when a gradient overflows
    scaler.update()
print(f"loss {loss.item():.2f} at scale {scaler.get_scale():g}")

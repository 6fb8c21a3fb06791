"""A factory in a plain PyTorch loop: no NeMo and no Lightning."""

import torch

import optim_factories as of

torch.manual_seed(0)
model, inputs = torch.nn.Linear(8, 1), torch.randn(64, 8)
config = of.lion(lr=3e-2, clip_grad=1.0, lr_scheduler=of.cosine_annealing(warmup_steps=10, min_lr=0))
optimizer, scheduler = of.build(config, model, max_steps=200)

for _ in range(200):
    loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    scheduler.step()
print(f"loss {loss.item():.2f}")

"""On resume the checkpoint gives the state and the step; the config gives the settings."""

import torch

import optim_factories as of

model = torch.nn.Linear(8, 1)
optimizer, scheduler = of.build(of.adamw(lr=3e-4, lr_scheduler=of.linear()), model, max_steps=100)
for _ in range(50):
    optimizer.zero_grad()
    model(torch.randn(8)).backward()
    optimizer.step()
    scheduler.step()
saved = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}

optimizer, scheduler = of.build(of.adamw(lr=3e-5, lr_scheduler=of.linear()), model, max_steps=100)
optimizer.load_state_dict(saved["optimizer"])
scheduler.load_state_dict(saved["scheduler"])
print(f"update 50 uses lr {optimizer.param_groups[0]['lr']:g}")

"""A factory on any Lightning Trainer. The schedule takes its length from the trainer."""

import lightning.pytorch as pl
import torch

import optim_factories as of


class Regression(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, inputs: torch.Tensor) -> torch.Tensor:
        return (self.layer(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()


model = Regression()
of.attach(of.adamw(lr=0.1, lr_scheduler=of.linear()), model)
trainer = pl.Trainer(max_epochs=5, devices=1, logger=False, enable_checkpointing=False)
trainer.fit(model, torch.utils.data.DataLoader(torch.randn(80, 8), batch_size=8))
print(f"after {trainer.global_step} updates the rate is {trainer.optimizers[0].param_groups[0]['lr']:g}")

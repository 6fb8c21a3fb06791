"""Any Lightning Trainer. Only `precision` imports Lightning, so `pytorch_lightning` works too."""

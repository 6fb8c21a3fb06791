"""The torch.optim.Optimizer that runs any update: clipping, master weights, checkpoints, executors and sharding."""

optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.external
    _partial_: true
    target: torch.optim.RMSprop
    lr: 0.01
    weight_decay: 0.1
    options:
      momentum: 0.5
  lr_scheduler:
    _target_: optim_factories.targets.schedules.linear
  clip_grad: 0.5

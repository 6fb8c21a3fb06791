optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.sgd
    _partial_: true
    lr: 0.01
    momentum: 0.9
    weight_decay: 0.1
    nesterov: false
    master_weights: true
    foreach: null
    backend: torch
    dampening: 0.1
  lr_scheduler:
    _target_: optim_factories.targets.schedules.flat
  clip_grad: 0.5

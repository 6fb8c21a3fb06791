optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.sgd
    _partial_: true
    lr: 0.01
    momentum: 0.9
    weight_decay: 0.1
    nesterov: true
    master_weights: true
    foreach: null
    backend: torch
  lr_scheduler:
    _target_: optim_factories.targets.schedules.wsd
    warmup_steps: 1
    decay_steps: 7
    decay_shape: 1-sqrt
  bias_lr_mult: 2.0

optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: own_updates._House_target
    _partial_: true
    lr: 0.001
    beta1: 0.9
    beta2: 0.95
    eps: 1e-08
    weight_decay: 0.1
    amsgrad: false
    master_weights: true
    foreach: null
    backend: torch
  lr_scheduler:
    _target_: own_updates._Stairs_target
    drops: 3
    warmup_steps: 2
  clip_grad: 3.0

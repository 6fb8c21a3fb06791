optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.adam
    _partial_: true
    lr: 0.01
    beta1: 0.9
    beta2: 0.999
    eps: 1e-08
    weight_decay: 0.1
    amsgrad: true
    master_weights: true
    foreach: null
    backend: torch
    maximize: true
    decoupled_weight_decay: true
  lr_scheduler:
    _target_: optim_factories.targets.schedules.multistep
    milestones:
    - 3
    - 6
  clip_grad: 0.5

optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.adamw
    _partial_: true
    lr: 0.01
    beta1: 0.9
    beta2: 0.999
    eps: 1e-08
    weight_decay: 0.1
    amsgrad: false
    master_weights: true
    foreach: null
    backend: torch
  lr_scheduler:
    _target_: optim_factories.targets.schedules.cosine_annealing
    warmup_steps: 2
    start_step: 1
  clip_grad: 0.5
  param_rules:
  - pattern: "*norm*"
    lr_mult: 0.5
    weight_decay: 0.2
  bias_lr_mult: 2.0
  final_weight_decay: 0.3
  weight_decay_shape: cosine

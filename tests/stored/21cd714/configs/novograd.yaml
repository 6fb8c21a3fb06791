optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.novograd
    _partial_: true
    lr: 0.01
    beta1: 0.9
    beta2: 0.999
    eps: 1e-08
    weight_decay: 0.1
    bias_correction: true
    grad_averaging: true
    reg_inside_moment: false
    init_zero: false
    master_weights: true
    foreach: null
    compile: null
    backend: torch
  lr_scheduler:
    _target_: optim_factories.targets.schedules.flat
  clip_grad: 0.5
  no_decay: biases+norms+embeddings

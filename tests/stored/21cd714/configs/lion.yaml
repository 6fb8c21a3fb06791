optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.lion
    _partial_: true
    lr: 0.01
    beta1: 0.9
    beta2: 0.99
    weight_decay: 0.1
    master_weights: true
    foreach: null
    compile: null
  lr_scheduler:
    _target_: optim_factories.targets.schedules.phases
    phases:
    - shape: hold
      steps: 3
    - shape: linear
      end_factor: 0.1
  clip_grad: 0.5

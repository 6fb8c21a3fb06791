optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: own_updates._Normed_target
    _partial_: true
    lr: 0.05
    beta1: 0.8
    beta2: 0.9
    limit: 2.0
    every: 1
    mix: 0.5
    kind: sized
    boost: 1.5
    weight_decay: 0.1
    master_weights: true
  lr_scheduler:
    _target_: own_updates._Stairs_target
    drops: 3
    warmup_steps: 2
  clip_grad: 3.0

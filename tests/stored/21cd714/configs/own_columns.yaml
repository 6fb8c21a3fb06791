optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: own_updates._Columns_target
    _partial_: true
    lr: 0.02
    momentum: 0.7
    plain_params:
    - "head.*"
    weight_decay: 0.1
    master_weights: true
  lr_scheduler:
    _target_: own_updates._Stairs_target
    drops: 3
    warmup_steps: 2
  clip_grad: 3.0

optim:
  _target_: optim_factories.targets.modules.pytorch_optimizer_module
  optimizer_fn:
    _target_: optim_factories.targets.optimizers.nemo_te_adam
    _partial_: true
    lr: 0.01
    eps: 1e-08
    weight_decay: 0.01
    adam_w_mode: true
    bias_correction: true
    master_weights: true
    fallback: true
    betas:
    - 0.9
    - 0.999
  lr_scheduler:
    _target_: optim_factories.targets.schedules.flat
  clip_grad: null
  no_decay: nemo

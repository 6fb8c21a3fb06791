optim:
  _target_: optim_factories.targets.modules.megatron_optimizer_module
  config:
    _target_: megatron.core.optimizer.optimizer_config.OptimizerConfig
    optimizer: sgd
    lr: 0.001
    weight_decay: 0.0
    fp16: false
    bf16: true
    sgd_momentum: 0.9
    use_distributed_optimizer: false
    clip_grad: 1.0
  lr_scheduler:
    _target_: optim_factories.targets.schedules.wsd
    warmup_steps: 10

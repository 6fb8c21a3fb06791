# optim-factories explain examples/config.yaml
# nemo optim train --yaml examples/config.yaml -y
optim:
  _factory_: adamw(weight_decay=0.1)
  optimizer_fn:
    lr: 3e-3
  clip_grad: 1.0
  lr_scheduler:
    _factory_: wsd
    warmup_steps: 20
    decay_ratio: 0.2
max_steps: 200

"""A schedule from parts, with its lengths in tokens."""

import optim_factories as of

schedule = of.phases(
    [
        of.phase(),  # the peak, for whatever the other phases leave
        of.phase("cosine", tokens=20e9, end_factor=0.1),
        of.phase(tokens=5e9, end_lr=1e-5),
    ],
    warmup_tokens=1e9,
    max_tokens=100e9,
    tokens_per_step=1e6,
)
print(of.explain(of.adamw(lr=3e-4, lr_scheduler=schedule)))

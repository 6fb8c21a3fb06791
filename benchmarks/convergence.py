"""Trains the bundled job with each CPU optimizer and plots the loss: `python benchmarks/convergence.py`."""

import argparse
from pathlib import Path

import optim_factories as of

OPTIMIZERS = {
    "adam": {"lr": 3e-3},
    "adamw": {"lr": 3e-3},
    "fused_adam": {"lr": 3e-3},
    "cpu_adam": {"lr": 3e-3},
    "sgd": {"lr": 0.2, "momentum": 0.9},
    "lamb": {"lr": 2e-2},
    "novograd": {"lr": 3e-2, "beta2": 0.98},
    "lion": {"lr": 1e-3},
    "adan": {"lr": 1e-2},
    "ademamix": {"lr": 3e-3},
    "adafactor": {"lr": 5e-2},
    "muon": {"lr": 5e-3},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400, help="updates in each run")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/convergence.png"), help="a .png or .svg")
    parser.add_argument("--out-dir", default="runs/convergence", help="a second launch does only what is missing")
    arguments = parser.parse_args()

    shared = {"clip_grad": 1.0, "lr_scheduler": of.cosine_annealing(warmup_ratio=0.05)}
    configs = [getattr(of, name)(**shared, **options) for name, options in OPTIMIZERS.items()]
    out_dir, steps = f"{arguments.out_dir}/{arguments.steps}-steps", arguments.steps
    comparison = of.sweep(configs, out_dir=out_dir, max_steps=steps, val_every=max(1, steps // 16))
    print(comparison)
    comparison.plot(arguments.plot)


if __name__ == "__main__":
    main()

"""Trains the bundled job with each CPU optimizer and plots the loss: `python benchmarks/convergence.py`."""

import argparse
import csv
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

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


def train(name: str, steps: int) -> list[dict[str, str]]:
    optim = getattr(of, name)(clip_grad=1.0, lr_scheduler=of.cosine_annealing(warmup_ratio=0.05), **OPTIMIZERS[name])
    with tempfile.TemporaryDirectory() as out_dir:
        of.train(optim, steps, out_dir=out_dir, val_every=max(1, steps // 16))
        with Path(out_dir, "metrics.csv").open() as file:
            return list(csv.DictReader(file))


def series(rows: list[dict[str, str]], column: str) -> tuple[list[int], list[float]]:
    filled = [row for row in rows if row[column]]
    return [int(row["step"]) for row in filled], [float(row[column]) for row in filled]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--plot", type=Path, default=Path("docs/images/convergence.png"))
    arguments = parser.parse_args()
    runs = {name: train(name, arguments.steps) for name in OPTIMIZERS}

    figure = Figure(figsize=(10, 6.5), layout="constrained")
    panels = figure.subplots(3, 4, sharex=True, sharey=True).flatten()
    for axes, (name, rows) in zip(panels, runs.items(), strict=True):
        axes.plot(*series(rows, "train_loss"), color="tab:blue", alpha=0.4, linewidth=0.8, label="training")
        axes.plot(*series(rows, "val_loss"), color="tab:blue", label="validation")
        axes.plot(*series(runs["adamw"], "val_loss"), color="black", linestyle=":", label="adamw's validation")
        axes.set_title(f"{name}, lr {OPTIMIZERS[name]['lr']:g}: {float(rows[-1]['val_loss']):.2f}", fontsize=10)
        axes.grid(alpha=0.3)
    note = "Titles end in the final validation loss."
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, title=note)
    figure.supxlabel("update")
    figure.supylabel("loss, nats per byte")
    figure.savefig(arguments.plot, dpi=100)


if __name__ == "__main__":
    main()

"""Sweeps the peak rate on the bundled job, as one run.Experiment, and ranks the results.

    python recipes/lr_sweep.py --rates 3e-4 1e-3 3e-3 --steps 200

On a cluster, use `of.slurm(...)` as the executor and `sequential=False`.
"""

import argparse
import csv
from pathlib import Path

import fiddle as fdl
import nemo_run as run

import optim_factories as of


def final_val_loss(out_dir: Path) -> float:
    with (out_dir / "metrics.csv").open() as file:
        return float(list(csv.DictReader(file))[-1]["val_loss"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-4, 1e-3, 3e-3])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--out-dir", type=Path, default=Path("runs/lr_sweep"))
    arguments = parser.parse_args()

    folders = {rate: arguments.out_dir.absolute() / f"lr-{rate:g}" for rate in arguments.rates}
    with run.Experiment("lr_sweep", executor=fdl.build(of.local())) as experiment:
        for index, (rate, folder) in enumerate(folders.items()):
            optim = of.adamw(lr=rate, clip_grad=1.0, lr_scheduler=of.cosine_annealing(warmup_ratio=0.05))
            task = run.Partial(of.train, optim=optim, max_steps=arguments.steps, out_dir=str(folder))
            experiment.add(task, name=f"rate_{index}", plugins=[of.CheckPlugin()], tail_logs=True)
        experiment.run(sequential=True)
    of.raise_if_failed(experiment)

    for loss, rate in sorted((final_val_loss(folder), rate) for rate, folder in folders.items()):
        print(f"lr={rate:g} val_loss={loss:.3f}")


if __name__ == "__main__":
    main()

"""Fine-tunes a Hugging Face model on your text with Transformer Engine's Adam, on the bundled job.

python recipes/hf_finetune.py --data my_text/ --precision bf16-true     # with a GPU and the `te` extra
python recipes/hf_finetune.py --fallback --steps 20                     # anywhere: the same maths in torch
"""

import argparse

import nemo_run as run

import optim_factories as of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hugging Face name or folder")
    parser.add_argument("--data", help="a text or JSONL file, or a folder; the default is Python's reference manual")
    parser.add_argument("--out-dir", default="runs/hf_finetune", help="a second launch resumes from it")
    parser.add_argument("--steps", type=int, default=200, help="the number of updates")
    parser.add_argument("--ranks", type=int, default=1, help="processes on this machine, one for each GPU")
    parser.add_argument("--precision", default="32-true", help="or bf16-mixed, bf16-true, 16-mixed, 16-true")
    parser.add_argument("--fallback", action="store_true", help="use torch's Adam where TE is not usable")
    arguments = parser.parse_args()

    optim = of.te_adam(
        lr=1e-4,
        weight_decay=0.01,
        clip_grad=1.0,
        fallback=arguments.fallback,
        lr_scheduler=of.linear(warmup_ratio=0.1),
    )
    task = run.Partial(
        of.train,
        optim=optim,
        model=arguments.model,
        data=arguments.data,
        out_dir=arguments.out_dir,
        max_steps=arguments.steps,
        batch_size=4 * arguments.ranks,
        precision=arguments.precision,
    )
    of.launch(task, of.local(ntasks_per_node=arguments.ranks), name="hf_finetune", plugins=[of.CheckPlugin()])


if __name__ == "__main__":
    main()

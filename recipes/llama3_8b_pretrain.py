"""Pre-trains Llama 3 8B on several Slurm nodes with Megatron's distributed Adam. Needs GPUs and a NeMo container.

    python recipes/llama3_8b_pretrain.py --account ACCOUNT --container /images/nemo.sqsh --results /scratch/llama

Run it on a login node. To submit over SSH, give `of.slurm` a host, user and job_dir.
"""

import argparse

import nemo_run as run
from nemo.collections import llm

import optim_factories as of

NAME = "llama3_8b"
GPUS_PER_NODE = 8


def recipe(results: str, nodes: int) -> run.Partial:
    task = llm.llama3_8b.pretrain_recipe(dir=results, name=NAME, num_nodes=nodes, num_gpus_per_node=GPUS_PER_NODE)
    # NeMo's recipe trains on mock data: set task.data to an llm.PreTrainingDataModule with your own.
    task.trainer.max_steps = 100_000
    task.optim = of.distributed_fused_adam(
        lr=3e-4,
        weight_decay=0.1,
        clip_grad=1.0,
        no_decay="biases+norms+embeddings",
        lr_scheduler=of.wsd(warmup_steps=2000, decay_ratio=0.1, decay_shape="1-sqrt"),
    )
    return task


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--account", required=True, help="your Slurm account")
    parser.add_argument("--partition", help="the Slurm partition")
    parser.add_argument("--container", required=True, help="a NeMo image, such as a .sqsh file")
    parser.add_argument("--results", required=True, help="a folder that every node can write")
    parser.add_argument("--nodes", type=int, default=4, help="nodes of 8 GPUs each")
    parser.add_argument("--dryrun", action="store_true", help="check, and write the sbatch script without submitting")
    arguments = parser.parse_args()

    task = recipe(arguments.results, arguments.nodes)
    executor = of.slurm(
        account=arguments.account,
        partition=arguments.partition,
        nodes=arguments.nodes,
        gpus_per_node=GPUS_PER_NODE,
        time="04:00:00",
        container_image=arguments.container,
        container_mounts=[f"{arguments.results}:{arguments.results}"],
        exclusive=True,
    )
    print(of.explain(task))
    of.launch(task, executor, name=NAME, plugins=[of.CheckPlugin()], detach=True, dryrun=arguments.dryrun)


if __name__ == "__main__":
    main()

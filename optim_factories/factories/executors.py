"""Executor factories: `run.executor=local` and `run.executor=slurm`."""

from nemo_run import LocalExecutor, SlurmExecutor
from nemo_run.config import get_type_namespace

from optim_factories.factories.registry import config_factory
from optim_factories.targets import executors

local = config_factory(executors.local, "executor", "this machine", (get_type_namespace(LocalExecutor),))
slurm = config_factory(executors.slurm, "executor", "Slurm", (get_type_namespace(SlurmExecutor),))

"""NeMo-Run 0.6 to 0.11."""

import dataclasses
import functools

import nemo_run as run
from nemo_run.core.execution.slurm import SlurmBatchRequest

from optim_factories.core.errors import refusal


def ssh_tunnel(host: str, port: int | None, **options: str | None) -> run.SSHTunnel:
    if any(field.name == "port" for field in dataclasses.fields(run.SSHTunnel)):
        return run.SSHTunnel(host=host, port=port or 22, **options)
    if port and ":" in host:
        raise refusal("port", port, "this NeMo-Run cannot give an IPv6 address a port; set it in ~/.ssh/config")
    # Older tunnels have no port, and hand the host to Fabric, which reads one from it.
    return run.SSHTunnel(host=f"{host}:{port}" if port else host, **options)


# Drops the container flags from a step that has no image, and points /nemo_run at the folder it would have mounted.
_SRUN_WITHOUT_PYXIS = r"""srun() {
    local kept=() folder=/nemo_run
    if [[ " $* " == *" --container-image "* ]]; then command srun "$@"; return; fi
    while (($#)); do
        case $1 in
            --container-mounts) folder=${2%:/nemo_run}; shift ;;
            --container-workdir) kept+=(--chdir "$folder/code"); shift ;;
            /nemo_run/*) kept+=("$folder${1#/nemo_run}") ;;
            *) kept+=("$1") ;;
        esac
        shift
    done
    command srun "${kept[@]}"
}
"""


def setup_without_a_container(setup_lines: str | None) -> str | None:
    return _SRUN_WITHOUT_PYXIS + (setup_lines or "") if _always_asks_for_pyxis() else setup_lines


@functools.cache
def _always_asks_for_pyxis() -> bool:
    """Tells whether every srun gets pyxis's flags, as in NeMo-Run 0.6 to 0.8, where a job with no image would fail."""
    executor = run.SlurmExecutor(account="account", tunnel=run.LocalTunnel(job_dir="/jobs"))
    executor.assign("experiment", "/jobs/experiment", "task", "task")
    request = SlurmBatchRequest(
        launch_cmd=["sbatch"], jobs=["task"], command_groups=[["true"]], executor=executor, max_retries=0, extra_env={}
    )
    return "--container-mounts" in request.materialize()

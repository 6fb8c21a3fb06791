"""Installed versions that are known not to work together."""

from importlib import metadata

from packaging.version import Version

from optim_factories.settings.errors import Report
from optim_factories.settings.resolve import Settings


def _release(name: str) -> tuple[int, ...]:
    try:
        return Version(metadata.version(name)).release
    except metadata.PackageNotFoundError:
        return ()


def check_versions(settings: Settings, report: Report) -> None:
    def refuse(name: str, remedy: str) -> None:
        report.error(f"installed {name}", metadata.version(name), remedy)

    nemo, megatron = _release("nemo_toolkit"), _release("megatron-core")
    if nemo >= (3,):
        refuse("nemo_toolkit", "it has no nemo.lightning.pytorch.optim; install 'nemo_toolkit>=2.7,<3'")
    elif settings.path == "megatron" and nemo and megatron >= (0, 16):
        refuse("megatron-core", "it lacks no_weight_decay_cond, which NeMo 2 passes; install 'megatron-core<0.16'")
    if settings.path == "megatron" and megatron[:2] == (0, 15) and _release("numpy") >= (2,):
        refuse("numpy", "megatron-core 0.15 needs an older one; install 'numpy<2'")
    if _release("transformer-engine") and not _te_is_compiled():
        refuse("transformer-engine", "the bare wheel breaks Megatron's import; install 'transformer-engine[pytorch]'")
    elif settings.optimizer.backend == "te" and not _release("transformer-engine"):
        outcome = "fall back to torch" if settings.optimizer.options.get("fallback") else "fail"
        report.warn(f"Transformer Engine is not installed here. A worker that lacks it too will {outcome}.")


def _te_is_compiled() -> bool:
    files = metadata.files("transformer-engine")
    # A build from source holds its own libraries; an editable one lists almost nothing.
    is_wheel_of_sources = any(file.name == "fused_adam.py" for file in files or ())
    has_libraries = any(file.suffix == ".so" for file in files or ())
    return bool(_release("transformer-engine-torch")) or has_libraries or not is_wheel_of_sources

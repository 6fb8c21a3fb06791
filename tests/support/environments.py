"""A second Python environment with this one's libraries, but without this package."""

import sys
import sysconfig
import venv
from pathlib import Path


def environment_without_the_package(folder, nor=()):
    """Its bin folder. It also lacks the libraries whose names start with any of `nor`."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if "optim_factories" not in library.name and library.name != "__pycache__" and not library.name.startswith(nor):
            (site / library.name).symlink_to(library)
    for name in ("nemo", "torchrun"):
        script = folder / "bin" / name
        body = Path(sys.executable).with_name(name).read_text().partition("import ")[2]
        script.write_text(f"#!{folder}/bin/python\nimport {body}")
        script.chmod(0o755)
    return folder / "bin"

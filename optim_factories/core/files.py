"""Reading text as people save it, and writing files that are whole or absent."""

import codecs
import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

UNFINISHED = ".optim-factories-partial"


def decode(raw: bytes) -> str:
    """UTF-8, or what a byte-order mark says, with newlines as \\n. Raises UnicodeDecodeError."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-32" if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else "utf-16" if utf16 else None
    return raw.decode(encoding or "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def absolute(path: str | os.PathLike) -> Path:
    return Path(os.path.expanduser(path)).absolute()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields where to write a file or a folder, which then takes the name `path` at once. It lies beside `path`,
    since the temporary folder may be small, and a rename does not cross disks."""
    unfinished = path.with_name(f".{os.urandom(4).hex()}{UNFINISHED}")
    try:
        yield unfinished
        for file in filter(Path.is_file, [unfinished, *unfinished.rglob("*")]):
            with file.open("rb") as stream:
                os.fsync(stream.fileno())
        unfinished.replace(path)
    finally:
        remove(unfinished)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

"""Config files: reading them as people save them, and writing ones that load again."""

import codecs
import inspect
import io
import json
import os
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import fiddle as fdl
import nemo_run as run
import toml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from optim_factories.compat.versions import optional_library
from optim_factories.core.calls import plain_containers
from optim_factories.core.errors import refusal

LARGEST_FILE = 256 * 1024
DEEPEST_NESTING = 20
MOST_VALUES = 10_000
RECORD_LISTS = ("param_rules", "phases")


def decode(raw: bytes) -> str:
    """UTF-8, or what a byte-order mark says, with newlines as \\n. Raises UnicodeDecodeError."""
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-32" if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else "utf-16" if utf16 else None
    return raw.decode(encoding or "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")


def read_file(path: str | Path) -> dict[str, Any]:
    """The mapping in a YAML, JSON or TOML file."""
    try:
        with open(path, "rb") as file:
            raw = file.read(LARGEST_FILE + 1)
        if len(raw) > LARGEST_FILE:
            raise ValueError(f"it is larger than {LARGEST_FILE // 1024} KiB, which no optimizer config is")
        content = _parse(decode(raw), Path(path).suffix.lower())
        if not isinstance(content, dict) or not content:
            raise ValueError("it holds no settings; write `key: value` lines, such as `optim: adamw`")
        _check_size(content)
        if "${" in str(content):
            return OmegaConf.to_container(OmegaConf.create(content), resolve=True)  # type: ignore[return-value]
        return content
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise refusal("file", str(path), f"line {line} is not UTF-8; save the file as UTF-8") from None
    except OSError as error:
        raise refusal("file", str(path), f"{error.strerror}; check the path") from None
    except RecursionError:
        raise refusal("file", str(path), f"it is nested more than {DEEPEST_NESTING} levels deep") from None
    except (OmegaConfBaseException, ValueError, TypeError) as error:
        raise refusal("file", str(path), " ".join(str(error).split("To suppress")[0].split())) from None


def _parse(text: str, suffix: str) -> object:
    if suffix == ".toml":
        return toml.loads(text)
    if suffix == ".json":
        return json.loads(text)
    if pasted := re.search(r"^[^#\n'\"]*\xa0", text, re.MULTILINE):
        line = text.count("\n", 0, pasted.end()) + 1
        raise ValueError(f"line {line} has a no-break space, which YAML takes for a letter; type a plain space")
    # YAML 1.2, where 1e-4 is a number and 01:00:00 is not.
    yaml, depth = _ruamel(), 0
    try:
        for count, event in enumerate(yaml.YAML(typ="safe", pure=True).parse(text)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            _check_limits(depth, count)
        return yaml.YAML(typ="safe", pure=True).load(text)
    except yaml.YAMLError as error:
        raise ValueError(error) from None


def _ruamel() -> ModuleType:
    return optional_library("ruamel.yaml", "YAML files")


def _check_size(content: object) -> None:
    """After aliases are followed, which can make a small file huge or endless."""
    pending, count = [(content, 1)], 0
    while pending:
        value, depth = pending.pop()
        count += 1
        _check_limits(depth, count)
        if isinstance(value, (dict, list)):
            pending += [(child, depth + 1) for child in (value.values() if isinstance(value, dict) else value)]


def _check_limits(depth: int, count: int) -> None:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"it is nested more than {DEEPEST_NESTING} levels deep")
    if count > MOST_VALUES:
        raise ValueError(f"it holds more than {MOST_VALUES:,} values, which no optimizer config does")


def save_config(config: run.Config, path: str | Path) -> None:
    yaml, text = _ruamel().YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style = False
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump({"optim": _plain(config, "optim")}, text)
    unfinished = Path(f"{path}.{os.getpid()}.partial")
    unfinished.write_text(text.getvalue(), encoding="utf-8")
    unfinished.replace(path)


def _plain(value: object, field: str) -> object:
    value = plain_containers(value)
    if isinstance(value, fdl.Buildable):
        arguments = {key: _plain(item, f"{field}.{key}") for key, item in value.__arguments__.items()}
        if field.endswith(RECORD_LISTS):  # NeMo-Run's loader takes plain mappings in a list, but no configs
            return arguments
        partial = {"_partial_": True} if isinstance(value, fdl.Partial) else {}
        return {"_target_": _import_path(fdl.get_callable(value), field), **partial, **arguments}
    if isinstance(value, (list, tuple)):
        return [_plain(item, field) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item, f"{field}.{key}") for key, item in value.items()}
    if value is None or isinstance(value, (str, int, float)):
        return value
    return {"_target_": _import_path(value, field), "_call_": False}


def _import_path(value: object, field: str) -> str:
    if str(value).startswith("torch."):  # a dtype
        return str(value)
    if not (inspect.isfunction(value) or inspect.isclass(value)) or "<" in value.__qualname__:
        raise refusal(field, value, "it has no import path, so it cannot be saved; define it at the top of a module")
    return f"{value.__module__}.{value.__qualname__}"

"""Which matrices a weight holds, from a table of the layers that fuse several into one tensor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from optim_factories.groups.parameters import Entry

Parts = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """How a whole tensor divides into the matrices that an update sees."""

    parts: Parts = ()
    """The rows of each matrix, in a pattern that repeats down to the last row. Empty if it is one matrix."""


def _gate_and_projection(config: Any, rows: int, ranks: int) -> Parts:
    # Each tensor rank has its share of the gate, and then of the projection.
    return (rows // 2, rows // 2) if getattr(config, "gated_linear_unit", False) else ()


def _keys_and_values(config: Any, rows: int, ranks: int) -> Parts:
    return config.kv_channels, config.kv_channels


def _queries_keys_and_values(config: Any, rows: int, ranks: int) -> Parts:
    # Each group of heads has its queries, on some models a gate for them, its key and its value.
    head, groups = config.kv_channels, config.num_query_groups
    queries = head * config.num_attention_heads // groups
    like_queries = (rows * ranks // groups - 2 * head) // queries
    return (*[queries] * like_queries, head, head)


_FUSED: dict[str, Callable[[Any, int, int], Parts]] = {
    "linear_fc1": _gate_and_projection,
    "linear_kv": _keys_and_values,
    "linear_qkv": _queries_keys_and_values,
}


def layout_of(entry: Entry, ranks: int) -> Layout:
    """Reads the layout of a weight that is cut over `ranks` tensor ranks from its block's config."""
    lineage = [(name, module) for name, module in entry.lineages[0] if name != "to_wrap"]
    name, config = lineage[-1][0], getattr(lineage[-2:][0][1], "config", None)
    if entry.param.ndim != 2 or name not in _FUSED or config is None:
        return Layout()
    return Layout(_FUSED[name](config, len(entry.param), ranks))

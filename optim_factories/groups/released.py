"""Format 1 told kinds mostly by shape. Its checkpoints may hold the parameters that it mistook in other groups."""

from torch import nn

from optim_factories.core.groups import NEMO_GROUPS
from optim_factories.core.resolve import Settings
from optim_factories.groups.heads import HEAD_NAMES, declared_heads, head_entries
from optim_factories.groups.parameters import Entry


def regrouped_names(model: nn.Module, entries: list[Entry], settings: Settings) -> frozenset[str]:
    """Names the parameters whose group has changed since format 1."""
    splits_matrices = len(settings.optimizer.routes) > 1
    if settings.groups.no_decay == (NEMO_GROUPS,) and not splits_matrices:
        return frozenset()
    changed = {id(entry) for entry in entries if entry.marked or entry.kind != _kind(entry)}
    if splits_matrices:
        changed |= head_entries(model, entries) ^ _head_entries(model, entries)
    return frozenset(entry.name for entry in entries if id(entry) in changed and entry.param.requires_grad)


def _kind(entry: Entry) -> str:
    leaf, owners = entry.raw_name.rpartition(".")[2], [lineage[-1][1] for lineage in entry.lineages]
    if leaf == "bias" or (entry.param.ndim <= 1 and "bias" in leaf):
        return "biases"
    if entry.param.ndim <= 1 or isinstance(owners[0], (nn.LayerNorm, nn.RMSNorm)):
        return "norms"
    embeds = any(
        isinstance(each, (nn.Embedding, nn.EmbeddingBag)) or "Embedding" in type(each).__name__ for each in owners
    )
    return "embeddings" if embeds else "weights"


def _head_entries(model: nn.Module, entries: list[Entry]) -> set[int]:
    heads = {id(head) for head in declared_heads(model)}
    for entry in entries:
        if any(HEAD_NAMES.intersection(name.split(".")[-2:-1]) for name in entry.names):
            heads.update(id(lineage[-1][1]) for lineage in entry.lineages)
    last = entries[-1].lineages[0][-1][1]
    if not heads and sum(entry.param.ndim > 1 for entry in entries) > 1 and isinstance(last, nn.Linear):
        heads.add(id(last))
    return {id(entry) for entry in entries if any(id(lineage[-1][1]) in heads for lineage in entry.lineages)}

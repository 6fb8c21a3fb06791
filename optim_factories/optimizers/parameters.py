"""Names and kinds of a model's parameters, the same under every wrapper."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

_WRAPPER_CHILDREN = frozenset(
    ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module", "_original_module")
)
_WRAPPER_CLASSES = frozenset(("DistributedDataParallel", "DataParallel", "_BaseDataParallel", "Float16Module"))
_HEAD_NAMES = frozenset(("lm_head", "head", "output_layer", "embed_out", "classifier", "score"))

Rename = Callable[[str, nn.Module], str]


@dataclass(slots=True)
class Entry:
    param: Tensor
    names: list[str]
    """The first is the parameter's own; tied weights have more."""
    raw_name: str
    kind: str
    """biases, norms, embeddings or weights."""
    owners: list[nn.Module]

    @property
    def name(self) -> str:
        return self.names[0]


def list_parameters(model: nn.Module, rename: Rename | None = None) -> list[Entry]:
    """Each parameter once, in the order of `named_parameters`. `rename` may replace a child module's name."""
    entries: dict[int, Entry] = {}
    ancestors: set[int] = set()

    def visit(module: nn.Module, prefixes: list[str], raw_prefix: str) -> None:
        for leaf, param in module._parameters.items():
            if param is None:
                continue
            names, kind = [prefix + leaf for prefix in prefixes], _kind(module, leaf, param)
            entry = entries.get(id(param))
            if entry is None:
                entries[id(param)] = Entry(param, names, raw_prefix + leaf, kind, [module])
            else:
                entry.names += [name for name in names if name not in entry.names]
                entry.owners.append(module)
                entry.kind = kind if kind == "embeddings" else entry.kind
        if not module._modules:
            return
        ancestors.add(id(module))
        wraps_module = not _WRAPPER_CLASSES.isdisjoint(cls.__name__ for cls in type(module).__mro__)
        sole_child = _sole_child(module) if prefixes == [""] and hasattr(module, "configure_optimizers") else None
        for name, child in module._modules.items():
            if child is None or id(child) in ancestors:
                continue
            if name in _WRAPPER_CHILDREN or (wraps_module and name == "module"):
                child_prefixes = prefixes
            else:
                shown = rename(name, child) if rename else name
                child_prefixes = [f"{prefix}{shown}." for prefix in prefixes] + [""] * (child is sole_child)
            visit(child, child_prefixes, f"{raw_prefix}{name}.")
        ancestors.remove(id(module))

    visit(model, [""], "")
    return list(entries.values())


def _sole_child(module: nn.Module) -> nn.Module | None:
    """The network inside a LightningModule that only wraps one, whose own names then work too."""
    with_parameters = [child for child in module.children() if next(child.parameters(), None) is not None]
    return with_parameters[0] if len(with_parameters) == 1 else None


def _kind(module: nn.Module, leaf: str, param: Tensor) -> str:
    if leaf == "bias" or (param.ndim <= 1 and "bias" in leaf):
        return "biases"
    # By shape, because most models define their own norm class.
    if param.ndim <= 1 or isinstance(module, (nn.LayerNorm, nn.RMSNorm)):
        return "norms"
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) or "Embedding" in type(module).__name__:
        return "embeddings"
    return "weights"


def output_heads(model: nn.Module, entries: list[Entry]) -> set[int]:
    """The ids of the modules that produce the model's output: as transformers declares, else by name or position."""
    getters = (getattr(module, "get_output_embeddings", None) for module in model.modules())
    heads = {id(head) for getter in getters if getter and (head := getter()) is not None}
    for entry in entries:
        if any(_HEAD_NAMES.intersection(name.split(".")[-2:-1]) for name in entry.names):
            heads.update(map(id, entry.owners))
    matrices = sum(entry.param.ndim >= 2 for entry in entries)
    if not heads and matrices > 1 and isinstance(entries[-1].owners[0], nn.Linear):
        heads.add(id(entries[-1].owners[0]))
    return heads

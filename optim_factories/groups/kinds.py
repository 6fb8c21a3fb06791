"""What a parameter is, from its name and its module as well as its shape."""

import functools
import re

from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from optim_factories.core.calls import cached

Lineage = tuple[tuple[str, nn.Module], ...]
"""The names and modules from the model down to a parameter's owner."""

_EMBEDDING_WORDS = frozenset(("emb", "embed", "embeds", "embedding", "embeddings", "token", "tokens", "wte", "wpe"))


@functools.lru_cache(maxsize=1024)
def words_of(name: str) -> frozenset[str]:
    return frozenset(re.findall(r"[a-z]+", name.lower()))


def names_an_embedding(name: str) -> bool:
    return not _EMBEDDING_WORDS.isdisjoint(words_of(name))


def is_marked(leaf: str, param: Tensor) -> bool:
    # State-space layers mark `A_log`, but FSDP2, deepcopy and from_pretrained all lose the mark.
    return leaf == "A_log" or bool(getattr(param, "_no_weight_decay", False))


def kind_of(lineage: Lineage, leaf: str, param: Tensor) -> str:
    name, module = lineage[-1]
    if isinstance(module, ParametrizationList):  # `parametrizations.weight.original` stands for `weight`
        is_gain = leaf == "original0" and param.ndim > 1 and max(param.shape) == param.numel()
        leaf, module = "gain" if is_gain else name, lineage[-3][1]
    elif isinstance(module, (nn.ParameterDict, nn.ParameterList)) and name:  # as PEFT's `lora_embedding_A.default`
        leaf, module = f"{name}.{leaf}", lineage[-2][1]
    if param.ndim <= 1:  # by shape, because most models define their own norm class
        return "biases" if "bias" in leaf else "norms"
    if not words_of(leaf).isdisjoint(("bias", "biases")):
        return "biases"
    if own_kind := _kind_of_class(type(module)):
        return own_kind
    if names_an_embedding(leaf):
        return "embeddings"
    is_padded_vector = max(param.shape) == param.numel() and re.fullmatch(
        r"(.*_)?(weight_g|gain|scale|gamma)|time_.*|ia3.*", leaf
    )
    return "norms" if is_padded_vector else "weights"


@cached
def _kind_of_class(cls: type) -> str | None:
    # Transformer Engine's LayerNormLinear and LayerNormMLP hold matrices.
    is_norm = re.search(r"Norm(?![a-z])", cls.__name__) and not re.search("Linear|MLP|Conv|Head", cls.__name__)
    if is_norm or issubclass(cls, (nn.LayerNorm, nn.RMSNorm)):
        return "norms"
    return "embeddings" if issubclass(cls, (nn.Embedding, nn.EmbeddingBag)) or "Embedding" in cls.__name__ else None

"""Parameter groups as Megatron's two conditions, matched by names that do not depend on the pipeline stage."""

import re
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor, nn

from optim_factories.core.errors import Report
from optim_factories.core.resolve import Settings
from optim_factories.groups.parameters import Entry, list_parameters
from optim_factories.groups.roles import Survey, assign_roles

_TIED = ("embedding.word_embeddings.weight", "output_layer.weight")
_ONE_EXPERT = r"(experts\.|weight|bias)[\d\[]"


@dataclass(frozen=True)
class MegatronGroups:
    by_id: dict[int, tuple[bool, float]]
    by_name: dict[str, tuple[bool, float]]
    """(decayed, rate multiplier) of every rank's trainable parameters."""
    lr_mult: float

    def skips_decay(self, param: Tensor) -> bool:
        return not self.by_id[id(param)][0]

    def is_scaled(self, param: Tensor) -> bool:
        return self.by_id[id(param)][1] != 1.0


def group_for_megatron(chunks: list[nn.Module], settings: Settings, report: Report) -> MegatronGroups:
    """A collective: every rank sees every stage's names, so all of them report the same problems."""
    groups = settings.groups
    roles = assign_roles([(chunk, _list_globally(chunk)) for chunk in chunks], settings, report, _whole_survey)
    # Megatron only asks whether there is decay.
    treatments = {id(entry.param): (role.own_decay(groups) != 0, role.lr_mult(groups)) for entry, role in roles}
    mine = {
        "by_name": {entry.name: treatments[id(entry.param)] for entry, _ in roles},
        "unnumbered": [path for chunk in chunks for path in _unnumbered_layers(chunk)],
    }
    ranks = _gather(mine)
    unnumbered = [path for rank in ranks for path in rank["unnumbered"]]
    for index, rule in enumerate(groups.param_rules):
        field = f"param_rules[{index}].pattern"
        if unnumbered and re.search(r"[\d?]", re.sub(r"fc\d", "", rule.pattern)):
            remedy = f"each pipeline stage numbers {unnumbered[0]} from 0; use a pattern without numbers"
            report.error(field, rule.pattern, remedy)
        if parallel_state.get_expert_model_parallel_world_size() > 1 and re.search(_ONE_EXPERT, rule.pattern):
            report.error(field, rule.pattern, "each rank numbers its experts from 0; match all experts, with *")

    by_name = dict(sorted(item for rank in ranks for item in rank["by_name"].items()))
    multipliers = sorted({multiplier for _, multiplier in by_name.values()} - {1.0})
    if len(multipliers) > 1:
        remedy = "Megatron takes one rate multiplier besides 1, and overlapping ones multiply; remove the overlap"
        report.error("lr_mult", multipliers, remedy)
    return MegatronGroups(treatments, by_name, multipliers[0] if multipliers else 1.0)


def _whole_survey(mine: Survey) -> Survey:
    return Survey(
        *(list(dict.fromkeys(item for each in lists for item in each)) for lists in zip(*_gather(mine), strict=True))
    )


def _list_globally(chunk: nn.Module) -> list[Entry]:
    def global_number(name: str, child: nn.Module) -> str:
        number = getattr(child, "layer_number", None)
        return str(number - 1) if name.isdigit() and number is not None else name

    entries = list_parameters(chunk, global_number)
    if any(getattr(module, "share_embeddings_and_output_weights", False) for module in chunk.modules()):
        # The first and last stage hold a copy each, and the copies drift apart unless they are treated alike.
        for entry in entries:
            for suffix in _TIED:
                if entry.name.endswith(suffix):
                    entry.names, entry.kind = [entry.name.removesuffix(suffix) + tied for tied in _TIED], "embeddings"
                    break
    return entries


def _unnumbered_layers(chunk: nn.Module) -> list[str]:
    if parallel_state.get_pipeline_model_parallel_world_size() == 1:
        return []
    return [
        name
        for name, module in chunk.named_modules()
        if name.endswith("layers") and any(not hasattr(layer, "layer_number") for layer in module.children())
    ]


def _speaks_for_its_replicas() -> bool:
    """Data- and tensor-parallel ranks have the same names, so one of each keeps the exchange small."""
    return parallel_state.get_data_parallel_rank() == 0 and parallel_state.get_tensor_model_parallel_rank() == 0


def _gather(mine: Any) -> list[Any]:
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, mine if _speaks_for_its_replicas() else None)
    return [rank for rank in ranks if rank is not None]

"""Which weights an update takes as matrices and in what layout, and the doubts about a model that is not known."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from optim_factories.core.declarations import HIDDEN
from optim_factories.core.groups import KIND
from optim_factories.core.resolve import Settings
from optim_factories.groups.architectures import axes_of, holder_of, layout_of, viewed_shape
from optim_factories.groups.layouts import Layout
from optim_factories.groups.parameters import Entry
from optim_factories.groups.patterns import is_matrix, matches
from optim_factories.groups.released import released_layout, was_a_matrix

_LARGE = 0.01
"""Of all trainable parameters, for the weights of one name in all layers."""
_LOW_RANK = 32
_FUSED_NAME = re.compile(
    r"qkv|kqv|query_key_value|gate_?(and_)?up|up_gate_proj|w1[23]$|(^|_)kv(_proj)?$", re.IGNORECASE
)


def route_of(entry: Entry, rule: int, settings: Settings) -> int:
    """Returns the index of a parameter's route, among those of its rule."""
    routes = settings.routes(rule)
    index = next((index for index, route in enumerate(routes) if route.takes == HIDDEN), None)
    if index is None or entry.param.ndim < 2:
        return 0
    route, by_rule = routes[index], settings.groups.param_rules[rule] if rule >= 0 else None
    is_named = by_rule is not None and by_rule.optimizer is not None
    if by_rule and is_named and by_rule.pattern not in (KIND + "hidden", KIND + "experts"):
        return index if entry.kind in ("weights", "embeddings") else 0
    if settings.as_released:
        is_taken = was_a_matrix(entry)
    else:
        is_opted_out = any(getattr(entry.param, key, value) != value for key, value in route.marks.items())
        is_taken = not is_opted_out and (
            KIND + "hidden" in entry.kinds or (KIND + "head" in entry.kinds and is_matrix(entry))
        )
    if route.spared is None or is_named:
        is_spared = KIND + "head" in entry.kinds
    else:
        is_spared = any(matches(pattern, entry) for pattern in route.spared)
    return index if is_taken and not is_spared else 0


def split_rule_of(entry: Entry, settings: Settings) -> int | None:
    """Returns the index of the first rule that splits this weight."""
    rules = enumerate(settings.groups.param_rules if entry.param.ndim > 1 and entry.kind == "weights" else ())
    return next((index for index, rule in rules if rule.split and matches(rule.pattern, entry)), None)


def layout_in_run(entry: Entry, settings: Settings, under_megatron: bool = False) -> Layout | None:
    """Returns the layout that this run gives a parameter, or None if it is taken as it lies."""
    layout = released_layout(entry, under_megatron) if settings.as_released else layout_of(entry)
    if (index := split_rule_of(entry, settings)) is None:
        return layout
    parts = settings.groups.param_rules[index].split or ()
    return replace(layout or Layout.plain(entry.param.ndim), parts=parts, by_rule=True)


def layouts_in_run(entries: list[Entry], settings: Settings) -> dict[Tensor, Layout | str]:
    """Returns what is known of a whole model's parameters outside Megatron: a layout, or why none can be reached."""
    found: dict[Tensor, Layout | str] = {}
    for entry in entries:
        if _is_a_plain_shard(entry):
            found[entry.param] = (
                f"transformers keeps this rank's shard of {entry.name} as a plain tensor, so norms, matrices and "
                "clip_grad would be wrong; use a transformers that shards it as a DTensor, such as 5.18"
            )
        elif entry.param.ndim > 1 and entry.kind == "weights" and (layout := layout_in_run(entry, settings)):
            # A plain matrix needs no entry. Any other with one counts as hidden if it joins in mid-run.
            is_plain = entry.param.ndim == 2 and layout == Layout()
            if layout.parts or (is_matrix(entry) and not is_plain):
                found[entry.param] = layout
    return found


def _is_a_plain_shard(entry: Entry) -> bool:
    lineage = entry.lineages[0]
    plan = vars(lineage[-1][1]).get("_hf_tp_plan")
    if (
        not isinstance(plan, str)
        or hasattr(entry.param, "device_mesh")
        or not re.search("wise|gemm|experts|gather|local$", plan)
    ):
        return False
    return any((getattr(module, "_tp_size", None) or 1) > 1 for _, module in lineage)


def outputs_of(entry: Entry, layout: Layout) -> int:
    return layout.sizes(viewed_shape(entry))[1] * entry.output_ranks


def doubts(routed: list[tuple[Entry, int, int]], settings: Settings) -> Iterator[str]:
    """Yields a warning for each name that may not get the update that the user expects.

    `routed` has each trainable parameter with its rule and its route.
    """
    passed_over, fused, total = Counter[tuple[str, int]](), {}, sum(entry.param.numel() for entry, _, _ in routed)
    for entry, rule, route in (each for each in routed if each[0].param.ndim > 1 and len(settings.routes(each[1])) > 1):
        own, name = settings.routes(rule)[route], re.sub(r"(?<![^.])\d+(?=\.)", "*", entry.name)
        is_head = KIND + "head" in entry.kinds
        if own.takes != HIDDEN:
            if entry.kind == "weights" and not (entry.marked or is_head) and axes_of(entry) is None:
                passed_over[name, rule] += entry.param.numel()
        elif is_head and own.spared is not None and not (rule >= 0 and settings.groups.param_rules[rule].optimizer):
            yield (
                f"{own.option} does not list the output head {name}, so it gets {own.update.name}. Add 'kind:head' "
                "to that list, or drop the list and use param_rules."
            )
        elif getattr(own.update, "split_fused", True) and (sizes := _likely_parts(entry, settings)):
            fused[name] = sizes
    if settings.as_released:
        return
    for (name, rule), size in passed_over.items():
        rest, hidden = settings.routes(rule)[0], settings.routes(rule)[-1].update.name
        if size >= _LARGE * total:
            yield (
                f"{name} holds {size / total:.0%} of the parameters in a layout that is not known, so it gets "
                f"{rest.name or rest.update.name}. If its last two axes are matrices, add "
                f"param_rule({name!r}, optimizer={hidden!r})."
            )
    for name, (outputs, count) in fused.items():
        yield (
            f"{name} looks like several matrices in one, and is not split. If they are equal and lie end to end, add "
            f"param_rule({name!r}, split={[outputs // count] * count}). If it is one, split=[{outputs}] says so."
        )


def _likely_parts(entry: Entry, settings: Settings) -> tuple[int, int] | None:
    """Returns the outputs and the likely number of matrices of a weight that looks fused and has no known parts."""
    layout = layout_in_run(entry, settings)
    if layout is None or layout.parts or isinstance(entry.owner, _ConvNd) or "lora_" in entry.name:
        return None
    (holder, attribute), (_, outputs, inputs) = holder_of(entry), layout.sizes(viewed_shape(entry))
    whole = outputs * entry.output_ranks
    if _FUSED_NAME.search(attribute):
        return whole, 3 if "q" in attribute.lower() else 2
    # One of two layers is fused if the other, which leads back to its inputs, reads a half or a third of its outputs.
    layers = [(each.in_features, each.out_features) for each in holder.children() if isinstance(each, nn.Linear)]
    is_low_rank = not inputs / _LOW_RANK < outputs < inputs * _LOW_RANK
    counts = (count for count in (2, 3) if (outputs / count, inputs) in layers)
    return next(((whole, count) for count in counts), None) if len(layers) == 2 and not is_low_rank else None

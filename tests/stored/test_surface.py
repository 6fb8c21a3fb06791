"""Programs written against a release keep working: its signatures, members and flags remain."""

import json
from pathlib import Path

import pytest
import torch
from support import surface

import optim_factories as of

RELEASES = {file.parent.name: json.loads(file.read_text()) for file in Path(__file__).parent.glob("*/public.json")}
# None is 1 too, unless a recipe says how many GPUs it has.
SAME_DEFAULT = {"world_size keyword_only 1": "world_size keyword_only None", "--world-size 1": "--world-size None"}


def test_the_default_world_size_is_still_one():
    config, model = of.adamw(), torch.nn.Linear(8, 8)
    assert of.explain(config, model, 10) == of.explain(config, model, 10, world_size=1)


@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in sorted(RELEASES) for name in RELEASES[release]["signatures"]]
)
def test_a_released_signature_only_grows_at_its_end(release, name):
    released, now = RELEASES[release]["signatures"][name], surface.signature(name)
    positional = [argument for argument in released if "positional" in argument.split()[1]]
    assert now[: len(positional)] == positional
    assert {SAME_DEFAULT.get(argument, argument) for argument in released} <= set(now)
    assert not [argument for argument in set(now) - set(released) if argument.endswith(" required")]


@pytest.mark.parametrize("release", sorted(RELEASES))
def test_released_flags_remain(release):
    for name, flags in RELEASES[release]["flags"].items():
        assert {SAME_DEFAULT.get(flag, flag) for flag in flags} <= set(surface.flags()[name])


@pytest.mark.parametrize(("name", "members"), RELEASES["21cd714"]["members"].items())
def test_released_members_remain(name, members):
    cls = getattr(of, name)
    assert set(members) <= {*dir(cls), *getattr(cls, "__dataclass_fields__", ())}

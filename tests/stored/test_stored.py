"""Files as a release wrote them. They are never regenerated: a new format adds a folder and a migration."""

from pathlib import Path

import pytest
import torch
from support.nets import assert_same, drive, driven, tensors

import optim_factories as of
from optim_factories.factories.selection import select

FOLDER = Path(__file__).with_name("format_1")
SHAPES = [(3, 2), (2,)]


@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.yaml")), ids=lambda file: file.stem)
def test_config_and_checkpoint_of_step_4_go_on_as_an_uninterrupted_run(file):
    config = select([], [str(file)])[0].optim
    saved = torch.load(FOLDER / "checkpoints.pt", weights_only=True)[file.stem]
    model = tensors(*SHAPES)
    optimizer, scheduler = of.build(config, model, 10)
    for name, part in (("model", model), ("optimizer", optimizer), ("scheduler", scheduler)):
        part.load_state_dict(saved[name])
    drive(model, optimizer, scheduler, range(4, 10))
    assert_same(model, driven(config, tensors(*SHAPES), 10), 1e-3 if file.stem == "muon" else 1e-5)

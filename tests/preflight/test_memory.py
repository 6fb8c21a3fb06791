"""The estimate against the state really allocated."""

import pytest
import torch
from support.nets import PYTORCH_OPTIMIZERS, Net, train
from support.ranks import on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import optim_factories as of

CASES = PYTORCH_OPTIMIZERS | {"amsgrad": lambda **o: of.adam(amsgrad=True, **o), "plain sgd": of.sgd}


def allocated(config, model):
    optimizer, _ = of.build(config, model)
    train(model, optimizer, steps=range(2))
    values = (value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value))
    return sum(getattr(value, "_local_tensor", value).nbytes for value in values if value.ndim)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("dtype", "master"), [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)])
def test_one_rank(name, dtype, master):
    config, model = CASES[name](master_weights=master), Net(tied=True).to(dtype)
    assert of.explain(config, model).memory["DDP"] == allocated(config, model)


def test_the_fullest_rank_under_fsdp2():
    def measure(_):
        mesh = init_device_mesh("cpu", (2,))
        return {name: allocated(make(), fully_shard(Net(), mesh=mesh)) for name, make in CASES.items()}

    estimates = {name: of.explain(make(), Net(), world_size=2).memory["FSDP2"] for name, make in CASES.items()}
    assert estimates == on_ranks(measure)[0]

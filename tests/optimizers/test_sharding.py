"""Two gloo ranks under DDP and FSDP2 give the single-process result."""

import pytest
import torch
from support.nets import PYTORCH_OPTIMIZERS, Net, train, weights
from support.ranks import on_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

import optim_factories as of

CASES = PYTORCH_OPTIMIZERS | {
    "lamb-foreach": lambda **options: of.lamb(foreach=True, **options),
    "novograd-foreach": lambda **options: of.novograd(foreach=True, **options),
}


def configured(name, **options):
    rules = [of.param_rule("layers.0.*", lr_mult=0.5)]
    return CASES[name](lr=1e-2, weight_decay=0.1, clip_grad=0.2, param_rules=rules, **options)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    fully_shard(model.layers, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def gathered(model):
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach() for p in model.parameters()]


def run(wrapper, name, rank):
    wrap = torch.nn.parallel.DistributedDataParallel if wrapper == "ddp" else sharded
    model = wrap(Net())
    optimizer, _ = of.build(configured(name), model)
    train(model, optimizer, steps=range(3), rank=rank, ranks=2)
    if wrapper == "fsdp2-resumed":
        options = StateDictOptions(full_state_dict=True)
        saved = get_optimizer_state_dict(model, optimizer, options=options)
        optimizer, _ = of.build(configured(name), model)
        optimizer.zero_grad()
        set_optimizer_state_dict(model, optimizer, saved, options=options)
    train(model, optimizer, steps=range(3, 6), rank=rank, ranks=2)
    return gathered(model), [group["param_names"] for group in optimizer.param_groups]


@pytest.fixture(scope="module", params=["ddp", "fsdp2", "fsdp2-resumed"])
def results(request):
    return on_ranks(lambda rank: {name: run(request.param, name, rank) for name in CASES})


@pytest.mark.parametrize("name", CASES)
def test_same_weights_and_names_as_one_process(results, name):
    model = Net()
    optimizer, _ = of.build(configured(name), model)
    train(model, optimizer, steps=range(6))
    for of_rank in results:
        actual, names = of_rank[name]
        torch.testing.assert_close(actual, weights(model), rtol=0, atol=5e-4 if name == "muon" else 1e-5)
        assert names == [group["param_names"] for group in optimizer.param_groups]


def test_master_weights_and_a_rank_with_an_empty_shard():
    shapes = [(1, 4), (5, 3), (5, 3), (3,)]

    def stepped(name, shard):
        torch.manual_seed(0)
        model = torch.nn.Module()
        for index, shape in enumerate(shapes):
            model.register_parameter(f"p{index}", torch.nn.Parameter(torch.randn(shape).bfloat16()))
        grads = [torch.randn(shape).bfloat16() for shape in shapes]
        if shard:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer, _ = of.build(CASES[name](lr=1e-2, weight_decay=0.1, clip_grad=1.0, master_weights=True), model)
        for _ in range(3):
            for param, grad in zip(model.parameters(), grads, strict=True):
                place = (param.device_mesh, param.placements) if shard else None
                param.grad = torch.distributed.tensor.distribute_tensor(grad.clone(), *place) if shard else grad.clone()
            optimizer.step()
        masters = [optimizer.state[param]["master_param"] for param in model.parameters()]
        return [master.full_tensor() if shard else master for master in masters]

    results = on_ranks(lambda rank: {name: stepped(name, shard=True) for name in CASES}, timeout=60)
    torch.testing.assert_close(results[1], {name: stepped(name, shard=False) for name in CASES}, rtol=0, atol=1e-5)


def test_library_backends_under_fsdp2_match_or_refuse(transformer_engine, apex):
    def outcome(name, backend, rank):
        model = sharded(Net())
        try:
            optimizer, _ = of.build(configured(name, backend=backend), model)
        except of.OptimConfigError as error:
            return str(error)
        return gathered(train(model, optimizer, rank=rank, ranks=2))

    cases = [("adamw", "te"), ("sgd", "te"), ("adamw", "apex"), ("lamb", "apex"), ("novograd", "apex")]
    *trained, lamb, novograd = on_ranks(lambda rank: [outcome(*case, rank) for case in cases])[1]
    for (name, _), actual in zip(cases, trained, strict=False):
        model = Net()
        torch.testing.assert_close(actual, weights(train(model, of.build(configured(name), model)[0])))
    assert "norms over one shard" in lamb and lamb == novograd


def test_fsdp1_is_refused_where_it_would_change_the_update():
    def refusals(_):
        model = FullyShardedDataParallel(Net(), use_orig_params=True, device_id=torch.device("cpu"))
        of.build(of.adamw(no_decay="biases"), model)
        for config in (of.adamw(), of.lamb(no_decay="biases"), of.adamw(no_decay="biases", clip_grad=1.0)):
            with pytest.raises(of.OptimConfigError, match="FSDP1 flattens"):
                of.build(config, model)
        return True

    assert on_ranks(refusals) == [True, True]

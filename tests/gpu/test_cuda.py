"""The same checks on a CUDA device, with real Transformer Engine and Apex where they are installed."""

import pytest
import torch
from support.nets import PYTORCH_OPTIMIZERS, assert_same, drive, driven, tensors, through_file, weights
from support.programs import metrics

import optim_factories as of

pytestmark = pytest.mark.gpu
SHAPES = [(300, 200), (200,), (6, 5), (6, 5)]
OPTIONS = {"lr": 1e-3, "weight_decay": 0.1, "clip_grad": 1.0, "master_weights": True}


def assert_matches_the_cpu(config, reference, dtype, tolerance):
    model = tensors(*SHAPES, dtype=dtype, device="cuda")
    first, second = (of.build(config, model)[0] for _ in range(2))
    drive(model, first, steps=range(3))
    second.load_state_dict(through_file(first.state_dict()))
    drive(model, second, steps=range(3, 6))
    final = [second.state[param].get("master_param", param).detach().cpu() for param in model]
    for actual, wanted in zip(final, weights(driven(reference, tensors(*SHAPES), 6)), strict=True):
        assert ((actual - wanted).abs() > tolerance).float().mean() < 1e-3  # rounding can flip Lion's sign at 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", PYTORCH_OPTIMIZERS)
def test_matches_the_cpu(name, dtype):
    config = PYTORCH_OPTIMIZERS[name](**OPTIONS)
    assert_matches_the_cpu(config, config, dtype, 2e-4 if name in ("muon", "te_adam") else 1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("backend", "name"),
    [("te", "adamw"), ("te", "sgd"), *(("apex", name) for name in ("adamw", "sgd", "lamb", "novograd"))],
)
def test_real_backend(backend, name, dtype):
    pytest.importorskip({"te": "transformer_engine.pytorch", "apex": "amp_C"}[backend])
    make = PYTORCH_OPTIMIZERS[name]
    assert_matches_the_cpu(make(backend=backend, **OPTIONS), make(**OPTIONS), dtype, 1e-4)


@pytest.mark.parametrize("name", ["lamb", "novograd", "adan"])
def test_foreach_is_the_default_and_compiling_matches_it(name):
    default, compiled = (PYTORCH_OPTIMIZERS[name](compile=flag, **OPTIONS) for flag in (None, True))
    assert of.build(default, tensors(*SHAPES, device="cuda"))[0].describe_kernel() == "foreach operations"
    assert_same(*(driven(config, tensors(*SHAPES, device="cuda")) for config in (default, compiled)), 1e-5)


def test_cpu_adam_keeps_its_state_on_the_host():
    model = tensors(*SHAPES, device="cuda")
    optimizer, _ = of.build(of.cpu_adam(), model)
    drive(model, optimizer)
    assert {value.device.type for state in optimizer.state.values() for value in state.values()} == {"cpu"}


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "16-true"])
def test_the_job_uses_the_gpu(precision, tmp_path, logged):
    of.train(of.adamw(master_weights=True, clip_grad=1.0), 60, out_dir=str(tmp_path), precision=precision)
    losses = metrics(tmp_path, "train_loss")
    assert logged("cuda, 1 rank") and losses[-1] < losses[0] - 1

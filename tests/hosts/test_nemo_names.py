"""NeMo's seven factories, with NeMo's installed package as the oracle."""

import inspect

import fiddle as fdl
import pytest
import torch
from nemo.collections.llm.recipes.optim import adam as nemo_adam
from nemo.collections.llm.recipes.optim import sgd as nemo_sgd
from nemo.lightning.pytorch.optim import LRSchedulerModule, MegatronOptimizerModule, PytorchOptimizerModule
from support.lightning import fit
from support.nets import assert_same

import optim_factories as of

NEMO = {name: factory for name, factory in (vars(nemo_adam) | vars(nemo_sgd)).items() if "_with_" in name}
PYTORCH = [name for name in NEMO if not name.startswith("distributed")]


def both(name, steps, **options):
    """Ours and NeMo's, whose cosine has to be told the length."""
    options = {"max_lr": 1e-2, "warmup_steps": 3} | options if "cosine" in name else {"lr": 1e-2}
    theirs = NEMO[name](**options)
    if "cosine" in name:
        theirs.lr_scheduler.max_steps = steps
    return getattr(of, name)(**options), theirs


def test_there_are_seven():
    assert len(NEMO) == 7


@pytest.mark.parametrize("name", NEMO)
def test_same_arguments_order_and_defaults(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(factory).parameters.values()]
        for factory in (getattr(of, name), NEMO[name])
    )
    assert ours[: len(theirs)] == [(key, None if key == "foreach" else default) for key, default in theirs]


@pytest.mark.parametrize("name", NEMO)
def test_same_attribute_paths_and_classes(name, transformer_engine):
    ours, theirs = getattr(of, name)(), NEMO[name]()
    for part, config in theirs.__arguments__.items():
        for key, value in config.__arguments__.items():
            assert getattr(getattr(ours, part), key) == (None if key in ("foreach", "min_lr") else value)
    built = fdl.build(ours)
    assert isinstance(built, PytorchOptimizerModule if name in PYTORCH else MegatronOptimizerModule)
    assert isinstance(built.lr_scheduler, LRSchedulerModule)


@pytest.mark.parametrize("name", PYTORCH)
def test_same_rates_groups_and_weights(name, transformer_engine):
    ours, theirs = (fit(config, max_steps=20) for config in both(name, 20))
    assert ours.rates == pytest.approx(theirs.rates, rel=1e-12)
    assert_same(ours, theirs, 1e-5)
    groups = [
        [(len(g["params"]), g["weight_decay"]) for g in m.trainer.optimizers[0].param_groups] for m in (ours, theirs)
    ]
    assert groups[0] == groups[1]


@pytest.mark.parametrize(
    "options", [{"constant_steps": 5}, {"warmup_steps": 0}, {"min_lr": 5e-3}, {"warmup_steps": 19}], ids=str
)
def test_same_cosine(options):
    ours, theirs = (fit(config, max_steps=20) for config in both("pytorch_sgd_with_cosine_annealing", 20, **options))
    assert ours.rates == pytest.approx(theirs.rates, rel=1e-12)


def test_overrides_that_work_there_work_here():
    ours, theirs = both("pytorch_adam_with_cosine_annealing", 5)
    for config in (ours, theirs):
        config.optimizer_fn.betas = (0.5, 0.6)
        config.no_weight_decay_cond = lambda name, param: param.ndim == 1
        config.lr_scheduler.interval, config.lr_scheduler.frequency, config.lr_scheduler.monitor = "epoch", 2, "x"
    ours, theirs = (fit(config, batches=2, max_epochs=10) for config in (ours, theirs))
    assert ours.rates == pytest.approx(theirs.rates, rel=1e-12)
    assert_same(ours, theirs, 1e-5)


@pytest.mark.parametrize("name", PYTORCH)
def test_nemos_checkpoint_resumes_still_fused(name, tmp_path, transformer_engine, logged):
    ours, theirs = both(name, 12)
    fit(theirs, max_steps=5, save=tmp_path / "nemo.ckpt")
    resumed, whole = fit(ours, max_steps=12, resume=tmp_path / "nemo.ckpt"), fit(theirs, max_steps=12)
    assert resumed.rates == pytest.approx(whole.rates[5:], rel=1e-12)
    assert_same(resumed, whole, 1e-5)
    assert name.startswith("te_") or resumed.trainer.optimizers[0].param_groups[0]["fused"]
    assert not [line for line in logged("differs") if "lr" in line or "steps" in line]


def test_min_lr_of_zero_is_zero():
    assert of.learning_rates(of.pytorch_adam_with_cosine_annealing(0, 2, min_lr=0), 10)[-1] == 0


def test_default_floor_follows_a_new_peak_and_says_so(logged):
    config = of.pytorch_adam_with_cosine_annealing(warmup_steps=0, constant_steps=2)
    of.validate(config, 10)
    assert not logged()
    config.optimizer_fn.lr = 3e-4
    assert of.learning_rates(config, 10)[-1] == pytest.approx(3e-5)
    assert len(logged("NeMo's factory would keep 1e-06")) == 1


@pytest.mark.parametrize(
    ("precision", "flags"),
    [
        *[(name, (True, False)) for name in ("bf16", "bf16-true", "bf16-mixed")],
        *[(name, (False, True)) for name in ("16", 16, "16-mixed", "16-true")],
        *[(name, (False, False)) for name in ("32", 32, "32-true")],
    ],
)
def test_lightnings_precision_spellings(precision, flags):
    config = fdl.build(of.distributed_fused_adam_with_cosine_annealing(precision)).config
    assert (config.bf16, config.fp16, config.params_dtype) == (*flags, torch.float32)

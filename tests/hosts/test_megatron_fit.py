"""Whole MegatronStrategy fits, with real distributed checkpoints."""

import nemo_run
import pytest
import torch
from nemo.collections.llm.recipes.optim.adam import distributed_fused_adam_with_cosine_annealing as nemo_factory
from nemo.lightning.pytorch.optim import CosineAnnealingScheduler
from support.megatron import as_recipe, fit, needs_nemos_module
from support.programs import contents, python

import optim_factories as of

OPTIONS = {"warmup_steps": 2, "max_lr": 1e-2}
SECOND_LAYER = "*.layers.1.mlp.*"


def adam(lr=1e-2, **options):
    return of.distributed_fused_adam(lr=lr, **{"lr_scheduler": of.wsd(2, decay_steps=4, max_steps=8)} | options)


def assert_same_run(run, other, start=0):
    assert (run.error, other.error) == (None, None)
    torch.testing.assert_close(run.groups, other.groups[start:], rtol=1e-12, atol=0)
    assert run.losses == other.losses[start:]
    torch.testing.assert_close(run.weights, other.weights, rtol=0, atol=0)


@needs_nemos_module
def test_same_run_as_nemos_factory():
    config = of.distributed_fused_adam_with_cosine_annealing(**OPTIONS)
    ours = fit(config)
    assert_same_run(ours, fit(nemo_factory(**OPTIONS)))
    assert ours.losses[-1] < ours.losses[0] - 0.5
    assert ours.logged_rates == pytest.approx(of.learning_rates(config, 6))


@needs_nemos_module
def test_our_schedule_on_nemos_module_keeps_its_own_length():
    config = nemo_factory(**OPTIONS)
    config.lr_scheduler = of.linear(max_steps=100)
    run = fit(config, 3)
    assert [groups[0][0] for groups in run.groups] == pytest.approx([1e-2, 0.99e-2, 0.98e-2])
    assert len([line for line in run.log if "has no warm-up" in line]) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (of.adamw(), "cannot run under MegatronStrategy; use distributed_fused_adam_with_cosine_annealing"),
        (adam(precision="16-mixed"), "precision='fp16': the trainer's precision plugin is bf16"),
    ],
)
def test_refusals(config, message):
    assert message in fit(config).error


@pytest.mark.container
def test_the_default_groups_are_nemos_on_every_release():
    run = fit(of.distributed_fused_adam_with_cosine_annealing(warmup_steps=0, max_lr=1e-2), 1)
    assert run.groups == [[(1e-2, 0.0), (1e-2, 0.1)]]
    assert run.undecayed == {name for name, weight in run.weights.items() if weight.ndim == 1}


def test_rules_match_global_layer_numbers_under_pipeline_parallelism():
    frozen, untouched = (adam(param_rules=[of.param_rule(SECOND_LAYER, lr_mult=0)]), adam(lr=1e-30))
    for stage, (run, start) in enumerate(
        zip(*(fit(c, 2, ranks=2, stages=2) for c in (frozen, untouched)), strict=True)
    ):
        matrices = [name for name in run.weights if name.endswith(("fc1.weight", "fc2.weight", "qkv.weight"))]
        still = [name for name in matrices if torch.equal(run.weights[name], start.weights[name])]
        # Each stage calls its only layer layers.0.
        assert len(matrices) == 3 and still == [name for name in matrices if ".mlp." in name and stage == 1]


def test_a_pattern_that_no_stage_matches_fails_on_every_rank():
    first, second = fit(adam(param_rules=[of.param_rule("*.layers.2.mlp.*", 2)]), ranks=2, stages=2)
    assert "matches no parameter" in first.error and first.error == second.error


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        (adam(bias_lr_mult=2), {"ranks": 2}),
        (adam(param_rules=[of.param_rule(SECOND_LAYER, 0.5, 0)]), {"ranks": 2, "stages": 2}),
        (of.megatron_sgd(lr=0.1, lr_scheduler=of.linear(2, max_steps=8)), {"ranks": 2}),
    ],
    ids=["adam", "adam, two stages", "sgd"],
)
def test_interrupted_equals_uninterrupted(config, layout, tmp_path):
    fit(config, 4, save=tmp_path, **layout)
    for resumed, whole in zip(
        fit(config, 8, resume=tmp_path, start=4, **layout), fit(config, 8, **layout), strict=True
    ):
        assert_same_run(resumed, whole, start=4)
        assert not [line for line in resumed.log if "differs" in line]


@pytest.mark.container
def test_a_recipe_saves_and_resumes_by_itself(tmp_path):
    config = adam(param_rules=[of.param_rule(SECOND_LAYER, 0.5)])
    as_recipe(config, 4, tmp_path / "interrupted")
    resumed = as_recipe(config, 8, tmp_path / "interrupted", start=4)
    assert_same_run(resumed, as_recipe(config, 8, tmp_path / "whole"), start=4)
    contexts = list(tmp_path.rglob("io.json"))
    assert contexts and not [path for path in contexts if "optim_factories" in path.read_text()]


@needs_nemos_module
def test_nemos_checkpoint_resumes_under_our_factory(tmp_path):
    # The first part stays inside the warm-up, which does not depend on the run's length.
    options = OPTIONS | {"warmup_steps": 4}
    fit(nemo_factory(**options), 3, save=tmp_path)
    resumed = fit(of.distributed_fused_adam_with_cosine_annealing(**options), 8, resume=tmp_path, start=3)
    assert_same_run(resumed, fit(nemo_factory(**options), 8), start=3)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("megatron")
    schedule = of.cosine_annealing(warmup_steps=1)
    assert (
        fit(adam(3e-4, lr_scheduler=schedule, bias_lr_mult=2, scale_lr_cond=lambda *_: False), 3, save=path).error
        is None
    )
    return path


@pytest.mark.container
def test_a_changed_config_wins(checkpoint):
    config = adam(3e-5, weight_decay=0.2, bias_lr_mult=2, lr_scheduler=of.cosine_annealing(warmup_steps=1, max_steps=3))
    run = fit(config, 4, resume=checkpoint, start=3)
    torch.testing.assert_close(run.groups, [[(3e-6, 0.0), (3e-6, 0.2), (6e-6, 0.0)]], rtol=1e-9, atol=0)
    (line,) = [line for line in run.log if "differs" in line]
    assert "lr 0.0003 -> 3e-05; weight_decay 0.1 -> 0.2" in line


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (adam(bias_lr_mult=3), "rate multipliers [1.0, 2.0]"),
        (adam(), "rate multipliers [1.0, 2.0]"),
        (adam(bias_lr_mult=2, no_decay="biases+norms+embeddings"), "parameter groups"),
        (of.megatron_sgd(bias_lr_mult=2), "another optimizer"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_left_alone(checkpoint, config, message):
    before = contents(checkpoint)
    assert message in fit(config, 4, resume=checkpoint, start=3).error
    assert contents(checkpoint) == before


def test_sgds_checkpoint_is_refused_by_adam_and_by_other_groups(tmp_path):
    fit(of.megatron_sgd(), 1, save=tmp_path)
    assert "another optimizer" in fit(adam(), 2, resume=tmp_path, start=1).error
    assert "rate multipliers" in fit(of.megatron_sgd(bias_lr_mult=2), 2, resume=tmp_path, start=1).error


def test_the_context_loads_where_this_package_is_not_installed(checkpoint):
    script = f"""
import sys
sys.modules["optim_factories"] = None
from nemo.lightning import io
optim = io.load_context({str(checkpoint / "context")!r}, subpath="model").optim
io.load_context({str(checkpoint / "context")!r})
print("loaded", type(optim).__name__, optim.config.lr, type(optim.lr_scheduler).__name__, optim.lr_scheduler.max_steps)
"""
    assert "loaded MegatronOptimizerModule 0.0003 CosineAnnealingScheduler 3" in python(script).stdout
    assert not [path for path in (checkpoint / "context").iterdir() if b"optim_factories" in path.read_bytes()]


def test_a_resume_under_nemos_scheduler_goes_on_at_its_rate(tmp_path):
    config = adam(lr_scheduler=nemo_run.Config(CosineAnnealingScheduler, warmup_steps=4, constant_steps=0))
    fit(config, 8, save=tmp_path, save_at=3)
    assert_same_run(fit(config, 8, resume=tmp_path, start=3), fit(config, 8), start=3)

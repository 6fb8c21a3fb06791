"""What explain and check know of a recipe's model, against the models that Megatron really builds."""

import json

import nemo_run as run
import pytest
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from nemo.collections import llm
from support.megatron import EXPERTS, LLAMA, as_recipe, fit, gpt_model, trainer_config
from support.megatron_shards import of_ranks
from typer.testing import CliRunner

import optim_factories as of
from optim_factories.cli import app
from optim_factories.core.errors import Report
from optim_factories.preflight.validate import inspect_config

LLAMA3_MATRICES = 32 * (4096 * (6144 + 4096) + 3 * 4096 * 14336)


def shapes_of(gpt, accelerator="cpu", **more):
    trainer = trainer_config(1, 1, accelerator=accelerator)
    recipe = run.Partial(llm.train, gpt_model(**gpt), trainer=trainer, optim=of.lion(), **more)
    return {each.name: each.shape for each, *_ in inspect_config(recipe, 1, Report(), counts=True).model.weights}


@pytest.mark.container
@pytest.mark.parametrize(
    "gpt", [{"qk_layernorm": True}, LLAMA | {"normalization": "RMSNorm", "add_qkv_bias": True}, EXPERTS], ids=range(3)
)
def test_names_and_shapes_are_the_real_models(gpt):
    real = {
        name.removeprefix("module." * 3): tuple(weight.shape)
        for name, weight in fit(of.lion(), 1, gpt=gpt).weights.items()
    }
    assert list(shapes_of(gpt).items()) == list(real.items())


def test_transformer_engines_names_are_those_that_megatron_maps_its_own_to():
    """Checkpoints use them, so that either kind of layer reads the other's."""
    renamed = shapes_of({})
    for own, theirs in get_gpt_layer_local_spec().submodules.sharded_state_dict_keys_map.items():
        renamed = {name.replace(own, theirs): shape for name, shape in renamed.items()}
    assert shapes_of({}, "gpu") == renamed != shapes_of({})


def test_loras_names(tmp_path):
    lora = run.Config(llm.peft.LoRA, target_modules=["linear_qkv", "*.layers.1.*.linear_fc2"], dim=4)
    fit(of.lion(), 1, save=tmp_path / "base")
    real = of_ranks(as_recipe(of.lion(), 1, tmp_path / "run", peft=lora, base=tmp_path / "base"), "last", gated=False)
    assert shapes_of({}, model_transform=lora) == {name: tuple(weight.shape) for name, weight in real.items()}


def cli(*arguments, code=0):
    result = CliRunner().invoke(app, list(arguments))
    assert result.exit_code == code, result.output + repr(result.exception)
    return result


def explained(*arguments):
    return json.loads(cli("explain", "--json", "--factory", *arguments).stdout)


def test_groups_and_memory_follow_the_overrides():
    muon = ("llama3_8b", "optim=muon(lr=1e-3,clip_grad=1)", "optim.lr_scheduler=wsd(warmup_steps=2000)")
    one_node = explained(*muon, "model.config.vocab_size=128256")
    counts = {group["label"]: group["parameters"] for group in one_node["groups"]}
    assert counts == {"Muon": LLAMA3_MATRICES, "default": 2 * 128256 * 4096, "no_decay": 65 * 4096}
    assert (sum(counts.values()), one_node["world_size"], one_node["warnings"]) == (8_030_261_248, 8, [])
    mean = (8 * counts["Muon"] + 12 * counts["default"]) / 8
    assert one_node["memory"]["Megatron"] == pytest.approx(mean, rel=0.01)
    four_nodes = explained(*muon, "model.config.vocab_size=128256", "trainer.num_nodes=4")
    assert four_nodes["memory"]["Megatron"] == pytest.approx(mean / 4, rel=0.01)


def test_a_stock_optimizer_takes_rules_and_keeps_its_settings():
    stock = explained("llama3_8b")
    ruled = explained("llama3_8b", "optim.param_rules=[{'pattern': '*.layer_norm_weight', 'lr_mult': 2}]")
    assert (ruled["groups"][-1]["tensors"], ruled["groups"][-1]["lr"]) == (64, 6e-4)
    assert ruled["settings"] | {"param_rules": []} == stock["settings"]
    assert dict(stock["curve"])[2000] == pytest.approx(dict(ruled["curve"])[2000])
    assert stock["key_steps"][-1]["lr"] == pytest.approx(ruled["key_steps"][-1]["lr"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["llama3_8b", "optim.param_rules=[{'pattern': '*.input_layernorm.*'}]"], "it matches no parameter"),
        (["llama3_8b", "optim=muon", "optim.config.lr=1"], "did you mean optim.optimizer_fn.lr"),
        (["llama3_8"], "did you mean llama3_8b"),
        (["mixtral_8x7b", "optim=lion", "optim.param_rules=[{'pattern': '*.weight3'}]"], "numbers its experts from 0"),
    ],
)
def test_check_refuses(arguments, message):
    assert message in cli("check", "--factory", *arguments, code=1).output


def test_fine_tuning_counts_only_the_adapters():
    groups = explained("llama3_8b", "--command", "finetune")["groups"]
    assert [group["tensors"] for group in groups] == [32 * 4 * 2]


def test_unknown_names_are_said_to_be():
    recipe = llm.deepseek_v2_lite.pretrain_recipe()
    recipe.optim = of.lion(clip_grad=1, lr_scheduler=of.wsd(10), param_rules=[of.param_rule("anything")])
    assert of.validate(recipe) == [
        "Patterns are tested only on the worker: DeepSeekV2LiteConfig builds layers of its own."
    ]
    assert of.explain(recipe).groups == []


@pytest.mark.parametrize(("name", "billions"), [("qwen3_8b", 8.2), ("qwen3_30b_a3b", 30.5), ("qwen25_7b", 7.6)])
def test_counts_are_the_published_sizes(name, billions):
    recipe = getattr(llm, name).pretrain_recipe()
    assert round(sum(group["parameters"] for group in of.explain(recipe).groups) / 1e9, 1) == billions


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [(["mamba2_130m"], "plain GPT models only"), (["llama3_8b", "trainer.devices=3"], "need a multiple of 2")],
)
def test_what_is_left_out_has_a_reason(arguments, reason):
    found = explained(*arguments)
    assert found["memory"] == {} and reason in found["warnings"][-1]

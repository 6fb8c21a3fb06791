"""Kinds, heads and blocks of real architectures."""

import fnmatch

import peft
import pytest
import torch
import transformers
from support.nets import Net
from torch import nn

import optim_factories as of

TEXT = {"vocab_size": 20, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
GQA = TEXT | {"num_key_value_heads": 1, "head_dim": 4, "pad_token_id": 0}
IMAGE = {k: v for k, v in TEXT.items() if k != "vocab_size"} | {"image_size": 8, "patch_size": 4}
SEQ2SEQ = {"vocab_size": 20, "d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "pad_token_id": 0}
SEQ2SEQ |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
T5 = {"vocab_size": 20, "d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
SWIN = {"image_size": 8, "patch_size": 2, "embed_dim": 4, "depths": [1, 1], "num_heads": [1, 1], "window_size": 2}

# Of the parameters with two or more dimensions: those spared decay, the embeddings, and the heads.
ARCHITECTURES = {
    "LlamaForCausalLM": (TEXT, "", "*embed_tokens*", "lm_head*"),
    "GPT2LMHeadModel": ({"vocab_size": 20, "n_embd": 8, "n_layer": 2, "n_head": 2}, "", "*wte* *wpe*", ""),
    "GPTNeoXForCausalLM": (TEXT, "", "*embed_in*", "embed_out*"),
    "CohereForCausalLM": (GQA | {"use_qk_norm": True}, "*q_norm* *k_norm*", "*embed_tokens*", ""),
    "MixtralForCausalLM": (GQA | {"num_local_experts": 2}, "", "*embed_tokens*", "lm_head*"),
    "GptOssForCausalLM": (
        GQA | {"num_local_experts": 2, "num_experts_per_tok": 1},
        "*_bias",
        "*embed_tokens*",
        "lm_head*",
    ),
    "MambaForCausalLM": (TEXT | {"state_size": 4}, "*A_log", "*embeddings*", ""),
    "RwkvForCausalLM": (TEXT, "*time_mix*", "*embeddings*", "head*"),
    "BertForQuestionAnswering": (TEXT, "", "*_embeddings*", "qa_outputs*"),
    "RobertaForSequenceClassification": (TEXT, "", "*_embeddings*", "classifier.out_proj*"),
    "ViTForImageClassification": (IMAGE, "", "*cls_token *position_embeddings", "classifier*"),
    "SwinForImageClassification": (SWIN, "*bias_table", "", "classifier*"),
    "T5ForConditionalGeneration": (T5, "", "shared* *relative_attention_bias*", ""),
    "BartForSequenceClassification": (SEQ2SEQ, "", "*shared* *embed_positions*", "classification_head.out_proj*"),
}


def model_of(name):
    if not hasattr(transformers, name):
        pytest.skip("this transformers lacks it")
    cls = getattr(transformers, name)
    return cls(cls.config_class(**ARCHITECTURES[name][0]))


def by_name(config, model, key):
    return {
        name: group[key] for group in of.build_optimizer(config, model).param_groups for name in group["param_names"]
    }


def assert_kinds(model, spared, embeddings, heads):
    shapes = {name: param.shape for name, param in model.named_parameters() if param.requires_grad}

    def named(patterns):
        matches = [
            fnmatch.filter([name for name in shapes if len(shapes[name]) > 1], each) for each in patterns.split()
        ]
        assert all(matches)
        return {name for each in matches for name in each}

    def undecayed(no_decay):
        return {
            name for name, decay in by_name(of.adamw(no_decay=no_decay), model, "weight_decay").items() if not decay
        }

    default = {name for name, shape in shapes.items() if len(shape) < 2} | named(spared)
    assert undecayed("biases+norms") == default
    assert undecayed("biases+norms+embeddings") == default | named(embeddings)
    hidden = {name for name, shape in shapes.items() if len(shape) == 2} - default - named(embeddings) - named(heads)
    assert hidden and {name for name, on_muon in by_name(of.muon(), model, "use_muon").items() if on_muon} == hidden


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name):
    assert_kinds(model_of(name), *ARCHITECTURES[name][1:])


@pytest.mark.parametrize(
    ("name", "options", "kinds"),
    [
        (
            "LlamaForCausalLM",
            {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
            ("", "*embed_tokens*", "*lm_head*"),
        ),
        (
            "LlamaForCausalLM",
            {"target_modules": ["q_proj"], "use_dora": True, "modules_to_save": ["lm_head", "embed_tokens", "up_proj"]},
            ("", "*embed_tokens*", "*lm_head*"),
        ),
        ("RobertaForSequenceClassification", {"task_type": "SEQ_CLS"}, ("", "", "*classifier*out_proj*")),
        (
            "ViTForImageClassification",
            {"target_modules": ["query"], "modules_to_save": ["classifier"]},
            ("", "", "*classifier*"),
        ),
    ],
)
def test_under_peft(name, options, kinds):
    assert_kinds(peft.get_peft_model(model_of(name), peft.LoraConfig(r=2, **options)), *kinds)


def test_under_torchs_parametrizations():
    model = Net()
    for layer in (model.embed, model.layers[0], model.head):
        nn.utils.parametrizations.weight_norm(layer)
    assert_kinds(model, "layers*original0 head*original0", "embed*", "head*")


def test_a_mark_is_honoured_but_not_by_nemos_names():
    model = Net()
    model.layers[0].weight._no_weight_decay = True
    assert_kinds(model, "layers.0.weight", "embed*", "head*")
    assert by_name(of.pytorch_adam_with_flat_lr(), model, "weight_decay")["layers.0.weight"] == 0.01


@pytest.mark.parametrize(
    ("name", "powers"),
    [
        ("BertForQuestionAnswering", {"bert.embeddings.*": 3, "*.layer.0.*": 2, "*.layer.1.*": 1}),
        ("ViTForImageClassification", {"vit.embeddings.*": 3, "*.layer.0.*": 2, "*.layer.1.*": 1}),
        ("LlamaForCausalLM", {"*embed_tokens*": 3, "*.layers.0.*": 2, "*.layers.1.*": 1}),
        ("GPTNeoXForCausalLM", {"*embed_in*": 3, "*.layers.0.*": 2, "*.layers.1.*": 1}),
        ("MixtralForCausalLM", {"*embed_tokens*": 3, "*.layers.0.*": 2, "*.layers.1.*": 1}),
        (
            "T5ForConditionalGeneration",
            {
                "shared*": 5,
                "encoder.block.0.*": 4,
                "encoder.block.1.*": 3,
                "decoder.block.0.*": 2,
                "decoder.block.1.*": 1,
            },
        ),
    ],
)
def test_layer_decay(name, powers):
    model = model_of(name)
    rates = by_name(of.adamw(lr=1.0, layer_decay=0.5), model, "lr")
    wanted = {name: next((0.5**n for each, n in powers.items() if fnmatch.fnmatch(name, each)), 1) for name in rates}
    assert rates == wanted and len(set(wanted.values())) == len(powers) + 1


def test_layer_decay_multiplies_with_rules_and_counts_frozen_blocks():
    model = model_of("LlamaForCausalLM")
    model.model.layers[1].requires_grad_(False)
    config = of.muon(lr=1.0, layer_decay=0.5, param_rules=[of.param_rule("*q_proj*", lr_mult=3)])
    rates = by_name(config, torch.compile(model), "lr")
    assert [rates[f"model.layers.0.self_attn.{each}_proj.weight"] for each in "qk"] == [0.75, 0.25]


@pytest.mark.parametrize("model", [Net(), nn.Linear(2, 2)], ids=["layers", "one layer"])
def test_layer_decay_without_blocks_is_an_error(model):
    with pytest.raises(of.OptimConfigError, match="layer_decay=0.9: no blocks were found"):
        of.build(of.adamw(layer_decay=0.9), model)

"""The models that the files in tests/stored were trained on. They must not change."""

import shutil
from pathlib import Path

import torch
from torch import nn

FOLDER = Path(__file__).parents[1] / "stored"


def unpacked(archive, folder):
    shutil.unpack_archive(FOLDER / archive, folder)
    return folder


def small_model(dtype=torch.float32):
    """Only torch's own classes, so that a pickle of it loads anywhere."""
    model = nn.ModuleDict(
        {
            "embed": nn.Embedding(3, 2),
            "hidden": nn.Linear(2, 3),
            "norm": nn.LayerNorm(2),
            "head": nn.Linear(2, 3, False),
        }
    )
    return _filled(model).to(dtype)


def model_with_unusual_kinds():
    """Format 1 took its bias per expert and its marked table for hidden matrices."""
    model = small_model()
    model["hidden"].register_parameter("expert_bias", nn.Parameter(torch.empty(2, 3)))
    model["hidden"].register_parameter("A_log", nn.Parameter(torch.empty(2, 2)))
    model["hidden"].A_log._no_weight_decay = True
    return _filled(model)


@torch.no_grad()
def _filled(model):
    generator = torch.Generator().manual_seed(1)
    for param in model.parameters():
        param.copy_(torch.randint(-64, 65, param.shape, generator=generator) / 64)
    return model


def model_with_unusual_layouts(name):
    """Stacked experts, fused weights, transposed weights or convolutions: what 21cd714's Muon took as they lie."""
    import transformers

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if name == "gpt_oss":
        config = transformers.GptOssConfig(**sizes, head_dim=2, num_local_experts=3, num_experts_per_tok=2)
    elif name == "phi3":
        config = transformers.Phi3Config(**sizes, pad_token_id=0)
    elif name == "gpt2":
        config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    else:
        return _filled(nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 4, 2), nn.Linear(4, 5), nn.Linear(5, 2)))
    return _filled(transformers.AutoModelForCausalLM.from_config(config))


def trainer_of(model_name, folder):
    """Eight updates, with a checkpoint after every four."""
    from transformers import Trainer, TrainingArguments

    model = small_llama() if model_name == "llama" else model_with_unusual_layouts(model_name)
    tokens = torch.randint(16, (32, 8), generator=torch.Generator().manual_seed(0))
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), max_steps=8, save_steps=4, per_device_train_batch_size=2, **quiet)
    return Trainer(model, arguments, train_dataset=[{"input_ids": each, "labels": each} for each in tokens])


def small_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    return _filled(LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2)))


# Under MegatronStrategy: the optimizer, the model's name in support.megatron, and the layout that saved it.
MEGATRON_RUNS = {
    "adamw": ("adamw", None, {"ranks": 2}),
    "muon": ("muon", None, {"ranks": 2}),
    "muon-experts": ("muon", "EXPERTS", {"ranks": 2, "expert": 2}),
    "adafactor-tensor": ("adafactor", "LLAMA", {"ranks": 2, "tensor": 2}),
}
SWEEP_JOB = {"model": "start", "data": "text.txt", "batch_size": 2, "seq_length": 8, "max_steps": 4}


def has_word(name, param, word):
    return word in name

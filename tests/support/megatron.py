"""A whole MegatronStrategy fit of a tiny GPT, in forked ranks on the CPU."""

import logging
import os
import types

import fiddle as fdl
import lightning.pytorch as pl
import pytest
import torch
from megatron.core import optimizer as megatron_optimizer
from nemo import lightning as nl
from nemo.collections import llm
from nemo.collections.common.tokenizers.null_tokenizer import NullTokenizer
from nemo.lightning.io.pl import TrainerContext
from nemo.lightning.pytorch.plugins import MegatronDataSampler

import optim_factories as of
from support.cpu_for_cuda import redirect_cuda
from support.cuda_libraries import load_transformer_engine
from support.ranks import on_ranks

nl.io.track_io(NullTokenizer)
LENGTH = 8
_UNFUSED = ("gradient_accumulation_fusion", "cross_entropy_loss_fusion", "masked_softmax_fusion", "bias_dropout_fusion")


class Sequences(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        tokens = torch.randint(8, (LENGTH + 1,), generator=torch.Generator().manual_seed(int(index)))
        return {
            "tokens": tokens[:-1],
            "labels": tokens[1:],
            "loss_mask": torch.ones(LENGTH),
            "position_ids": torch.arange(LENGTH),
            "attention_mask": torch.ones(1, LENGTH, LENGTH).tril() == 0,
        }


class Data(pl.LightningDataModule):
    def __init__(self, start):
        super().__init__()
        self.data_sampler = MegatronDataSampler(LENGTH, 2, 4, init_consumed_samples=4 * start)
        self.init_global_step = start

    def train_dataloader(self):
        return torch.utils.data.DataLoader(Sequences())


class Recorder(pl.Callback):
    def __init__(self, result, save):
        self.result, self.save = result, save

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.result.losses.append(float(outputs["loss"]))
        self.result.logged_rates.append(float(trainer.callback_metrics["lr"]))
        if self.save and trainer.global_step == trainer.max_steps:
            trainer.save_checkpoint(self.save)
            if trainer.is_global_zero:
                TrainerContext.from_trainer(trainer).io_dump(self.save / "context", yaml_attrs=["model"])

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.result.groups.append(sorted((group["lr"], group["weight_decay"]) for group in optimizer.param_groups))


def _gpt(layers):
    sizes = {"hidden_size": 16, "ffn_hidden_size": 32, "num_attention_heads": 2, "seq_length": LENGTH}
    plain = dict.fromkeys((*_UNFUSED, "bias_activation_fusion"), False) | {
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
    }
    config = llm.GPTConfig(num_layers=layers, use_cpu_initialization=True, **sizes, **plain)
    return llm.GPTModel(config, tokenizer=NullTokenizer(63))


def _use_transformer_engine():
    """As on a cluster. Megatron 0.15 cannot save the state of its torch fallback."""
    load_transformer_engine(pytest.MonkeyPatch())
    from transformer_engine.pytorch.optimizers import FusedAdam, FusedSGD

    vars(megatron_optimizer).update(Adam=FusedAdam, SGD=FusedSGD, USING_PYTORCH_OPTIMIZER=False)
    vars(megatron_optimizer.distrib_optimizer).update(Adam=FusedAdam, HAVE_APEX_OR_TE=True, USING_TE_OPTIMIZER=True)


def _fit(config, steps, save, resume, start, precision, stages, peft):
    redirect_cuda()
    _use_transformer_engine()
    result = types.SimpleNamespace(losses=[], logged_rates=[], groups=[], log=[], error=None)
    handler = logging.Handler()
    handler.emit = lambda record: result.log.append(record.getMessage())
    logging.getLogger("optim_factories").addHandler(handler)
    torch.manual_seed(0)
    model, recorder = _gpt(2), Recorder(result, save)
    ranks = int(os.environ["WORLD_SIZE"])
    pipeline = {"pipeline_model_parallel_size": stages, "pipeline_dtype": torch.bfloat16} if stages > 1 else {}
    trainer = nl.Trainer(
        accelerator="cpu",
        devices=ranks,
        max_steps=steps,
        limit_val_batches=0,
        use_distributed_sampler=False,
        plugins=nl.MegatronMixedPrecision(precision),
        strategy=nl.MegatronStrategy(ckpt_async_save=False, process_group_backend="gloo", **pipeline),
        **dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
    )
    trainer.callbacks.append(recorder)
    if peft:
        llm.peft.utils.HAVE_TE = False
        llm.peft.lora.te = types.SimpleNamespace(Linear=None)  # LoRA compares each layer's class with it
        model.model_transform = fdl.build(peft)
        trainer.callbacks.append(model.model_transform)
    try:
        fdl.build(config).connect(model)
        trainer.fit(model, Data(start), ckpt_path=resume)
    except of.OptimConfigError as error:
        result.error = str(error)
        return result
    result.weights = {name: param.detach().float() for name, param in model.named_parameters()}
    return result


def fit(config, steps=6, *, save=None, resume=None, start=0, precision="bf16-mixed", ranks=1, stages=1, peft=None):
    results = on_ranks(
        lambda _: _fit(config, steps, save, resume, start, precision, stages, peft), ranks, join_group=False
    )
    return results if ranks > 1 else results[0]

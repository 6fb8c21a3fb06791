"""Megatron's real DistributedOptimizer on two ranks, against torch's AdamW on fp32 master weights."""

import copy
import types

import fiddle as fdl
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.transformer import TransformerConfig
from nemo.lightning.megatron_parallel import MegatronParallel
from nemo.utils import AppState
from support.cpu_for_cuda import redirect_cuda
from support.nets import Net, loss_at, weights
from support.ranks import on_ranks

import optim_factories as of

STEPS, LOSS_SCALE = 8, 256.0
DTYPES = {"32": torch.float32, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


def configured(factory, precision):
    schedule = of.cosine_annealing(warmup_steps=2, max_steps=STEPS)
    config = factory(
        lr=1e-2, weight_decay=0.1, clip_grad=0.3, bias_lr_mult=2, precision=precision, lr_scheduler=schedule
    )
    config.config.loss_scale = LOSS_SCALE if precision == "16-mixed" else None
    return config


def with_megatron(config, dtype, rank):
    redirect_cuda()
    parallel_state.initialize_model_parallel()
    AppState().use_gloo_process_groups = True
    optim, net = fdl.build(config), Net().to(dtype)

    class Chunk(torch.nn.Module):
        pass

    chunk = Chunk()
    chunk.module = net
    chunk.config = net.config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=1)
    sharding = optim.config.use_distributed_optimizer
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=sharding, grad_reduce_in_fp32=True)
    parallel = MegatronParallel(chunk, ddp_config=ddp, cpu=True)
    parallel.init_ddp()
    parallel.trainer = types.SimpleNamespace(callbacks=[])
    built = optim(chunk, megatron_parallel=parallel)
    optimizer, model = built["optimizer"], chunk.module
    for step in range(STEPS):
        model.zero_grad_buffer()
        optimizer.zero_grad()
        optimizer.mcore_optimizer.scale_loss(loss_at(model, step, rank, 2)).backward()
        model.finish_grad_sync()
        optimizer.step()
        built["lr_scheduler"]["scheduler"].step()
    inner = optimizer.mcore_optimizer.chained_optimizers[0].optimizer
    held = [p for group in inner.param_groups for p in group["params"]]
    state = sum(value.nbytes for each in inner.state.values() for value in each.values() if value.ndim)
    return weights(net), state + sum(p.nbytes for p in held if dtype != torch.float32)


def with_torch(config, dtype):
    low = Net().to(dtype)
    master = copy.deepcopy(low).float()
    groups = [
        {"params": [p], "mult": 2 if name.endswith("bias") else 1, "weight_decay": 0.1 * (p.ndim > 1)}
        for name, p in master.named_parameters()
    ]
    is_adam = config.config.optimizer == "adam"
    optimizer = (
        torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5) if is_adam else torch.optim.SGD(groups, momentum=0.9)
    )
    scale = config.config.loss_scale or 1
    for step, rate in enumerate(of.learning_rates(config)):
        by_rank = [torch.autograd.grad(scale * loss_at(low, step, rank, 2), low.parameters()) for rank in range(2)]
        for group, first, second in zip(optimizer.param_groups, *by_rank, strict=True):
            group["lr"], group["params"][0].grad = rate * group["mult"], (first.float() + second.float()) / 2 / scale
        assert torch.nn.utils.clip_grad_norm_(master.parameters(), 0.3) > 0.3
        optimizer.step()
        low.load_state_dict(master.state_dict())
    return weights(low)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("factory", [of.distributed_fused_adam, of.megatron_sgd])
def test_matches_torch_and_the_memory_estimate(factory, precision):
    config, dtype = configured(factory, precision), DTYPES[precision]
    results = on_ranks(lambda rank: with_megatron(config, dtype, rank))
    expected = with_torch(config, dtype)
    for actual, _ in results:
        torch.testing.assert_close(actual, expected, rtol=0, atol=max(1e-6, torch.finfo(dtype).eps / 2))
    # Megatron pads its buffers, which matters for a model this small; the mean over ranks is exact.
    estimate = of.explain(config, Net().to(dtype), world_size=2).memory["Megatron"]
    assert sum(size for _, size in results) / 2 == pytest.approx(estimate, rel=0.01)

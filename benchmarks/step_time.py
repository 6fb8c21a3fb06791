"""Times one optimizer step, ours against the peers', side by side in one run: `make bench`.

Contenders take turns, so that a slow moment on the machine hits all of them. Only the ratios carry over.
"""

import argparse
import gc
import logging
import os
import platform
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import fiddle as fdl
import lion_pytorch
import lion_pytorch.foreach
import pytorch_optimizer
import torch
from nemo.collections.llm.recipes.optim import adam as nemo_adam
from torch.profiler import ProfilerActivity, profile

import optim_factories as of

Step = Callable[[], object]
Maker = Callable[[torch.nn.Module], Step]
DECAY = 0.01


def gpt_shapes(scale: int = 1) -> list[tuple[int, ...]]:
    layer = [(1536, 512), (1536,), (512, 512), (512,), (2048, 512), (2048,), (512, 2048), *[(512,)] * 5]
    return [(32000, 512), (1024, 512), *layer * 8] * scale


def small_shapes() -> list[tuple[int, ...]]:
    return [(64, 64), (64,), (256, 16), (256,)] * 500


def new_model(shapes: list[tuple[int, ...]], device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    model = torch.nn.ParameterList(torch.randn(shape, device=device) * 0.02 for shape in shapes)
    for param in model:
        param.grad = torch.empty_like(param)
    return model


def step_of(optimizer: torch.optim.Optimizer) -> Step:
    return lambda: optimizer.step()  # once a scheduler has wrapped it, `step` alone does not keep the optimizer alive


def ours(config: object) -> Maker:
    return lambda model: step_of(of.build(config, model)[0])


def peer(cls: type, **options: object) -> Maker:
    return lambda model: cls(model.parameters(), lr=1e-4, weight_decay=DECAY, **options).step


def nemo(factory: Callable) -> Maker:
    def make(model: torch.nn.Module) -> Step:
        (configured,) = fdl.build(factory()).optimizers(model)
        return step_of(configured["optimizer"] if isinstance(configured, dict) else configured)

    return make


def clip_then_adamw(model: torch.nn.Module) -> Step:
    step = peer(torch.optim.AdamW, fused=True)(model)
    return lambda: (torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0), step())


def library(cls: type, **options: object) -> dict[str, Maker]:
    return {f"pytorch-optimizer{' foreach' * each}": peer(cls, foreach=each, **options) for each in (False, True)}


def library_compiled(name: str, **options: object) -> Maker:
    return lambda model: (
        pytorch_optimizer.create_optimizer(model, name, lr=1e-4, weight_decay=DECAY, compile=True, **options).step
    )


@dataclass
class Race:
    name: str
    ours: Maker
    peers: dict[str, Maker]
    target: float | None
    """The least speed-up over the fastest peer."""


def races(with_compiled_peers: bool) -> list[Race]:
    fused = {"torch fused": peer(torch.optim.Adam, fused=True)}
    nemo_defaults = {
        "NeMo cosine": nemo(nemo_adam.pytorch_adam_with_cosine_annealing),
        "NeMo flat": nemo(nemo_adam.pytorch_adam_with_flat_lr),
    }
    lions = {"lion-pytorch": peer(lion_pytorch.Lion), "lion-pytorch foreach": peer(lion_pytorch.foreach.Lion)}
    unusual = of.fused_adam(weight_decay=DECAY, adam_w_mode=False, bias_correction=False, eps_inside_sqrt=True)
    rules = {name: ours(getattr(of, name)(weight_decay=DECAY)) for name in ("lion", "adan", "lamb", "novograd")}
    found = [
        Race("pytorch_adam_*", ours(of.pytorch_adam_with_flat_lr()), nemo_defaults, 4),
        Race("pytorch_adam_*", ours(of.pytorch_adam_with_flat_lr()), fused, 1 / 1.1),
        Race("fused_adam", ours(of.fused_adam(weight_decay=DECAY)), fused, 1 / 1.25),
        Race("fused_adam, all options", ours(unusual), fused, 1 / 1.25),
        Race("adamw, clip_grad", ours(of.adamw(clip_grad=1.0)), {"clip_grad_norm_ + fused": clip_then_adamw}, 1),
        Race("lion", rules["lion"], library(pytorch_optimizer.Lion) | lions, 3),
        Race("adan", rules["adan"], library(pytorch_optimizer.Adan), 3),
        # pre_norm is the global clipping that Apex's rule, and so ours, includes.
        Race("lamb", rules["lamb"], library(pytorch_optimizer.Lamb, pre_norm=True), 2.5),
        Race("novograd", rules["novograd"], library(pytorch_optimizer.NovoGrad), 1.5),
    ]
    for name, maker in rules.items() if with_compiled_peers else ():
        options = {"pre_norm": True} if name == "lamb" else {}
        found.append(Race(name, maker, {"pytorch-optimizer compile=True": library_compiled(name, **options)}, None))
    return found


def timed(step: Step, model: torch.nn.Module, gradients: list[torch.Tensor]) -> float:
    # Fresh gradients, because some optimizers overwrite them and clipping would otherwise have nothing to do.
    torch._foreach_copy_([param.grad for param in model.parameters()], gradients)
    synchronize = torch.cuda.synchronize if gradients[0].is_cuda else lambda: None
    synchronize()
    start = time.perf_counter()
    step()
    synchronize()
    return time.perf_counter() - start


def compete(
    makers: dict[str, Maker], shapes: list[tuple[int, ...]], device: str, rounds: int
) -> dict[str, list[float]]:
    """Each contender's times in seconds, the first step included."""
    models = {name: new_model(shapes, device) for name in makers}
    gradients = [torch.randn(shape, device=device) * 0.01 for shape in shapes]
    steps = {name: maker(models[name]) for name, maker in makers.items()}
    times: dict[str, list[float]] = {name: [] for name in makers}
    gc.collect()
    for _ in range(rounds + 2):
        for name, step in steps.items():
            times[name].append(timed(step, models[name], gradients))
    return times


def median_ms(times: list[float]) -> float:
    return 1e3 * statistics.median(times[2:])


def profiled(maker: Maker, shapes: list[tuple[int, ...]], device: str) -> tuple[int, str]:
    """One warm step's peak temporaries in bytes, and its profile."""
    model = new_model(shapes, device)
    gradients = [torch.randn(shape, device=device) for shape in shapes]
    step = maker(model)
    for _ in range(2):
        timed(step, model, gradients)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
    in_use = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        in_use += event.nbytes()
        peak = max(peak, in_use)
    busiest = sorted(trace.key_averages(), key=lambda event: -event.self_cpu_time_total)[:4]
    return peak, ", ".join(f"{event.key[:40]} {event.self_cpu_time_total / 1e3:.1f} ms" for event in busiest)


def report(title: str, shapes: list[tuple[int, ...]], chosen: list[Race], device: str, rounds: int) -> None:
    sizes = [torch.Size(shape).numel() for shape in shapes]
    largest = f"the largest {4 * max(sizes) / 2**20:.2f} MiB"
    print(f"\n{title}: {sum(sizes) / 1e6:.1f}M parameters, {len(sizes)} tensors, {largest}\n")
    print(
        "| step | ours, ms | fastest peer | ms | speed-up | target | first step, s | temporaries, MiB |\n"
        + "|---" * 8
        + "|"
    )
    profiles = []
    for race in chosen:
        times = compete({"ours": race.ours} | race.peers, shapes, device, rounds)
        best = min(race.peers, key=lambda name: median_ms(times[name]))
        speedup = median_ms(times[best]) / median_ms(times["ours"])
        peak, busiest = profiled(race.ours, shapes, device)
        verdict = (
            "none" if race.target is None else f"{race.target:.2g}x {'met' if speedup >= race.target else 'MISSED'}"
        )
        if "MISSED" in verdict:
            profiles.append(f"- {race.name}: {busiest}")
        print(
            f"| {race.name} | {median_ms(times['ours']):.1f} | {best} | {median_ms(times[best]):.1f} | {speedup:.2f}x "
            f"| {verdict} | {times['ours'][0]:.1f} | {peak / 2**20:.1f} |",
            flush=True,
        )
    if profiles:
        print("\nProfiles of the missed targets (self time):\n" + "\n".join(profiles))


def report_scaling(chosen: list[Race], device: str) -> None:
    print("\nTime at ten times the size (10 is linear)\n")
    for name, maker in {race.name: race.ours for race in chosen}.items():
        small, large = (median_ms(compete({name: maker}, gpt_shapes(n), device, 5)[name]) for n in (1, 10))
        print(f"- {name}: {large / small:.1f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="steps whose name contains this")
    parser.add_argument("--parts", nargs="+", default=["gpt", "small", "scaling"], choices=["gpt", "small", "scaling"])
    parser.add_argument("--compiled-peers", action="store_true", help="add pytorch-optimizer's opt-in compile (slow)")
    arguments = parser.parse_args()
    logging.getLogger("optim_factories").setLevel(logging.WARNING)
    chosen = [race for race in races(arguments.compiled_peers) if arguments.only in race.name]
    hardware = torch.cuda.get_device_name() if arguments.device == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads, median of {arguments.rounds}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache  # so that a first step shows the whole compile time
        if "gpt" in arguments.parts:
            report("GPT shapes", gpt_shapes(), chosen, arguments.device, arguments.rounds)
        with_target = [race for race in chosen if race.target]
        if "small" in arguments.parts:
            report("Small tensors", small_shapes(), with_target, arguments.device, arguments.rounds)
        if "scaling" in arguments.parts:
            report_scaling(with_target, arguments.device)


if __name__ == "__main__":
    main()

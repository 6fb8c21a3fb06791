"""Each schedule against the other libraries' where the definition is the same, and against values worked by hand."""

import math
import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from nemo.core.optim import lr_scheduler as nemo
from torch.optim import lr_scheduler

import optim_factories as of


def rates(schedule, steps=100, lr=1.0):
    return of.learning_rates(of.sgd(lr=lr, lr_scheduler=schedule), steps)


def rates_of_peer(make, steps=100):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, seen = make(optimizer), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(steps):
            seen.append(optimizer.param_groups[0]["lr"])
            scheduler.step(*[1] * isinstance(scheduler, OptimizerParamScheduler))
    return seen


def megatron(style, warmup=10, **options):
    decay = {"start_wd": 0, "end_wd": 0, "wd_incr_steps": 100, "wd_incr_style": "constant"}
    # From this initial rate, Megatron's warm-up is ours.
    return lambda o: OptimizerParamScheduler(o, 0.1, 1.0, 0.1, warmup, 100, style, **decay, **options)


def wsd_with(shape):
    return of.wsd(warmup_steps=9, decay_steps=30, decay_shape=shape, min_lr=0.1)


PEERS = {
    "torch cosine": (of.cosine_annealing(), lambda o: lr_scheduler.CosineAnnealingLR(o, 100, 0.1)),
    "torch linear": (of.linear(), lambda o: lr_scheduler.LinearLR(o, 1, 0, 100)),
    "torch polynomial": (of.polynomial(2.5), lambda o: lr_scheduler.PolynomialLR(o, 100, 2.5)),
    "torch restarts": (of.cosine_restarts(7, 2), lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7, 2, 0.1)),
    "torch equal restarts": (of.cosine_restarts(7), lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 7, 1, 0.1)),
    "torch multistep": (of.multistep([30, 80], 0.5), lambda o: lr_scheduler.MultiStepLR(o, [30, 80], 0.5)),
    **{
        f"torch multistep, {method} warm-up": (
            of.multistep([5, 80], warmup_factor=0.25, warmup_method=method, warmup_steps=10),
            lambda o, cls=cls: lr_scheduler.ChainedScheduler(
                [cls(o, 0.25, total_iters=10), lr_scheduler.MultiStepLR(o, [5, 80])]
            ),
        )
        for method, cls in (("linear", lr_scheduler.LinearLR), ("constant", lr_scheduler.ConstantLR))
    },
    "NeMo cosine": (
        of.cosine_annealing(warmup_ratio=0.1),
        lambda o: nemo.CosineAnnealing(o, max_steps=100, warmup_ratio=0.1, min_lr=0.1),
    ),
    "NeMo polynomial": (
        of.polynomial(2, warmup_steps=10, min_lr=0.1),
        lambda o: nemo.PolynomialDecayAnnealing(o, max_steps=100, warmup_steps=10, min_lr=0.1, power=2),
    ),
    "NeMo flat": (of.flat(warmup_steps=10), lambda o: nemo.WarmupPolicy(o, max_steps=100, warmup_steps=10)),
    "Megatron cosine": (of.cosine_annealing(warmup_steps=9), megatron("cosine", 9)),
    "Megatron linear": (of.linear(warmup_steps=9, min_lr=0.1), megatron("linear", 9)),
    "Megatron inverse_sqrt": (of.inverse_sqrt(warmup_steps=9), megatron("inverse-square-root", 9)),
    **{
        f"Megatron wsd, {ours}": (wsd_with(ours), megatron("WSD", 9, wsd_decay_steps=30, lr_wsd_decay_style=theirs))
        for ours, theirs in (("linear", "linear"), ("cosine", "cosine"), ("1-sqrt", "minus_sqrt"))
    },
}


@pytest.mark.parametrize("name", PEERS)
def test_matches_peer(name):
    schedule, peer = PEERS[name]
    assert rates(schedule) == pytest.approx(rates_of_peer(peer), abs=1e-12)


@pytest.mark.parametrize(
    ("schedule", "peer"),
    [
        (of.linear(10), lambda o: transformers.get_linear_schedule_with_warmup(o, 10, 100)),
        (of.cosine_annealing(10, min_lr=0), lambda o: transformers.get_cosine_schedule_with_warmup(o, 10, 100)),
        (of.inverse_sqrt(10), lambda o: transformers.get_inverse_sqrt_schedule(o, 10)),
        (
            of.wsd(10, decay_steps=20, decay_shape="1-sqrt"),
            lambda o: transformers.get_wsd_schedule(o, 10, 20, 100, decay_type="1-sqrt"),
        ),
    ],
)
def test_matches_transformers_after_the_warmup(schedule, peer):
    assert rates(schedule)[10:] == pytest.approx(rates_of_peer(peer)[10:], abs=1e-12)


def test_the_floor_is_reached_at_220_not_198():
    found = rates(of.cosine_annealing(warmup_steps=22, max_steps=220), 222)
    assert found[198] > found[219] > 0.1
    assert found[220:] == [0.1, 0.1]


def test_the_floor_is_no_clamp():
    assert rates(of.cosine_annealing(min_lr=0.1))[50] == pytest.approx(0.55)


def test_wsd_holds_the_peak_until_step_80():
    found = rates(of.wsd(warmup_steps=10, decay_steps=20))
    assert found[9] < 1 and found[10:81] == [1] * 71 and found[81] == pytest.approx(0.95)
    assert found == rates(of.wsd(warmup_ratio=0.1, decay_ratio=0.2))


def test_a_short_run_takes_the_start_of_a_long_schedule():
    assert rates(of.cosine_annealing(max_steps=1000), 100) == rates(of.cosine_annealing(), 1000)[:100]


def test_each_cycle_warms_up_to_a_lower_peak():
    found = rates(of.cosine_restarts(cycle_steps=3, cycle_mult=2, peak_decay=0.5, min_lr=0, warmup_steps=1), 11)
    assert found[:5] + found[9:] == pytest.approx([0.5, 1, 0.5, 0.25, 0.5, 0.125, 0.25])
    assert rates(of.cosine_restarts(warmup_steps=5)) == rates(of.cosine_annealing(warmup_steps=5))


def test_phases():
    parts = [
        of.phase(),
        of.phase("linear", steps=2, end_factor=0.5),
        of.phase(ratio=0.2),
        of.phase(steps=2, end_lr=0.1),
    ]
    assert rates(of.phases(parts, warmup_steps=1), 10) == pytest.approx([0.5, 1, 1, 1, 1, 0.75, 0.5, 0.5, 0.1, 0.1])


def test_tokens_are_rounded_up_to_steps():
    in_tokens = of.wsd(warmup_tokens=1001, decay_tokens=2e3, max_tokens=1e4, tokens_per_step=100)
    assert rates(in_tokens) == rates(of.wsd(warmup_steps=11, decay_steps=20))
    assert rates(of.multistep(milestone_tokens=[500], tokens_per_step=100)) == rates(of.multistep([5]))


def test_a_ratio_is_not_lost_to_rounding():
    assert rates(of.flat(warmup_ratio=0.29)) == rates(of.flat(warmup_steps=29))


@given(
    factory=st.sampled_from([of.cosine_annealing, of.linear, of.polynomial, of.inverse_sqrt, of.cosine_restarts]),
    warmup=st.integers(0, 40),
    steps=st.integers(1, 60),
    floor=st.floats(0, 1),
)
def test_rises_then_falls_between_floor_and_peak(factory, warmup, steps, floor):
    found = rates(factory(warmup_steps=warmup, min_lr=floor), steps)
    assert found[:warmup] == pytest.approx([(step + 1) / (warmup + 1) for step in range(min(warmup, steps))])
    assert found[warmup:] == sorted(found[warmup:], reverse=True)
    assert all(floor - 1e-15 <= rate <= 1 + 1e-15 for rate in found[warmup:])


@pytest.mark.parametrize(
    ("schedule", "rate"),
    [(of.cosine_restarts(10), 0.55), (of.inverse_sqrt(min_lr=0), 1 / math.sqrt(10**15 + 5)), (of.linear(), 0.5)],
)
def test_any_step_is_reached_without_those_before_it(schedule, rate):
    _, scheduler = of.build(of.sgd(lr=1.0, lr_scheduler=schedule), torch.nn.Linear(1, 1), 2 * 10**15)
    scheduler.load_state_dict({"last_epoch": 10**15 + 5})
    assert scheduler.get_last_lr()[0] == pytest.approx(rate)


@pytest.mark.parametrize(
    ("make", "field"),
    [
        (lambda: of.cosine_annealing(warmup_steps=10, constant_steps=90), "constant_steps"),
        (lambda: of.cosine_annealing(warmup_steps=10, warmup_ratio=0.1), "warmup_ratio"),
        (lambda: of.cosine_annealing(warmup_steps=2.5), "warmup_steps"),
        (lambda: of.cosine_annealing(min_lr=2), "min_lr"),
        (lambda: of.wsd(warmup_steps=50, decay_steps=60), "decay_steps"),
        (lambda: of.wsd(decay_shape="exp"), "decay_shape"),
        (lambda: of.linear(warmup_tokens=10), "warmup_tokens"),
        (lambda: of.cosine_restarts(5, warmup_steps=5), "cycle_steps"),
        (lambda: of.cosine_restarts(cycle_mult=2), "cycle_mult"),
        (lambda: of.multistep(), "milestones"),
        (lambda: of.multistep([20, 10]), "milestones"),
        (lambda: of.phases([of.phase(), of.phase()]), "phases"),
        (lambda: of.phases([of.phase("cosine")]), "end_lr"),
        (lambda: of.phases([of.phase(ratio=0.8), of.phase(ratio=0.8)]), "phases"),
    ],
)
def test_a_bad_schedule_names_its_field(make, field):
    with pytest.raises(of.OptimConfigError) as caught:
        rates(make())
    assert caught.value.field.rpartition(".")[2] == field

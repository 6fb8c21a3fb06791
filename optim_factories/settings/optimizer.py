"""Checked settings of one optimizer on the PyTorch path."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from optim_factories.settings.calls import Call, read_call
from optim_factories.settings.catalogue import OPTIMIZERS, OptimizerSpec
from optim_factories.settings.errors import Report
from optim_factories.settings.fields import FIELDS, check_fields

PREFIX = "optimizer_fn."
TE_STATE_DTYPES = ("master_weight_dtype", "exp_avg_dtype", "exp_avg_sq_dtype")
_BETAS = ("beta1", "beta2", "beta3")
_NEMO_TARGETS = {"nemo_adam": "adam", "nemo_te_adam": "te_adam"}
_KNOWN_CLASSES = {
    ("torch", "Adam"): "adam",
    ("torch", "AdamW"): "adamw",
    ("torch", "SGD"): "sgd",
    ("transformer_engine", "FusedAdam"): "te_adam",
}
_TORCH_ONLY = ("amsgrad", "maximize", "capturable", "eps_inside_sqrt", "dampening", "foreach", "compile")


@dataclass(frozen=True)
class OptimizerSettings:
    name: str
    options: Mapping[str, Any]
    foreign: Any = None
    """The `optimizer_fn` itself, when it is not one of ours."""

    @property
    def spec(self) -> OptimizerSpec | None:
        return OPTIMIZERS.get(self.name)

    @property
    def lr(self) -> float:
        return float(self.options["lr"])

    @property
    def weight_decay(self) -> float:
        return float(self.options.get("weight_decay", 0.0))

    @property
    def backend(self) -> str:
        return str(self.options.get("backend") or (self.spec.backends[0] if self.spec else "its own"))

    @property
    def decay(self) -> str:
        """Whether decay joins the gradient (L2) or acts on the weights directly (decoupled)."""
        for option in ("adam_w_mode", "decoupled_weight_decay"):
            if option in self.options:
                return "decoupled" if self.options[option] else "L2"
        if self.options.get("reg_inside_moment"):
            return "L2"
        return self.spec.decay if self.spec else "unknown"


def resolve_optimizer(optimizer_fn: Any, report: Report) -> OptimizerSettings:
    call = read_call(optimizer_fn)
    if call.ours and _NEMO_TARGETS.get(call.name, call.name) in OPTIMIZERS:
        return resolve_options(call.name, call.arguments, report)
    return _resolve_foreign(optimizer_fn, call, report)


def resolve_options(target: str, arguments: Mapping[str, Any], report: Report) -> OptimizerSettings:
    """Settings from the arguments of one of our optimizer targets."""
    name = _NEMO_TARGETS.get(target, target)
    # A config holds its betas in one spelling and leaves the other None, as an override.
    overriding = _BETAS if target in _NEMO_TARGETS else ("betas",)
    given = {key: value for key, value in arguments.items() if not (key in overriding and value is None)}
    options = check_fields(given, PREFIX, report)
    singles = {key: options.pop(key) for key in _BETAS if key in options}
    expected = sum(key in arguments for key in _BETAS)
    if "betas" in options and len(options["betas"]) != expected:
        report.error(PREFIX + "betas", options.pop("betas"), f"give {expected} numbers")
    elif "betas" not in options and singles:
        options["betas"] = tuple(singles.values())
    elif "betas" in options and target in _NEMO_TARGETS:
        options["betas"] = tuple(singles.get(key, beta) for key, beta in zip(_BETAS, options["betas"], strict=False))
    settings = OptimizerSettings(name, MappingProxyType(options))
    _check_combinations(settings, report)
    _check_backend(settings, report)
    return settings


def _resolve_foreign(optimizer_fn: Any, call: Call, report: Report) -> OptimizerSettings:
    name = _KNOWN_CLASSES.get((call.module.partition(".")[0], call.name), f"{call.module}.{call.name}")
    understood = ["lr", "weight_decay", *(FIELDS if name in OPTIMIZERS else ())]
    options = check_fields({k: v for k, v in call.arguments.items() if k in understood}, PREFIX, report)
    if not (callable(optimizer_fn) or hasattr(optimizer_fn, "__fn_or_cls__")):
        report.error("optimizer_fn", optimizer_fn, "use run.Partial(optimizer_class, lr=...), or pick a factory")
    elif "lr" not in call.arguments:
        report.error(PREFIX + "lr", None, "give the peak rate, as in run.Partial(optimizer_class, lr=1e-3)")
    return OptimizerSettings(name, MappingProxyType(options), foreign=optimizer_fn)


def _check_combinations(settings: OptimizerSettings, report: Report) -> None:
    options = settings.options
    if options.get("amsgrad") and settings.name not in ("adam", "adamw"):
        report.error(PREFIX + "amsgrad", True, f"{settings.name} has no AMSGrad; use adam or adamw")
    if (
        settings.name == "sgd"
        and options.get("nesterov")
        and (options.get("momentum") == 0 or options.get("dampening"))
    ):
        report.error(PREFIX + "nesterov", True, "Nesterov needs momentum above 0 and dampening=0")
    for other in ("fused", "compile"):
        if options.get("foreach") and options.get(other):
            report.error(PREFIX + "foreach", True, f"foreach and {other} are different kernels; set only one")
    if options.get("ns_steps", 0) >= 100:
        report.error(PREFIX + "ns_steps", options["ns_steps"], "use fewer than 100")


def _check_backend(settings: OptimizerSettings, report: Report) -> None:
    backend, options, offered = settings.backend, settings.options, OPTIMIZERS[settings.name].backends
    if backend not in offered:
        report.error(PREFIX + "backend", backend, f"{settings.name} runs on {', '.join(offered)}")
    elif backend == "torch":
        if options.get("scale_parameter") is False:
            remedy = "torch's Adafactor always scales by the parameter's size; use backend='transformers'"
            report.error(PREFIX + "scale_parameter", False, remedy)
    else:
        refused = [key for key in _TORCH_ONLY if options.get(key)] + ["fused"] * (options.get("fused") is False)
        for key in refused:
            if key != "amsgrad" or settings.name in ("adam", "adamw"):
                report.error(PREFIX + key, options[key], f"backend {backend!r} cannot honour it; use backend='torch'")

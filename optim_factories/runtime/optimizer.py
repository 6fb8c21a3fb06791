"""The torch.optim.Optimizer that runs any update."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_factories.core.calls import cached
from optim_factories.core.errors import refusal
from optim_factories.core.update import Update
from optim_factories.groups.roles import is_flattened
from optim_factories.runtime import checkpoint
from optim_factories.runtime.batch import Batch, Group, State, indices_by, pick, split_by
from optim_factories.runtime.executors.base import Executor
from optim_factories.runtime.executors.choice import Executors
from optim_factories.runtime.executors.torch_kernels import TorchKernels
from optim_factories.runtime.group_settings import ConfiguredOptimizer, as_list
from optim_factories.runtime.norms import clipping_factor, global_norm
from optim_factories.runtime.sharding import Sharding, locals_of, placed_like, sum_over_ranks
from optim_factories.runtime.state import HostState, MasterEdits, count_step

Work = list[tuple[Executor, Batch]]
_DTYPE, _DEVICE, _IS_SPARSE = map(attrgetter, ("dtype", "device", "is_sparse"))


class ManagedOptimizer(ConfiguredOptimizer):
    """Each step reads the groups, the state and the parameters afresh, so whoever changes them is heard.

    It never claims `_step_supports_amp_scaling`: the scaler unscales first, so hooks and clipping see true gradients.
    """

    update_class: ClassVar[type[Update]]
    splits_groups = True
    clips = True
    """False if its host clips for it, over more parameters than it holds."""

    def __init__(self, params: Iterable, defaults: Group, sharding: Sharding | None = None) -> None:
        self._start(sharding)
        Optimizer.__init__(self, params, defaults)
        self.state = defaultdict(HostState if self.update_class.on_host else dict)

    def _start(self, sharding: Sharding | None = None) -> None:
        self.sharding, self._master_edits = sharding or Sharding(), MasterEdits()
        self._executors = Executors(self._count_parameters)

    def __reduce_ex__(self, protocol: object) -> tuple:
        return _new, (self.update_class, type(self).__bases__[1:]), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        Optimizer.__setstate__(self, state)
        self._start()

    def _count_parameters(self) -> int:
        return sum(param.numel() for group in self.param_groups for param in group["params"])

    def add_param_group(self, param_group: Group) -> None:
        key, params = self.update_class.matrix_key, as_list(param_group["params"])
        if not key or key in param_group or not self.splits_groups:
            param_group["params"] = params
            return super().add_param_group(param_group)
        is_matrix = [(each[1] if isinstance(each, tuple) else each).ndim == 2 for each in params]
        for flag, chosen in sorted(indices_by(is_matrix).items(), reverse=True):
            names = {name: pick(param_group[name], chosen) for name in {"param_names"} & param_group.keys()}
            super().add_param_group(param_group | names | {"params": pick(params, chosen), key: flag})

    def _admit(self, group: Group) -> None:
        chosen = list(self._executors_of(group))
        for executor, update, param in chosen:
            executor.check(update, param, self.sharding.placement(param))
            if is_flattened(param) and (not update.elementwise or self.defaults["clip_grad"]):
                remedy = "FSDP1 flattens parameters, so norms and clip_grad would be wrong; use FSDP2"
                raise refusal("optim", update.name, remedy)
        if not self.update_class.matrix_key and {executor.description for executor, _, _ in chosen} == {_FUSED}:
            group["fused"] = True  # as in torch's groups
        if group.get("capturable") and chosen and not isinstance(group["lr"], Tensor):
            # A captured step reads a tensor anew at each replay, and would keep a number for good.
            group["lr"] = torch.tensor(group["lr"], dtype=torch.float32, device=chosen[0][2].device)

    def _executors_of(self, group: Group) -> Iterator[tuple[Executor, Update, Tensor]]:
        """For one parameter of each kind."""
        params = group["params"]
        odd = [(is_flattened(param), param.is_contiguous() or param.ndim == 4) for param in params]
        for update, indices in self._alike(group, params, odd):
            yield self._executors.choose(update, params[indices[0]]), update, params[indices[0]]

    def update_of(self, group: Group, param: Tensor) -> Update:
        update, key = self.update_class.from_group(group), self.update_class.matrix_key
        is_matrix = key is None or group.get(key, len(self.sharding.placement(param).shape) == 2)
        return update if is_matrix else update.for_the_rest()

    def _alike(self, group: Group, params: list[Tensor], *more: Iterable) -> Iterator[tuple[Update, Sequence[int]]]:
        parts = locals_of(params)
        keys = [map(_DTYPE, parts), map(_DEVICE, parts), map(type, parts), self.sharding.kinds(params), *more]
        if self.update_class.matrix_key and self.update_class.matrix_key not in group:
            keys.append(param.ndim == 2 for param in params)
        for indices in split_by(len(params), *keys):
            yield self.update_of(group, params[indices[0]]), indices

    def describe_kernel(self) -> str:
        key, kernels = self.update_class.matrix_key, set()
        for group in self.param_groups:
            for executor, update, _ in self._executors_of(group):
                share = "" if not key else " for the hidden matrices" if update.matrix_key else " for the rest"
                kernels.add(executor.description + share)
        return " and ".join(sorted(kernels)) or "no parameters"

    @torch._disable_dynamo
    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            self._check_capturable()
        is_first = not self.state
        work = [each for index, group in enumerate(self.param_groups) for each in self._prepare(index, group)]
        if work and not (is_first and self._only_makes_state(work)):
            scale = self._gradient_scale(work)
            for _, batch in work:
                self._master_edits.apply(batch)
                count_step(batch)
            _run_together(work, scale)
            for _, batch in work:
                self._master_edits.note(batch)
        return loss

    def _check_capturable(self) -> None:
        for group in (group for group in self.param_groups if group["params"]):
            reads_rate = all(executor.reads_tensor_rate for executor, _, _ in self._executors_of(group))
            counts = group.get("capturable") or not self.update_class.counts_steps
            if not (reads_rate and counts and getattr(group["lr"], "is_cuda", False)) or "final_weight_decay" in group:
                remedy = (
                    "a CUDA graph would keep this step's rate, decay and count for good; leave the step out of it, or"
                )
                raise refusal("optim", self.update_class.name, f"{remedy} use adamw with capturable=True and one decay")

    def _prepare(self, index: int, group: Group) -> Work:
        params = group["params"]
        grads: list[Any] = [param.grad for param in params]
        if set(map(type, grads)) != {Tensor}:
            params = [param for param, grad in zip(params, grads, strict=True) if grad is not None]
            grads = locals_of([placed_like(grad, param) for param in params if (grad := param.grad) is not None])
        weights, work = locals_of(params), []
        for update, indices in self._alike(group, params, map(_DTYPE, grads), map(_IS_SPARSE, grads)):
            executor = self._executors.choose(update, params[indices[0]], grads[indices[0]].is_sparse)
            if isinstance(update.lr, Tensor) and not (update.lr.is_cuda and executor.reads_tensor_rate):
                update = replace(update, lr=float(update.lr))
            own = pick(params, indices)
            states = list(map(self.state.__getitem__, own))
            batch = Batch(
                update, self.sharding, (index, indices[0]), own, states, pick(weights, indices), pick(grads, indices)
            )
            for alike in split_by(len(own), self.sharding.shapes(own) if executor.one_shape else ()):
                work += [(executor, each) for each in executor.prepare(batch.pick(alike))]
        return work

    @torch.no_grad()
    def make_missing_state(self) -> None:
        """For parameters that have had no gradient yet, where a checkpoint has to hold the same keys every time."""
        for index, group in enumerate(self.param_groups):
            grads = {param: param.grad for param in group["params"] if not self.state.get(param)}
            for param in grads:
                param.grad = torch.zeros_like(param)
            if grads:
                self._prepare(index, group | {"params": list(grads)})
            for param, grad in grads.items():
                param.grad = grad

    def _only_makes_state(self, work: Work) -> bool:
        """torch.distributed.checkpoint makes the state by a step with a rate and gradients of 0. torch's optimizers
        count that step, and so do their equals here. In others it would pass for a first gradient."""
        equals_torchs = self.update_class.from_group(self.defaults | {"backend": "torch"}).library_kernel()
        return not equals_torchs and not any(group["lr"] for group in self.param_groups) and not self._grad_norm(work)

    def _grad_norm(self, work: Work) -> Tensor:
        return global_norm([(executor.grad_squares(batch), batch.placement().cuts) for executor, batch in work])

    def _gradient_scale(self, work: Work) -> Tensor | None:
        clip, own_clip = self.defaults["clip_grad"], work[0][1].update.own_clip
        return clipping_factor(self._grad_norm(work), clip, own_clip) if self.clips and (clip or own_clip) else None

    def export_state(self, group: Group, param: Tensor, state: State | None = None) -> State:
        """As checkpoints hold it, whatever form the backend keeps it in."""
        state = self.state.get(param, {}) if state is None else state
        update = self.update_of(group, param) if self.defaults["backend"] != "torch" else None
        return self._executors.choose(update, param).export_state(update, param, state) if update else dict(state)

    def adopt_state(self, group: Group, param: Tensor, state: State) -> None:
        update = self.update_of(group, param)
        self.state[param] = self._executors.choose(update, param).adopt_state(update, param, state)

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for saved_group, group in zip(saved["param_groups"], self.param_groups, strict=True):
            for key, param in zip(saved_group["params"], group["params"], strict=True):
                if key in saved["state"]:
                    saved["state"][key] = self.export_state(group, param, saved["state"][key])
        return saved

    @torch._disable_dynamo
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the state and keeps the configured settings. A checkpoint that does not fit changes nothing."""
        for pre_hook in self._optimizer_load_state_dict_pre_hooks.values():
            state_dict = pre_hook(self, dict(state_dict)) or state_dict
        pairing = checkpoint.pair(state_dict, self.param_groups, self.regrouped)
        loaded = []
        with torch.no_grad():
            for group in self.param_groups:
                for param in group["params"]:
                    if saved := pairing.state_of(param):
                        update, placement = self.update_of(group, param), self.sharding.placement(param)
                        loaded.append((group, param, checkpoint.import_state(update, param, placement, saved)))
            self.state.clear()
            for each in loaded:
                self.adopt_state(*each)
        self._master_edits = MasterEdits()
        self._carry_settings(state_dict, pairing)
        for post_hook in self._optimizer_load_state_dict_post_hooks.values():
            post_hook(self)


_FUSED = TorchKernels("fused").description


def _run_together(work: Work, scale: Tensor | None) -> None:
    """Advances all batches to their next sums, so that one collective serves them all."""
    running = [
        (executor.step(batch, None if scale is None else scale.to(batch.device)), batch.placement().cuts)
        for executor, batch in work
    ]
    while running:
        waiting = [(steps, cuts, sums) for steps, cuts in running if (sums := next(steps, None)) is not None]
        sum_over_ranks([(partial, cuts) for _, cuts, sums in waiting for partial in sums])
        running = [(steps, cuts) for steps, cuts, _ in waiting]


@cached
def optimizer_class(update_class: type[Update], torch_classes: tuple[type, ...] = ()) -> type[ManagedOptimizer]:
    """Named after the update, as loggers show the name, and an instance of the torch class that it equals."""
    return type(update_class.__name__, (ManagedOptimizer, *torch_classes), {"update_class": update_class})


def _new(update_class: type[Update], torch_classes: tuple[type, ...]) -> ManagedOptimizer:
    return object.__new__(optimizer_class(update_class, torch_classes))

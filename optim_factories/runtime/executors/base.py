"""The two kinds of executor."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from optim_factories.core.errors import refusal
from optim_factories.core.update import MatrixPass, Pass, Step, Update
from optim_factories.runtime.batch import Batch, State, follow_writes
from optim_factories.runtime.matrices import run_matrix_pass
from optim_factories.runtime.norms import square_sums
from optim_factories.runtime.sharding import Placement, local
from optim_factories.runtime.state import by_step_number, fit_state


class Executor:
    description: str
    one_shape = False
    """Whether each batch has to be of one shape."""
    reads_tensor_rate = False

    def check(self, update: Update, param: Tensor, placement: Placement) -> None:
        """Raises OptimConfigError if it cannot update this parameter."""

    def prepare(self, batch: Batch) -> list[Batch]:
        """Batches with their state and step number. No weight is changed yet."""
        batches = by_step_number(batch, self._counts_on_device(batch))
        for each in batches:
            fit_state(each)
        return batches

    def _counts_on_device(self, batch: Batch) -> bool:
        return False

    def grad_squares(self, batch: Batch) -> Tensor:
        """The sum over this rank's parts."""
        return square_sums(batch.grads).sum()

    def step(self, batch: Batch, scale: Tensor | None) -> Iterator[list[Tensor]]:
        """Updates the batch, with its gradients times `scale`. What it yields is summed over the ranks in place."""
        raise NotImplementedError

    def export_state(self, update: Update, param: Tensor, state: State) -> State:
        return dict(state)

    def adopt_state(self, update: Update, param: Tensor, state: State) -> State:
        """From the form that `export_state` gives."""
        return state


class PassExecutor(Executor):
    """Runs the passes that the update yields."""

    def run(self, batch: Batch, request: Pass, scale: Tensor | None) -> list[Tensor]:
        """Returns the sums over this rank's parts."""
        raise NotImplementedError

    def _stack(self, batch: Batch, tensors: list[Tensor]) -> Tensor:
        return torch.stack(tensors)

    def _unstack(self, batch: Batch, stacked: Tensor, tensors: list[Tensor]) -> None:
        torch._foreach_copy_(tensors, stacked.unbind())

    def step(self, batch: Batch, scale: Tensor | None) -> Iterator[list[Tensor]]:
        placement = batch.placement()
        kept = {key: [state[key] for state in batch.states] for key in batch.update.statistics_for(placement.shape)}
        statistics = {key: self._stack(batch, tensors) for key, tensors in kept.items()}
        passes = batch.update.update(Step(batch.number, batch.dtype, batch.device, placement.shape, statistics))
        if not isinstance(passes, Iterator):
            raise refusal("optim", batch.update.name, "its `update` has to yield its passes, as in `yield Pass(...)`")
        sums: list[Tensor] | None = None
        while (request := _next_request(passes, sums)) is not None:
            if isinstance(request, MatrixPass):
                run_matrix_pass(batch, request, scale, self.run)
                sums = []
            elif (sums := self.run(batch, request, scale)) and placement.cuts:
                yield sums
        for key, tensors in kept.items():
            self._unstack(batch, statistics[key], tensors)


def _next_request(passes: Iterator, sums: list[Tensor] | None) -> Pass | MatrixPass | None:
    try:
        return passes.send(sums)  # type: ignore[attr-defined]
    except StopIteration:
        return None


class LibraryExecutor(Executor):
    """Lends tensors of the working dtype to a kernel that updates them in place. None of them is empty."""

    def apply(self, batch: Batch, scale: Tensor | None) -> None:
        raise NotImplementedError

    def step(self, batch: Batch, scale: Tensor | None) -> Iterator[list[Tensor]]:
        dtype, device = batch.dtype, batch.device
        staged = (dtype, device) != (batch.weights[0].dtype, batch.weights[0].device)
        for bucket in map(batch.pick, batch.buckets(bounded=staged or batch.grads[0].dtype != dtype)):
            weights, grads = bucket.weights, bucket.grads
            if (dtype, device) != (grads[0].dtype, grads[0].device):
                grads = [grad.to(device, dtype) for grad in grads]
            if bucket.masters:
                follow_writes(weights, bucket.masters)
                weights = bucket.masters
            elif staged:
                weights = [local(weight).detach().to(device, dtype) for weight in weights]
            self.apply(replace(bucket, weights=weights, grads=grads), scale)
            if staged:
                torch._foreach_copy_(bucket.weights, weights)
        return iter(())

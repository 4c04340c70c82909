"""Runs a library's training step through `forward_backward`, whose rules its author did not have in mind."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from covey import _core
from covey._libraries.losses import reduction_of
from covey._libraries.shares import Share
from covey._libraries.sharing import gather_values
from covey.torch._collated import without_rows
from covey.torch._optimizer import Optimizer
from covey.torch._pipeline import thread_state
from covey.torch._pipeline.batches import Batch
from torch import Tensor, nn

_COUPLED = (
    "the loss of two rows is not the mean of their own losses, as with a contrastive loss, so workers cannot compute "
    "it from their shares; pass per_worker_loss=True to let each worker use only its own rows, as under DDP"
)


class Step(Protocol):
    """A library's training step on one batch."""

    scale: float  # The factor on its loss, for gradient accumulation.

    @property
    def obstacle(self) -> str:
        """Why it must run on each worker's own share, as far as the runs so far have shown."""

    def run(self, batch: Any, rows: int, *, is_trial: bool) -> Tensor:
        """Returns the loss of some of the batch's rows. A trial must leave no trace."""

    def count(self, batch: Any, rows: int) -> float:
        """Returns what that loss is a mean over, for the case that its graph does not tell."""


def _shape_of(saved: Tensor) -> Tensor:
    return saved.detach() if saved.numel() == 1 else saved.new_empty(()).expand(saved.shape)


class Steps:
    def __init__(self, model: nn.Module, optimizer: Optimizer, *, per_worker_loss: bool) -> None:
        self._model, self._optimizer, self._per_worker_loss = model, optimizer, per_worker_loss
        self._group = optimizer._binding.group
        self._examined_at: int | None = None
        self._calls = itertools.count()
        self._is_sum: bool | None = None  # If no trial has shown it, the loss's graph decides.
        self._is_divisible = False
        self._proportions: list[float] | None = None
        self._has_told_of_terms = False

    def forward_backward(self, step: Step, share: Share, global_step: int) -> Tensor:
        """Collective. Adds the global batch's gradient to `.grad`, and returns its loss."""
        snapshots = self._optimizer._snapshots
        # A worker that has joined an elastic job has yet to learn what the others have found.
        if self._examined_at != (changes := snapshots.changes if snapshots else 0):
            self._examine(step, share)
            self._examined_at = changes
        if self._group.size == 1:
            return self._run(step, share)
        if observer := self._optimizer._binding.observer:
            observer.ignore_draws()
        # These libraries give all workers one seed, with which they would draw the same dropout masks.
        seed = hash((torch.initial_seed(), global_step, next(self._calls), self._group.rank))
        with thread_state.own_random_numbers(self._optimizer._binding.device, seed):
            return self._run(step, share)

    def _run(self, step: Step, share: Share) -> Tensor:
        passes = self._optimizer._passes

        def loss_of(batch: Any, rows: int) -> tuple[Tensor, float]:
            loss = step.run(batch, rows, is_trial=passes.is_rehearsing or not rows)
            reduction = reduction_of(loss)
            if reduction.is_sum if self._is_sum is None else self._is_sum:
                return loss * (step.scale * self._rows_in_a_step(share) / max(rows, 1)), rows
            self._compare_terms(reduction.divisors)
            return loss * step.scale, reduction.divisor_or(step.count(batch, rows)) if rows else 0

        if self._is_divisible and (share.rows or not passes.must_run_empty_shares()):
            own = share.batch if share.rows else without_rows(share.batch)
            return self._optimizer.forward_backward(lambda batch: loss_of(batch, Batch.of((batch,)).rows), own)
        if not (share.rows or passes.must_run_empty_shares()):
            step.run(share.batch, 0, is_trial=True)  # The step may make collective calls, or return more than its loss.
        return self._optimizer.forward_backward(lambda _: loss_of(share.batch, share.rows), torch.empty(share.rows))

    def gather(self, notes: list[Any]) -> list[Any]:
        """Returns what all workers have noted in their runs. Asynchronous workers must not wait for each other."""
        if not self._optimizer._binding.options.is_synchronous:
            return notes
        return [note for own in gather_values(self._group, notes) for note in own]

    def _rows_in_a_step(self, share: Share) -> int:
        return share.total if self._optimizer._binding.options.is_synchronous else share.rows

    def _compare_terms(self, divisors: list[float]) -> None:
        if len(divisors) < 2 or not divisors[0] or self._has_told_of_terms or self._group.size == 1:
            return
        proportions = [divisor / divisors[0] for divisor in divisors]
        self._proportions = self._proportions or proportions
        if not all(map(math.isclose, proportions, self._proportions)):
            self._has_told_of_terms = True
            _core.log(
                "the loss adds means over different things, such as tokens and rows; Covey weighs the workers by the "
                "first, so the others differ slightly from those of one process"
            )

    def _examine(self, step: Step, share: Share) -> None:
        obstacle, relation = "", "unknown"
        if self._per_worker_loss:
            obstacle = "per_worker_loss keeps each share on its worker"
        elif share.rows and (self._group.size > 1 or self._optimizer._snapshots):
            try:
                batch = Batch.of((share.batch,))
                if batch.rows != share.rows:
                    obstacle = "the batch's tensors do not have one row for each sample"
                elif not self._optimizer._passes.must_run_empty_shares():
                    relation = self._relate_rows(step, batch)
            except _core.Error as error:
                obstacle = str(error).partition(";")[0]
        findings = gather_values(self._group, [obstacle or step.obstacle, relation])
        relations = {relation for _, relation in findings}
        if "coupled" in relations:
            raise _core.Error(_COUPLED)
        self._is_sum = "sum" in relations if relations != {"unknown"} else None
        self._optimizer._passes.obstacle = next((obstacle for obstacle, _ in findings if obstacle), "")
        self._is_divisible = not self._optimizer._passes.obstacle

    def _relate_rows(self, step: Step, batch: Batch) -> str:
        """Compares the loss of two rows with their own losses. Returns "mean", "sum", "coupled" or "unknown"."""

        def on(first: int, end: int) -> tuple[float, float]:
            [rows] = batch.part(first, end).arguments()
            loss = step.run(rows, end - first, is_trial=True)
            return loss.item(), reduction_of(loss).divisor_or(step.count(rows, end - first))

        try:
            with self._on_trial():
                first, again = on(0, 1), on(0, 1)
                if batch.rows < 2 or first != again:
                    return "unknown"
                second, (both, _) = on(1, 2), on(0, 2)
        except (RuntimeError, ValueError, IndexError, KeyError, TypeError, AttributeError):
            return "unknown"  # Some models give no loss in evaluation mode, or none for a single row.
        if not (first[1] and second[1] and math.isfinite(both) and both):
            return "unknown"
        mean = (first[0] * first[1] + second[0] * second[1]) / (first[1] + second[1])
        tolerance = 0.05 * max(abs(first[0]), abs(second[0]), abs(both))  # It allows for bfloat16.
        if not abs(both - mean) > tolerance:
            return "mean"
        return "sum" if abs(both - first[0] - second[0]) <= tolerance else "coupled"

    @contextlib.contextmanager
    def _on_trial(self) -> Iterator[None]:
        modes = {module: module.training for module in self._model.modules()}
        buffers = {buffer: buffer.detach().clone() for buffer in self._model.buffers()}
        try:
            for module in modes:
                module.training = False
            # Evaluation mode turns activation checkpointing off, so the graph keeps only single numbers.
            shapes_only = torch.autograd.graph.saved_tensors_hooks(_shape_of, lambda kept: kept)
            with thread_state.own_random_numbers(self._optimizer._binding.device, 0), shapes_only:
                yield
        finally:
            for module, mode in modes.items():
                module.training = mode
            for buffer, values in buffers.items():
                buffer.data.copy_(values)
            torch.clear_autocast_cache()

"""A `Trainer`'s training step, through `forward_backward`."""

from __future__ import annotations

import collections
import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from covey._libraries.shares import Share
from covey.accelerate._state import alone
from covey.torch._collated import without_rows
from covey.transformers._base import Base
from covey.transformers._trl import TrlMetrics
from torch import Tensor, nn


class _Fetched(NamedTuple):
    share: Share
    items: float | None  # The global batch's tokens, if the loss is divided by their number.


class _Step:
    obstacle = ""

    def __init__(self, trainer: Passes, model: nn.Module, items: float | None, all_items: Any) -> None:
        """`items` are those of this global batch, and `all_items` those of all that the step accumulates."""
        self._trainer, self._model, self._items, self._all_items = trainer, model, items, all_items
        self.metrics = TrlMetrics(trainer)
        is_scaled = trainer.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = (trainer.model_accepts_loss_kwargs and items is not None) or bool(trainer.compute_loss_func)
        self.scale = 1.0 if is_scaled else 1 / trainer.current_gradient_accumulation_steps

    def run(self, batch: Any, rows: int, *, is_trial: bool) -> Tensor:
        trainer, divisor, count = self._trainer, None, self.count(batch, rows)
        if self._items is not None:
            # The loss is then a mean over these rows' tokens, times the global batch's part of the step.
            divisor = torch.tensor(float(self._all_items) * count / max(self._items, 1), dtype=torch.float64)
        with trainer.compute_loss_context_manager():
            loss: Tensor = trainer.compute_loss(self._model, copy.copy(batch), num_items_in_batch=divisor)
        self.metrics.take(0 if is_trial else count)
        return loss

    def count(self, batch: Any, rows: int) -> float:
        trainer = self._trainer
        return rows if self._items is None else float(trainer._get_num_items_in_batch([batch], trainer.args.device))


class Passes(Base):
    """It comes after the user's subclass, whose own `training_step` reaches it through `super()`."""

    _covey_items: float | None

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        self.optimizer.train()
        assert self.accelerator.share
        share = self.accelerator.share._replace(batch=self._prepare_inputs(inputs))
        step = _Step(self, model, None if num_items_in_batch is None else self._covey_items, num_items_in_batch)
        with alone(), step.metrics.set_aside():
            loss = self._covey_steps.forward_backward(step, share, self.state.global_step)
        step.metrics.merge(self._covey_steps)
        return loss.to(self.args.device, torch.float32)


class Batches(Base):
    """It keeps track of each batch's share, since a `Trainer` fetches all batches of a step at once."""

    _covey_fetched: collections.deque[_Fetched]

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        shares: list[Share] = []
        optimizer = self._covey_optimizer

        def noted() -> Iterator[Any]:
            for batch in epoch_iterator:
                assert self._covey_loader.share
                shares.append(self._covey_loader.share)
                if optimizer._snapshots:
                    optimizer._snapshots.keep_first_batch()
                yield batch

        with alone():
            batches, all_items = super().get_batch_samples(noted(), num_batches, device)
            counts: list[Any] = [None] * len(batches)
            if all_items is not None:
                pairs = zip(batches, shares, strict=True)
                counts = [int(self._get_num_items_in_batch([one], device)) if share.rows else 0 for one, share in pairs]
        if all_items is not None:
            if optimizer._binding.options.is_synchronous:
                counts = self._covey_group.all_reduce(torch.tensor(counts)).tolist()
            all_items = torch.tensor(sum(counts), device=device)
        self._covey_fetched = collections.deque(map(_Fetched, shares, counts))
        return batches, all_items

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.accelerator.share, self._covey_items = self._covey_fetched.popleft()
        self._covey_optimizer.log(fraction_done=(self.state.global_step + 1) / max(self.state.max_steps, 1))
        return super().training_step(*args, **kwargs)

    def _without_spare_row(self, inputs: Any) -> Any:
        share = self.accelerator.share
        return without_rows(inputs) if share and not share.rows else inputs

    def floating_point_ops(self, inputs: Any) -> Any:
        return super().floating_point_ops(self._without_spare_row(inputs))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(self._without_spare_row(inputs))

    # The step clips, and only then knows the norm. Reading `.grad` here would send whole gradients.
    def _clip_grad_norm(self, model: nn.Module) -> None:
        return None

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> None:
        return None

    def _maybe_log_save_evaluate(self, tr_loss: Tensor, grad_norm: Any, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(tr_loss, self._covey_optimizer.gradient_norm, *args, **kwargs)

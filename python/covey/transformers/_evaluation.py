"""The workers take turns with an evaluation's batches, and all then see every result, as one process would."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.state import GradientState
from accelerate.utils import send_to_device

from covey._libraries.sharing import gather_values
from covey.accelerate._state import alone
from covey.torch import Optimizer
from covey.transformers._base import Base
from covey.transformers._trl import TrlMetrics


class _Rounds:
    """A loader that has the results of one batch for each worker computed before it yields the first of them."""

    end_of_dataloader, remainder = False, -1

    def __init__(self, source: Any, workers: int, compute: Callable[[list[Any]], list[Any]]) -> None:
        self._source, self._workers, self._compute = source, workers, compute
        self.dataset = getattr(source, "dataset", None)
        self.result: Any = None  # That of the batch which it has yielded last.

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[Any]:
        state = GradientState()
        items = ((batch, state.end_of_dataloader, state.remainder) for batch in self._source)
        while batches := list(itertools.islice(items, self._workers)):
            results = self._compute([batch for batch, _, _ in batches])
            state._add_dataloader(self)  # The source has run ahead, so Accelerate must not ask it where the loop is.
            try:
                for (batch, self.end_of_dataloader, self.remainder), self.result in zip(batches, results, strict=True):
                    yield batch
            finally:
                state._remove_dataloader(self)


class Evaluation(Base):
    preprocess_logits_for_metrics: Any
    _covey_rounds: _Rounds | None = None

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        **kwargs: Any,
    ) -> Any:
        group, preprocess = self._covey_group, self.preprocess_logits_for_metrics
        only_loss = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        optimizer = getattr(self.optimizer, "optimizer", None)
        has_split_layers = isinstance(optimizer, Optimizer) and optimizer._passes.must_run_empty_shares()

        def predict(batch: Any) -> Any:
            metrics = TrlMetrics(self)
            with metrics.set_aside():
                loss, logits, labels = super(Evaluation, self).prediction_step(
                    self.model, batch, only_loss, ignore_keys=ignore_keys
                )
                metrics.take(1)
            # The logits are large, and this usually makes them small before they travel.
            logits = preprocess(logits, labels) if preprocess and logits is not None else logits
            return (loss, logits, labels), metrics.noted()

        def compute(batches: list[Any]) -> list[Any]:
            has_own = group.rank < len(batches)
            result = predict(batches[group.rank if has_own else 0]) if has_own or has_split_layers else None
            return gather_values(group, result if has_own else None)[: len(batches)]

        self._covey_rounds, self.preprocess_logits_for_metrics = _Rounds(dataloader, group.size, compute), None
        try:
            with alone():
                return super().evaluation_loop(self._covey_rounds, description, only_loss, ignore_keys, **kwargs)
        finally:
            self._covey_rounds, self.preprocess_logits_for_metrics = None, preprocess

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._covey_rounds is None:
            return super().prediction_step(*args, **kwargs)
        result, notes = self._covey_rounds.result
        TrlMetrics(self).add(notes)
        return send_to_device(result, self.args.device)

"""TRL's trainers note metrics inside `compute_loss`, which Covey runs on parts of a batch and on any worker."""

import collections
import contextlib
from collections.abc import Iterator
from typing import Any

from covey._libraries.steps import Steps


def has_metrics(trainer: Any) -> bool:
    return isinstance(getattr(trainer, "_metrics", None), dict) and {"train", "eval"} <= trainer._metrics.keys()


class TrlMetrics:
    """The metrics of one batch. For other trainers it does nothing."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer if has_metrics(trainer) else None
        self._notes: list[tuple[float, dict[str, float], int]] = []

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """In this block, the trainer notes its metrics and counts its tokens from nothing."""
        attributes = vars(self._trainer) if self._trainer else {}
        before = {name: attributes[name] for name in ("_metrics", "_total_train_tokens") if name in attributes}
        if self._trainer:
            self._clear()
        try:
            yield
        finally:
            attributes.update(before)

    def _clear(self) -> None:
        assert self._trainer
        self._trainer._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
        self._trainer._total_train_tokens = 0

    def take(self, weight: float) -> None:
        """Takes what the last run of `compute_loss` has noted."""
        if not self._trainer:
            return
        noted = self._trainer._metrics["train" if self._trainer.model.training else "eval"]
        if weight:
            means = {name: sum(values) / len(values) for name, values in noted.items()}
            self._notes.append((weight, means, self._trainer._total_train_tokens))
        self._clear()

    def merge(self, steps: Steps) -> None:
        """Collective. Gives the trainer the metrics of the global batch."""
        if self._trainer:
            self.add(steps.gather(self._notes))

    def noted(self) -> list[Any]:
        return self._notes

    def add(self, notes: list[Any]) -> None:
        trainer = self._trainer
        if not trainer:
            return
        metrics = trainer._metrics["train" if trainer.model.training else "eval"]
        trainer._total_train_tokens += sum(tokens for _, _, tokens in notes)
        for name in dict.fromkeys(name for _, means, _ in notes for name in means):
            pairs = [(weight, means[name]) for weight, means, _ in notes if name in means]
            metrics[name].append(sum(weight * mean for weight, mean in pairs) / sum(weight for weight, _ in pairs))
        if "num_tokens" in metrics:
            metrics["num_tokens"] = [trainer._total_train_tokens]

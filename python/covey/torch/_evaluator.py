import os
from collections.abc import Callable
from pathlib import Path

from covey import _core
from covey.torch._checkpoint import load
from torch import nn


def evaluate(
    folder: str | os.PathLike[str],
    model: nn.Module,
    score: Callable[[], float],
    export: str | os.PathLike[str],
    *,
    patience: float = 3600,
) -> dict[int, float]:
    """For an evaluator task: loads each checkpoint that the chief saves in `folder`, and exports the best.

    If saves come faster than `score` runs, it skips to the newest. It returns the scores by step once the workers have
    ended; outside a cluster's job, that is after `patience` seconds with no new checkpoint.

    Args:
        score: Evaluates `model`, which has the checkpoint's weights by then. Higher is better.
        export: Where the best checkpoint goes.
    """
    follower, scores = _core.Follower(Path(folder)), {}
    while checkpoint := follower.next(patience):
        copy, step = checkpoint
        load(copy, model)
        scores[step] = float(score())
        follower.export_if_best(scores[step], Path(export))
    return scores

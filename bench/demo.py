"""What lossy compression costs in test accuracy, on the job that `./dev demo` trains."""

import os
import re
import statistics
import tempfile
from collections.abc import Iterator

from timing import HERE, Row, text_of

JOB = HERE.parent / "examples" / "fashion_mnist.toml"
POWERSGD = "train.compression=powersgd"
# The demo's planner may choose exact exchanges for the largest layers. Under allreduce, PowerSGD compresses those too.
COMPRESSED = {"PowerSGD": [POWERSGD], "PowerSGD under allreduce": [POWERSGD, "train.strategy=allreduce"]}


def final_accuracy(seed: int, *settings: str) -> float:
    """Trains on two workers. The job itself fails if their weights come to differ."""
    overrides = (f"data.folder={os.environ['FASHION_MNIST']}", f"train.seed={seed}", *settings)
    with tempfile.TemporaryDirectory() as out:
        output = text_of(["covey", "train", str(JOB), "-n", "2", "--out", out, *(f"--set={o}" for o in overrides)])
    (first_loss, _), *_, (last_loss, accuracy) = re.findall(r"test loss (\S+)  accuracy (\S+)%", output)
    assert float(last_loss) < float(first_loss), f"the loss did not fall:\n{output}"
    return float(accuracy)


def powersgd_accuracy(runs: int) -> Iterator[Row]:
    """Each run has a seed of its own, which all sides share."""
    exact: list[float] = []
    lossy: dict[str, list[float]] = {name: [] for name in COMPRESSED}
    for seed in range(runs):
        exact.append(final_accuracy(seed))
        for name, settings in COMPRESSED.items():
            lossy[name].append(final_accuracy(seed, *settings))
            title = f"the demo's test accuracy with seed {seed}, {name} against exact"
            yield Row(title, "%", lossy[name][-1:], exact[-1:], decimals=2)
    for name, accuracies in lossy.items():
        points = statistics.mean(accuracies) - statistics.mean(exact)
        title = f"the demo's test accuracy over all seeds, {name} against exact ({points:+.2f} points on average)"
        yield Row(title, "%", accuracies, exact, decimals=2)

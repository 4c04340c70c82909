"""Trains on Fashion-MNIST with AdamW, cosine decay and a global batch of 128, and prints the outcome as one JSON line.

learn.py MODEL EPOCHS STRATEGY [NAME=VALUE]...      under on-hosts; MODEL is mlp, or small for 784-512-256-10
"""

import json
import os
import sys
import time
from pathlib import Path

import covey.torch
from workloads import mlp

import torch
from torch import nn

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fashion_mnist_data

STEPS_PER_POINT = 20


def small() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10)
    )


def read(part: str) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, fashion_mnist_data.read(Path(os.environ["FASHION_MNIST"]), part, None)))


@torch.no_grad()
def evaluate(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> tuple[float, float]:
    loss, accuracy = covey.Mean(), covey.Mean()
    for rows in covey.torch.Loader(range(len(labels)), 2000):
        scores = model(images[rows])
        loss.add(nn.functional.cross_entropy(scores, labels[rows], reduction="none"))
        accuracy.add(scores.argmax(1) == labels[rows])
    return loss.compute(), 100 * accuracy.compute()


def main(name: str, epochs: str, strategy: str, *settings: str) -> None:
    torch.set_num_threads(1)
    seed = int.from_bytes(os.urandom(2)) if "SEED" not in os.environ else int(os.environ["SEED"])
    torch.manual_seed(seed := covey.init().broadcast(seed))
    images, labels = read("train")
    model = mlp() if name == "mlp" else small()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    given: dict[str, str] = dict(setting.split("=") for setting in settings)
    covey.torch.distribute(model, optimizer, strategy, **given)  # type: ignore[arg-type]
    loader = covey.torch.Loader(range(len(labels)), 128, shuffle=True, seed=seed)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, int(epochs) * len(loader))
    losses, curve = [], []
    start = time.perf_counter()
    for _ in loader.epochs(int(epochs)):
        for rows in loader:
            loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.item())
            if len(losses) % STEPS_PER_POINT == 0:
                curve.append([time.perf_counter() - start, sum(losses[-STEPS_PER_POINT:]) / STEPS_PER_POINT])
    seconds = time.perf_counter() - start
    mean_curve = covey.init().all_reduce(torch.tensor(curve), "mean").tolist()
    train_loss, accuracy = evaluate(model, images, labels)[0], evaluate(model, *read("t10k"))[1]
    if covey.init().rank == 0:
        print(json.dumps({"seconds": seconds, "loss": train_loss, "accuracy": accuracy, "curve": mean_curve}))


if __name__ == "__main__":
    main(*sys.argv[1:])

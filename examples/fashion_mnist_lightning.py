"""Trains a classifier with Lightning: covey run -n 2 -- python fashion_mnist_lightning.py FOLDER"""

import covey.lightning
import fashion_mnist_data as data
import lightning
from torch.utils.data import DataLoader, TensorDataset

import torch
from torch import Tensor, nn


class Classifier(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("accuracy", (self.layers(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


options = data.arguments(__doc__)
train, test = (
    TensorDataset(*map(torch.from_numpy, data.read(options.folder, part, options.samples)))
    for part in ("train", "t10k")
)
strategy = covey.lightning.CoveyStrategy()  # This is new.
trainer = lightning.Trainer(strategy=strategy, max_epochs=options.epochs, default_root_dir="runs")
trainer.fit(Classifier(), DataLoader(train, 64, shuffle=True), DataLoader(test, 500))
trainer.print(f"accuracy {trainer.callback_metrics['accuracy']:.4f}")

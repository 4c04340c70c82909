"""Trains a classifier with Accelerate: covey run -n 2 -- python fashion_mnist_accelerate.py FOLDER"""

import fashion_mnist_data as data
from covey.accelerate import Accelerator  # This replaces Accelerate's own.
from torch.utils.data import DataLoader, TensorDataset

import torch
from torch import nn

options = data.arguments(__doc__)
accelerator = Accelerator()
train, test = (
    TensorDataset(*map(torch.from_numpy, data.read(options.folder, part, options.samples)))
    for part in ("train", "t10k")
)
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
model, optimizer, training, testing = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters(), lr=2e-3), DataLoader(train, 64, shuffle=True), DataLoader(test, 500)
)

for epoch in range(options.epochs):
    for images, labels in training:
        accelerator.backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        hits = [accelerator.gather_for_metrics(model(images).argmax(1) == labels) for images, labels in testing]
    accelerator.print(f"epoch {epoch + 1}: accuracy {torch.cat(hits).float().mean():.4f}")

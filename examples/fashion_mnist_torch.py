"""Trains a PyTorch classifier on Fashion-MNIST: covey run -n 2 -- python fashion_mnist_torch.py FOLDER"""

import covey.torch
import fashion_mnist_data as data
from torch.utils.data import TensorDataset

import torch
from torch import nn

options = data.arguments(__doc__)
group = covey.init()
train, test = (
    TensorDataset(*map(torch.from_numpy, data.read(options.folder, part, options.samples)))
    for part in ("train", "t10k")
)
loader = covey.torch.Loader(train, batch_size=128, shuffle=True)

model = nn.Sequential(nn.Flatten(), nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
model, optimizer = covey.torch.distribute(model, torch.optim.AdamW(model.parameters(), lr=2e-3))
schedule = optimizer.track(torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(loader)))
covey.torch.resume("runs/fashion_mnist_torch", model, optimizer, loader)
covey.torch.save_on_sigterm("runs/fashion_mnist_torch", model, optimizer, loader)

for epoch in loader.epochs(options.epochs):
    for images, labels in loader:
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    covey.torch.save("runs/fashion_mnist_torch", model, optimizer, loader)

    accuracy = covey.Mean()
    with torch.no_grad():
        for images, labels in covey.torch.Loader(test, batch_size=1000):
            accuracy.add(model(images).argmax(1) == labels)
    result = accuracy.compute()
    if group.rank == 0:
        print(f"epoch {epoch + 1}: accuracy {result:.4f}")

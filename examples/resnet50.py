"""Trains ResNet-50 with synchronised batch norm: covey run -n 2 -- python resnet50.py FOLDER

FOLDER holds train/CLASS/IMAGE and val/CLASS/IMAGE.
"""

import argparse
import random
from pathlib import Path

import covey.torch
import numpy as np
from PIL import Image, ImageOps
from transformers import ResNetConfig, ResNetForImageClassification

import torch


class ImageFolder(torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    def __init__(self, folder: Path, classes: list[str], side: int, *, augment: bool) -> None:
        self.side, self.augment = side, augment
        self.files = [
            (path, label)
            for label, name in enumerate(classes)
            for path in sorted((folder / name).glob("*"))
            if path.suffix.lower() in (".jpg", ".jpeg", ".png")
        ]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        path, label = self.files[index]
        border, centre = (
            (random.uniform(0, 0.25), (random.random(), random.random())) if self.augment else (0.06, (0.5, 0.5))
        )
        image = ImageOps.fit(Image.open(path).convert("RGB"), (self.side, self.side), bleed=border, centering=centre)
        if self.augment and random.random() < 0.5:
            image = ImageOps.mirror(image)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 64 - 2, label


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=90)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--side", type=int, default=224)
    options = parser.parse_args()

    group = covey.init()
    classes = sorted(path.name for path in (options.folder / "train").iterdir() if path.is_dir())
    train = ImageFolder(options.folder / "train", classes, options.side, augment=True)
    test = ImageFolder(options.folder / "val", classes, options.side, augment=False)
    loader = covey.torch.Loader(train, options.batch_size, shuffle=True, drop_last=True, num_workers=1)

    model = ResNetForImageClassification(ResNetConfig(num_labels=len(classes))).to(memory_format=torch.channels_last)
    sgd = torch.optim.SGD(model.parameters(), 0.1 * options.batch_size / 256, momentum=0.9, weight_decay=1e-4)
    model, optimizer = covey.torch.distribute(model, sgd, sync_batch_norm=True)
    schedule = optimizer.track(torch.optim.lr_scheduler.StepLR(optimizer, 30))
    covey.torch.resume("runs/resnet50", model, optimizer, loader)

    for epoch in loader.epochs(options.epochs):
        model.train()
        for images, labels in loader:
            torch.nn.functional.cross_entropy(model(images).logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        covey.torch.save("runs/resnet50", model, optimizer, loader)

        model.eval()
        accuracy = covey.Mean()
        with torch.no_grad():
            for images, labels in covey.torch.Loader(test, options.batch_size, num_workers=1):
                accuracy.add(model(images).logits.argmax(1) == labels)
        result = accuracy.compute()
        if group.rank == 0:
            print(f"epoch {epoch + 1}: accuracy {result:.4f} on {accuracy.count:.0f} images")


if __name__ == "__main__":
    main()

"""Reads Fashion-MNIST (Zalando Research, MIT licence). `./dev data` prints a folder that holds it."""

import argparse
import gzip
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds the four IDX files")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--samples", type=int, help="use only so many of each file")
    return parser.parse_args()


def read(folder: Path, part: str, samples: int | None) -> tuple[NDArray[Any], NDArray[Any]]:
    """`part` is "train" or "t10k"."""
    images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)[:samples]
    return pixels.astype(np.float32) / 255, np.frombuffer(labels, np.uint8, offset=8)[:samples].astype(np.int64)

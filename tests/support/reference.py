"""Beside its part of the job, each rank trains a *reference*: the same model on the whole batch, in plain PyTorch."""

import copy
import os

import covey.torch

import torch
from torch import nn

group = covey.init()
RANK, SIZE = group.rank, group.size
DEVICE = os.environ["TEST_DEVICES"].split(",")[RANK] if "TEST_DEVICES" in os.environ else "cpu"


def net():
    """With a layer wide enough to write its gradient straight into the arena."""
    return nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 600), nn.ReLU(inplace=True), nn.Linear(600, 3))


def sgd(parameters):
    return torch.optim.SGD(parameters, 0.02, momentum=0.9, weight_decay=0.1)


def batch(seed, rows=11):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 6, generator=generator).double(), torch.randint(3, (rows,), generator=generator)


def own(*tensors):
    return [tensor.tensor_split(SIZE)[RANK].to(DEVICE) for tensor in tensors]


def loss(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def assert_like(actual, expected, tolerance=1e-9):
    """Close to the reference, and the same bits as on rank 0."""
    actual, expected = (dict(side.state_dict()) for side in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)
    for name, tensor in actual.items():
        assert torch.equal(tensor, group.broadcast(tensor.clone(memory_format=torch.contiguous_format))), name


class Pair:
    """In float64, where a mistake cannot hide behind rounding."""

    def __init__(self, make_model=net, make_optimizer=sgd, dtype=torch.float64, **options):
        torch.manual_seed(0)
        self.expected = make_model().to(dtype)
        self.theirs = make_optimizer(self.expected.parameters())
        model = copy.deepcopy(self.expected).to(DEVICE)
        for parameter in model.parameters():
            parameter.data += RANK  # Rank 0's weights must win.
        self.model, self.optimizer = covey.torch.distribute(model, make_optimizer(model.parameters()), **options)

    def backward(self, x, y, loss=loss):
        share = own(x, y)
        self.optimizer.set_samples(len(share[0]))
        loss(self.model, *share).backward()
        loss(self.expected, x, y).backward()

    def step(self):
        for optimizer in (self.optimizer, self.theirs):
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps, loss=loss):
        for index in range(steps):
            self.backward(*batch(index), loss)
            self.step()
        return self

    def check(self, tolerance=1e-9):
        assert_like(self.model, self.expected, tolerance)

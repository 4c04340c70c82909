"""The PyTorch adapter tells the core when autocast or torch.compile takes a layer's passes away from it."""

import covey.torch
import pytest
from covey import _core
from torch.utils.checkpoint import checkpoint

import torch
from torch import nn

ROWS = torch.ones(2, 200)


@pytest.fixture
def notes(monkeypatch):
    made = set()
    for name in ("note_autocast", "note_compiled"):
        monkeypatch.setattr(_core.Engine, name, lambda _, name=name: made.add(name))
    return made


def make():
    return nn.Sequential(nn.Linear(200, 200), nn.Tanh(), nn.Linear(200, 1))


def distribute(model):
    return covey.torch.distribute(model, torch.optim.SGD(model.parameters()))[1]


def train(forward, optimizer):
    for _ in range(2):
        forward(ROWS).float().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_autocast_counts_only_in_passes_that_train(notes):
    optimizer = distribute(model := make())
    train(model, optimizer)
    with torch.autocast("cpu"), torch.no_grad():
        model(ROWS)
    assert not notes
    train(torch.autocast("cpu")(model.forward), optimizer)
    assert notes == {"note_autocast"}


@pytest.mark.parametrize("how", ["before distribute", "after distribute", "in place", "a function", "recomputed"])
def test_compilation_counts_only_in_passes_that_train_and_keeps_one_graph(how, notes):
    torch.compiler.reset()
    graphs = []
    options = {"fullgraph": True, "backend": lambda graph, _: graphs.append(graph) or graph}

    class Model(nn.Sequential):
        def forward(self, rows):  # compile() in place skips PyTorch's own forward().
            hidden = checkpoint(self[0], rows, use_reentrant=False) if how == "recomputed" else self[0](rows)
            return self[2](self[1](hidden))

    model = Model(*make())
    compiled = torch.compile(model, **options) if how == "before distribute" else model
    optimizer = distribute(compiled)
    train(model, optimizer)
    if how == "in place":
        model.compile(**options)
    elif how != "before distribute":
        compiled = torch.compile(model if how == "after distribute" else lambda rows: model(rows), **options)
    with torch.no_grad():
        compiled(ROWS)
    train(model.forward, optimizer)
    assert not notes
    train(compiled, optimizer)
    assert (notes, len(graphs)) == ({"note_compiled"}, 2)  # One graph for evaluation, and one for training.

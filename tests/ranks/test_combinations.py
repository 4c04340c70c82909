"""Runs the cells of docs/combinations.md that TEST_CELLS names, each as ROW:COLUMN."""

import copy
import gc
import os
import re
import sys
from collections import OrderedDict
from functools import partial

import covey.torch
import pytest
from jobs import ROOT
from reference import RANK, SIZE, Pair, assert_like, batch, group, loss, sgd
from torch._dynamo.exc import TorchDynamoException

import torch
from torch import nn

sys.path.append(str(ROOT / "tools"))
from combinations import options_of, outcome_of

STEPS, BATCH = 6, 32  # The planner chooses after the third step.
X = batch(0, STEPS * BATCH)[0].float()
Y = X[:, :3].argmax(1)
# The last of these is about the reference's optimizer.
NOT_NOTES = (
    "plan for 2 workers",
    "pipeline for 2 workers",
    "the job has no servers",
    "have not been through covey.torch.distribute",
)


def net(has_batch_norm):
    """Covey runs fc2 itself, for its size. No layout names fc3, and PowerSGD can compress it."""
    layers = OrderedDict(fc1=nn.Linear(6, 192), tanh1=nn.Tanh(), fc2=nn.Linear(192, 192), tanh2=nn.Tanh())
    layers |= {"fc3": nn.Linear(192, 48, bias=False), "norm": nn.BatchNorm1d(48) if has_batch_norm else nn.Identity()}
    return nn.Sequential(layers | {"tanh3": nn.Tanh(), "fc4": nn.Linear(48, 3)})


class Cell:
    def __init__(self, row, column):
        self.row, self.column, self.options = row, column, options_of(row, column)
        if row in ("local-sgd", "federated"):
            self.options["local_steps"] = 2
        self.graphs = []

    def distribute(self):
        make_optimizer = torch.optim.Adadelta if self.column == "unfused" else sgd
        self.pair = Pair(partial(net, self.row == "batch-norm"), make_optimizer, torch.float32, **self.options)
        self.first_loss = loss(copy.deepcopy(self.pair.expected), X, Y)

    def train(self):
        pair, model = self.pair, self.pair.model
        if self.column == "compile":
            torch.compiler.reset()
            model = torch.compile(model, backend=lambda graph, _: self.graphs.append(graph) or graph)
        loader = covey.torch.Loader(range(len(X)), BATCH)
        for rows, whole in zip(loader, torch.arange(len(X)).split(BATCH), strict=True):
            if self.row == "pipeline":
                pair.optimizer.forward_backward(partial(self.loss, model), rows)
            else:
                self.loss(model, rows).backward()
            self.backward_in_one_process(whole)
            for clipped in (pair.model, pair.expected) if self.column == "clip" else ():
                nn.utils.clip_grad_norm_(clipped.parameters(), 0.5)
            pair.step()
        pair.optimizer.join()

    def loss(self, model, rows):
        with torch.autocast("cpu", enabled=self.column == "autocast"):
            return loss(model, X[rows], Y[rows])

    def backward_in_one_process(self, rows):
        model = self.pair.expected
        if "combine" not in self.options:
            self.loss(model, rows).backward()
            return
        shares = self.options.get("shares", [1] * SIZE)
        parts = rows.split([BATCH * share // sum(shares) for share in shares])
        gradients = [torch.autograd.grad(self.loss(model, part), model.parameters()) for part in parts]
        for parameter, *of_workers in zip(model.parameters(), *gradients, strict=True):
            parameter.grad = torch.stack(of_workers).amax(0)

    def check_weights(self):
        model, expected = self.pair.model, self.pair.expected
        assert_like(model, model)
        # With synchronised batch norm no worker's gradient is that of its own rows, so their maximum has no reference.
        if not self.pair.optimizer._binding.options.is_synchronous or (self.row, self.column) == ("batch-norm", "max"):
            self.check_that_the_loss_fell()
        elif "compression" in self.options:
            self.check_that_the_loss_fell()
            assert (model.fc3.weight - expected.fc3.weight).abs().max() > 1e-6, "nothing was compressed"
        else:
            self.pair.check(5e-4 if self.column == "autocast" else 2e-6)

    def check_that_the_loss_fell(self):
        assert loss(copy.deepcopy(self.pair.model), X, Y) < self.first_loss

    def check_features(self, notes):
        """Each feature is really in use, unless a note says that it is not."""
        optimizer, binding = self.pair.optimizer, self.pair.optimizer._binding
        assert binding.engine.is_on_gpu() == (self.column == "gpu")
        assert (binding.recovery is not None) == (self.column == "min" and self.row != "federated")
        assert bool(self.graphs) == (self.column == "compile")
        overlaps = "overlap_forward" in self.options and "overlap_forward is off" not in notes
        assert binding.engine.overlaps_forward() == overlaps
        if self.row == "pipeline":
            assert ("stage 1" in str(optimizer.plan())) == ("the job gets no pipeline" not in notes)
        if self.options["strategy"] not in ("auto", "allreduce", "hybrid"):
            return
        choices = {layer.layer: layer.choice for layer in optimizer.plan().layers}
        if "in place of sufficient factors" in notes:
            assert "factors" not in str(optimizer.plan())
        else:
            assert self.options.get("layout", {}).items() <= choices.items()
        assert (choices["fc3"] == "powersgd") == (self.options.get("compression") == "powersgd")


@pytest.mark.parametrize("name", os.environ["TEST_CELLS"].split())
def test_a_cell(name, capfd):
    gc.collect()  # An earlier cell's optimizer would share the GPU with this one's.
    gc.freeze()  # So that the next collection is quick.
    cell, outcome = Cell(*name.split(":")), outcome_of(*name.split(":"))
    if outcome.refusal and cell.column != "compile":
        with pytest.raises(covey.Error, match=f"^{re.escape(outcome.refusal)}$"):
            cell.distribute()
        return
    cell.distribute()
    if outcome.refusal:  # Compilation shows only once the loop runs, and Dynamo wraps the errors that it meets.
        with pytest.raises((covey.Error, TorchDynamoException), match=re.escape(outcome.refusal)):
            cell.train()
        return
    cell.train()
    group.barrier()
    lines = [line for line in capfd.readouterr().err.splitlines() if line.startswith("covey: ")]
    logged = [line.removeprefix("covey: ") for line in lines if not any(words in line for words in NOT_NOTES)]
    cell.check_weights()
    cell.check_features("\n".join(outcome.notes))
    assert sorted(logged) == sorted(outcome.notes if RANK == 0 else [])

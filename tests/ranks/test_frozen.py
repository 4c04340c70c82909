"""Models that are largely frozen: how they move into the arena, and checkpoints of what trains."""

import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import covey.torch
import numpy as np
import pytest
from reference import RANK, SIZE, Pair, assert_like, batch, group, loss, net
from safetensors.torch import load_file

import torch
from torch import nn


@pytest.fixture
def folder():
    """It is rank 0's, and all ranks can read it."""
    path = Path(tempfile.gettempdir(), f"covey-frozen-{group.broadcast(os.getpid())}")
    yield path
    group.barrier()
    if RANK == 0:
        shutil.rmtree(path, ignore_errors=True)


def adapted():
    model = net()
    model[:3].requires_grad_(False)
    return model


def adam(parameters):
    return torch.optim.Adam(parameters, 0.01)


def saved_names(folder, pair):
    covey.torch.save(folder, pair.model, pair.optimizer, only_trained=True)
    group.barrier()
    return set(load_file(folder / "model.safetensors"))


def test_other_holders_of_the_old_values_keep_them():
    array, tensor = np.ones((64, 512), np.float32), torch.ones(64, 512)
    model = nn.ParameterList([torch.from_numpy(array), tensor, *(torch.ones(64, 512) for _ in range(3))])
    model[0].requires_grad = False
    view, exported = model[2].detach()[1:], model[3].detach().numpy()
    covey.torch.distribute(model, adam(model.parameters()))
    assert all((values == 1).all() for values in (array, tensor, view, exported, *model))


def test_a_refused_call_leaves_the_weights_as_they_were():
    model = adapted()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    with pytest.raises(covey.Error, match="staleness"):
        covey.torch.distribute(model, adam(model.parameters()), staleness=2)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    model[0].bias = nn.Parameter(model[2].bias.data[:256])
    with pytest.raises(covey.Error, match="same memory"):
        covey.torch.distribute(model, adam(model.parameters()))


def test_a_checkpoint_of_what_trains_resumes_over_the_same_base(folder):
    pair = Pair(adapted, adam).train(4)
    assert saved_names(folder, pair) == {"4.weight", "4.bias"}
    manifest = json.loads((folder / "manifest.json").read_text())
    assert (manifest["version"], set(manifest["base"])) == (2, {"0.weight", "0.bias", "2.weight", "2.bias"})
    resumed = Pair(adapted, adam)
    assert covey.torch.resume(folder, resumed.model, resumed.optimizer)
    resumed.expected, resumed.theirs = pair.expected, pair.theirs
    resumed.train(2).check()

    group.barrier()
    covey.torch.save(folder, pair.model, pair.optimizer)
    assert RANK > 0 or json.loads((folder / "manifest.json").read_text())["version"] == 1


def test_another_base_is_refused_before_anything_changes(folder):
    saved_names(folder, Pair(adapted, adam).train(1))
    other = Pair(adapted, adam)
    for model in (other.model, other.expected):
        model[2].weight.data[5, 5] += 1e-9
    with pytest.raises(covey.Error, match=r"holds only what trains.* 2\.weight differs"):
        covey.torch.load(folder, other.model, other.optimizer)
    other.check(0)


def test_frozen_weights_that_have_changed_are_saved(folder):
    """As a teacher's are, or those of a layer that trained for a while."""
    pair = Pair(adapted, adam)
    for model in (pair.model, pair.expected):
        model[0].weight.data *= 0.5
        model[2].bias.requires_grad_(True)
    pair.train(2).model[2].bias.requires_grad_(False)
    for _ in range(2):  # They are also saved after a resume, when they have not changed in this process's training.
        assert saved_names(folder, pair) == {"0.weight", "2.bias", "4.weight", "4.bias"}
        expected, pair = pair.expected, Pair(adapted, adam)
        covey.torch.load(folder, pair.model, pair.optimizer)
        assert_like(pair.model, expected)
        pair.expected = expected


def test_a_tied_frozen_weight_is_left_out_under_all_its_names(folder):
    def tied():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), nn.Linear(6, 3, bias=False))
        model[1].weight = model[0].weight.requires_grad_(False)
        return model

    assert saved_names(folder, Pair(tied, adam).train(1)) == {"0.bias", "1.bias", "2.weight"}


@pytest.mark.parametrize("strategy", ["parameter-server", "local-sgd", "federated"])
def test_with_servers(strategy, folder):
    pair = Pair(adapted, adam, strategy=strategy).train(3)
    pair.optimizer.join()
    assert saved_names(folder, pair) == {"4.weight", "4.bias"}
    resumed = Pair(adapted, adam, strategy=strategy)
    covey.torch.load(folder, resumed.model, resumed.optimizer)
    assert_like(resumed.model, pair.model)


# With a rest after every second step, none of these depends on timing.
SERVED = [
    {"strategy": "parameter-server"},
    {"strategy": "parameter-server", "staleness": 1, "group_size": SIZE},
    {"strategy": "parameter-server", "backup_workers": 0, "staleness": None, "group_size": SIZE},
    {"strategy": "downpour", "group_size": SIZE},
    {"strategy": "distributed-hogwild", "group_size": SIZE},
    {"strategy": "local-sgd", "local_steps": 2, "fragments": 2},
    {"strategy": "federated", "local_steps": 1, "outer_momentum": 0.5},
]


def train_served(pair, between=lambda step: None):
    for step in range(8):
        between(step)
        loss(pair.model, *batch(10 * step + RANK)).backward()
        pair.step()
        if step % 2:
            pair.optimizer.join()
    return pair.model


@pytest.mark.parametrize(
    ("options", "make_optimizer"),
    [*((one, adam) for one in SERVED), *((one, torch.optim.Adadelta) for one in SERVED[-2:])],
)
def test_servers_take_up_a_layer_that_is_unfrozen_later(options, make_optimizer):
    """A layer that is frozen only after distribute() is on the servers from the start."""
    late, early = Pair(net, make_optimizer, **options), Pair(adapted, make_optimizer, **options)
    late.model[:3].requires_grad_(False)
    for pair in (late, early):
        train_served(pair, lambda step, pair=pair: pair.model[2].requires_grad_(step >= 3))
    assert_like(early.model, late.model)
    assert torch.equal(early.model[0].weight, early.expected[0].weight)
    assert not torch.equal(early.model[2].weight, early.expected[2].weight)


@pytest.mark.parametrize(("step", "trains"), [(3, True), (3, False), (4, True)])
def test_federated_clients_hand_in_their_edits_of_a_frozen_layer(step, trains):
    late, early = (Pair(model, adam, strategy="federated", local_steps=2) for model in (net, adapted))
    late.model[:3].requires_grad_(False)

    def edit(model, now):
        if now == step:
            model[2].requires_grad_(trains).weight.data.mul_(0.5 + RANK)

    assert_like(*(train_served(pair, partial(edit, pair.model)) for pair in (early, late)))


def test_a_save_keeps_the_servers_state_of_a_layer_that_has_not_trained_since_a_load(folder):
    first, second = (Pair(model, adam, strategy="downpour", group_size=SIZE) for model in (net, adapted))
    second.model.requires_grad_()
    train_served(first)
    covey.torch.save(folder / "first", first.model, first.optimizer)
    covey.torch.load(folder / "first", second.model, second.optimizer)
    covey.torch.save(folder / "second", second.model, second.optimizer)
    group.barrier()
    torch.testing.assert_close(*(load_file(folder / name / "optimizer.safetensors") for name in ("second", "first")))


@pytest.mark.parametrize("strategy", ["distributed-hogwild", "local-sgd", "federated"])
@pytest.mark.parametrize("change", ["unfreeze", "edit"])
def test_a_frozen_layer_that_one_worker_changes_ends_alike_on_all(strategy, change):
    pair = Pair(adapted, adam, strategy=strategy)

    def change_it(step):
        if RANK == SIZE - 1 and step == 3:
            pair.model[2].requires_grad_() if change == "unfreeze" else pair.model[2].weight.data.mul_(0.5)

    assert_like(train_served(pair, change_it), pair.model)
    assert not torch.equal(pair.model[2].weight, pair.expected[2].weight)
    assert (pair.model[2].weight - pair.expected[2].weight).norm() < pair.expected[2].weight.norm()


@pytest.mark.parametrize("options", SERVED, ids=str)
def test_a_checkpoint_from_servers_leaves_the_base_out_and_resumes(options, folder):
    first, second = (Pair(adapted, lambda weights: torch.optim.SGD(weights, 0.1), **options) for _ in "12")
    train_served(first)
    assert saved_names(folder, first) == {"4.weight", "4.bias"}
    assert (folder / "optimizer.safetensors").stat().st_size < first.model[2].weight.nbytes / 10
    covey.torch.load(folder, second.model, second.optimizer)
    guesses_anew = options["strategy"] == "downpour"  # A worker's look ahead is no part of a checkpoint.
    assert_like(train_served(second), train_served(first), 1e-3 if guesses_anew else 1e-9)

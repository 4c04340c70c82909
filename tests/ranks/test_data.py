"""The loader, metrics and checkpoints."""

import covey.torch
import pytest
from covey.torch import Loader, gather
from reference import RANK, SIZE, Pair, assert_like, batch, group, loss, net
from safetensors.torch import load_file
from torch.utils.data import IterableDataset, TensorDataset, WeightedRandomSampler, get_worker_info

import torch
from torch import nn, optim


def global_batches(loader):
    return [gather(rows).tolist() for rows in loader]


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_three_epochs_are_new_orders_that_do_not_depend_on_the_workers(options):
    loader = Loader(range(23), 7, True, seed=4, **options)
    alone = Loader(range(23), 7, True, seed=4, group=group.subgroup([RANK]))
    next(iter(loader))  # A peek costs nothing.
    epochs = [global_batches(loader) for _ in loader.epochs(3)]
    assert epochs == [[rows.tolist() for rows in alone] for _ in range(3)]
    orders = {tuple(index for rows in epoch for index in rows) for epoch in epochs}
    assert [sorted(order) for order in orders] == [list(range(23))] * 3
    assert len(loader) == 4


def test_a_second_loop_within_an_epoch_repeats_it_and_does_not_count():
    loader = Loader(range(9), 4, True)
    for epoch in loader.epochs(3):
        next(iter(loader))
        assert global_batches(loader) == global_batches(loader)
        assert loader.epoch == epoch + 1


def test_five_samples_are_five_on_any_number_of_workers():
    samples = [{"value": torch.tensor([value]), "name": str(value)} for value in (1.0, 2.0, 3.0, 4.0, 10.0)]
    each, means = covey.Mean(), covey.Mean()
    for rows in Loader(samples, 4):
        assert len(rows["name"]) == len(rows["value"])
        each.add(rows["value"])
        means.add(rows["value"].mean(), len(rows["value"]))
    assert (each.compute(), each.count, means.compute(), means.count) == (4, 5, 4, 5)


def test_collate_functions_samplers_and_shares():
    squares = Loader(range(9), 4, collate_fn=lambda rows: torch.tensor(rows) ** 2, drop_last=True)
    assert global_batches(squares) == [[0, 1, 4, 9], [16, 25, 36, 49]]
    torch.manual_seed(RANK)
    [drawn] = global_batches(Loader(range(20), 20, sampler=WeightedRandomSampler([1] * 20, 20, replacement=False)))
    assert sorted(drawn) == list(range(20))
    [rows] = Loader(range(SIZE + 2), SIZE + 2, shares=[3] + [1] * (SIZE - 1))
    assert len(rows) == (3 if RANK == 0 else 1)


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.items[worker.id :: worker.num_workers] if worker else self.items)


@pytest.mark.parametrize("processes", [0, 2])
def test_one_stream_is_divided(processes):
    batches = global_batches(Loader(Stream(range(13)), 4, num_workers=processes))
    assert list(map(len, batches)) == [4, 4, 4, 1]
    assert sorted(index for rows in batches for index in rows) == list(range(13))


@pytest.mark.parametrize("fewer", [5, 0])
def test_own_streams_of_unequal_length_train_on_their_real_samples(fewer):
    def batches_of(rank):
        return [batch(10 * rank + index, 2) for index in range(6 if rank == 0 else fewer)]

    pair = Pair()
    for x, y in Loader(Stream([row for rows in batches_of(RANK) for row in zip(*rows, strict=True)]), 2 * SIZE):
        present = [rows for rank in range(SIZE) for rows in batches_of(rank)[pair.optimizer.steps :][:1]]
        loss(pair.model, x, y).backward()
        loss(pair.expected, *map(torch.cat, zip(*present, strict=True))).backward()
        pair.step()
    assert pair.optimizer.steps == 6
    pair.check()


def test_the_loader_s_rows_weigh_accumulated_passes_across_an_evaluation():
    pair = Pair()
    x, y = batch(0, 22)
    for index, rows in enumerate(Loader(TensorDataset(x, y), 7)):
        list(Loader(range(3), 1))
        loss(pair.model, *rows).backward()
        loss(pair.expected, x.split(7)[index], y.split(7)[index]).backward()
        if index % 2:
            pair.step()
    pair.check()


def train(workers, folder, make_optimizer, *, seed=0, stop_after=None):
    """24 samples in batches of 6, from wherever the folder's checkpoint stands."""
    torch.manual_seed(seed)
    model = nn.Sequential(net(), nn.BatchNorm1d(3)).double()
    _, optimizer = covey.torch.distribute(
        model, make_optimizer(model.parameters()), sync_batch_norm=True, group=workers
    )
    loader = Loader(TensorDataset(*batch(0, 24), torch.arange(24)), 6, True, seed=seed, group=workers)
    schedule = optimizer.track(optim.lr_scheduler.MultiStepLR(optimizer, [1, 5]))
    covey.torch.resume(folder, model, optimizer, loader)
    uses = torch.zeros(24)
    for _ in loader.epochs(2):
        for x, y, indices in loader:
            loss(model, x, y).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            uses[indices] += 1
            if optimizer.steps == stop_after:
                covey.torch.save(folder, model, optimizer, loader)
                return model, workers.all_reduce(uses)
    return model, workers.all_reduce(uses)


@pytest.mark.parametrize("make_optimizer", [optim.Adam, optim.NAdam])
def test_saved_mid_epoch_on_two_workers_and_resumed_on_others(folder, make_optimizer):
    alone, two = group.subgroup([RANK]), group.split(RANK < 2)
    unbroken, _ = train(alone, folder / "none", make_optimizer)
    saved, before = train(two, folder, make_optimizer, stop_after=2) if RANK < 2 else (None, torch.zeros(24))
    group.broadcast(before)
    for workers in (alone, group):
        model, after = train(workers, folder, make_optimizer, seed=9)
        assert (before + after).tolist() == [2] * 24
        assert_like(model, unbroken, 1e-7)

    plain = nn.Sequential(net(), nn.BatchNorm1d(3)).double()
    covey.torch.load(folder, plain)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict((saved or plain).state_dict()))
    with pytest.raises(covey.Error, match="but here it is RMSprop"):
        train(group, folder, optim.RMSprop)

"""The strategies that use servers, against plain PyTorch."""

import copy

import covey.torch
import pytest
from reference import RANK, SIZE, Pair, assert_like, batch, group, loss, net, own, sgd

import torch
from torch import nn

synchronous = pytest.mark.parametrize("strategy", ["reduction-server", "parameter-server"])
ASYNCHRONOUS = [
    {"strategy": "parameter-server", "staleness": 1},
    {"strategy": "parameter-server", "backup_workers": 1},
    {"strategy": "downpour", "n_fetch": 2},
    {"strategy": "hogwild"},
    {"strategy": "distributed-hogwild"},
    {"strategy": "local-sgd", "local_steps": 4},
    {"strategy": "federated", "local_steps": 4, "outer_momentum": 0.5},
]


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


@synchronous
@pytest.mark.parametrize("make_optimizer", [sgd, adam, torch.optim.Adadelta])
def test_it_matches_one_process(strategy, make_optimizer):
    pair = Pair(make_optimizer=make_optimizer, strategy=strategy).train(4)
    pair.check()
    ours, theirs = (optimizer.state_dict()["state"] for optimizer in (pair.optimizer, pair.theirs))
    torch.testing.assert_close(ours, theirs, atol=1e-9, rtol=0, check_dtype=False)
    group.barrier()


@synchronous
@pytest.mark.parametrize("clip_norm", [None, 0.05])
def test_clipping_comes_after_the_mean(strategy, clip_norm):
    pair = Pair(strategy=strategy, clip_norm=clip_norm)
    for index in range(4):
        pair.backward(*batch(index))
        nn.utils.clip_grad_norm_(pair.expected.parameters(), 0.05)
        if not clip_norm and (index % 2 == 0 or RANK == 1):
            nn.utils.clip_grad_norm_(pair.model.parameters(), 0.05)
        pair.step()
    pair.check()


@synchronous
def test_gradients_that_left_early_may_turn_out_wrong(strategy):
    pair = Pair(strategy=strategy).train(2)
    pair.optimizer.set_samples(3)
    (loss(pair.model, *batch(0)) * (torch.nan if RANK == 1 else 1)).backward()
    pair.optimizer.step()
    assert not pair.optimizer.applied
    pair.optimizer.zero_grad()
    for rows in ([11, 5], [1], [11], [4, 1, 7], [11]):
        for index, count in enumerate(rows):
            pair.backward(*batch(index, count))
        pair.step()
    pair.check()


@synchronous
def test_weights_may_be_edited_and_layers_left_unused(strategy):
    pair = Pair(lambda: nn.ModuleList([net(), nn.Linear(6, 3), nn.Linear(6, 3)]), strategy=strategy)
    for index in range(4):
        pair.backward(*batch(index), lambda model, x, y, index=index: loss(model[index % 2], x, y))
        pair.step()
        for parameter in (*pair.model[0].parameters(), *pair.expected[0].parameters()):
            parameter.data.clamp_(-0.05, 0.05)
    pair.check()


@synchronous
def test_a_worker_may_run_out_of_batches(strategy):
    pair = Pair(strategy=strategy).train(2)
    for index in range(2):
        loss(pair.expected, *batch(index)).backward()
        pair.theirs.step()
        pair.theirs.zero_grad()
        if RANK == 1:
            loss(pair.model, *batch(index)).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
    pair.optimizer.join()
    pair.check()


@synchronous
@pytest.mark.parametrize("make_optimizer", [adam, lambda parameters: torch.optim.Adagrad(parameters, 0.1, eps=1e-3)])
def test_an_embeddings_rows_travel_alone_and_match(strategy, make_optimizer):
    pair = Pair(
        lambda: nn.Sequential(nn.Embedding(9000, 5), nn.Flatten(), nn.Linear(30, 3)), make_optimizer, strategy=strategy
    )
    pair.train(4, lambda model, x, y: loss(model, (x.abs() * 3000).long() % 9000, y)).check()


def test_the_servers_state_is_in_the_checkpoint(folder):
    first = Pair(make_optimizer=adam, strategy="parameter-server").train(3)
    covey.torch.save(folder, first.model, first.optimizer)
    for strategy in ("parameter-server", "allreduce"):
        second = Pair(make_optimizer=adam, strategy=strategy)
        covey.torch.load(folder, second.model, second.optimizer)
        second.expected, second.theirs = copy.deepcopy((first.expected, first.theirs))
        second.train(2).check()


@pytest.mark.parametrize(
    "options",
    [
        {"strategy": "local-sgd", "local_steps": 2, "fragments": 1, "overlap_steps": 0},
        {"strategy": "downpour", "group_size": SIZE},
    ],
)
def test_an_outer_optimizers_state_is_in_the_checkpoint(options, folder):
    def train(pair):
        for index in range(2):
            loss(pair.model, *own(*batch(index))).backward()
            pair.step()
            pair.optimizer.param_groups[0]["lr"] /= 2
            if options["strategy"] == "downpour":
                pair.optimizer.join()
        pair.optimizer.join()
        return pair

    first, second = (Pair(make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), **options) for _ in "12")
    covey.torch.save(folder, train(first).model, first.optimizer)
    covey.torch.load(folder, second.model, second.optimizer)
    assert_like(train(second).model, train(first).model)


def test_a_group_steps_as_one_process_does():
    pair = Pair(strategy="parameter-server", staleness=None, group_size=SIZE, clip_norm=0.5)
    for index in range(3):
        pair.backward(*batch(index))
        nn.utils.clip_grad_norm_(pair.expected.parameters(), 0.5)
        pair.step()
    pair.check()
    pair.optimizer.join()


def test_hogwild_workers_that_take_turns_are_one_process():
    pair = Pair(make_optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1), strategy="hogwild")
    for index in range(2 * SIZE):
        for model, optimizer in [(pair.expected, pair.theirs), (pair.model, pair.optimizer)][
            : 1 + (index % SIZE == RANK)
        ]:
            loss(model, *batch(index)).backward()
            if index % 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        group.barrier()
    pair.optimizer.join()
    pair.check()


def test_local_sgd_is_diloco():
    pair = Pair(
        make_optimizer=adam,
        strategy="local-sgd",
        local_steps=3,
        fragments=1,
        overlap_steps=0,
        outer_lr=0.7,
        outer_momentum=0.9,
    )
    agreed = copy.deepcopy(pair.expected)
    outer = torch.optim.SGD(agreed.parameters(), 0.7, momentum=0.9, nesterov=True)
    for index in range(9):
        for model in (pair.model, pair.expected):
            loss(model, *batch(10 * index + RANK)).backward()
        pair.step()
        if index % 3 == 2:
            for old, new in zip(agreed.parameters(), pair.expected.parameters(), strict=True):
                old.grad = group.all_reduce((old - new).detach(), "mean")
            outer.step()
            pair.expected.load_state_dict(agreed.state_dict())
    pair.optimizer.join()
    pair.check()


@pytest.mark.parametrize("options", ASYNCHRONOUS, ids=str)
def test_an_unchanged_loop_learns_and_ends_with_one_model(options, folder):
    torch.manual_seed(0)
    x = torch.randn(600, 6)
    y = x[:, :3].argmax(1)
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 3))
    start = copy.deepcopy(model.state_dict())
    nn.init.constant_(model[3].weight, torch.nan)
    model, optimizer = covey.torch.distribute(model, torch.optim.Adam(model.parameters(), 0.005), **options)
    model.load_state_dict(start)
    loader = covey.torch.Loader(torch.utils.data.TensorDataset(x, y), 30, shuffle=True)
    for _ in loader.epochs(8):
        for inputs, labels in loader:
            loss(model, inputs, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        covey.torch.save(folder, model, optimizer, loader)
    assert (model.eval()(x).argmax(1) == y).float().mean() > 0.85
    for tensor in (*model.parameters(), model[1].running_mean):
        assert torch.equal(tensor, group.broadcast(tensor.detach().clone()))
    covey.torch.load(folder, model, optimizer, loader)
    assert (loader.epoch, optimizer.steps) == (8, 160)


def test_federated_clients_use_all_of_their_own_data():
    pair = Pair(strategy="federated", local_steps=2, client_fraction=0.5)
    loader = covey.torch.Loader(torch.utils.data.TensorDataset(*batch(RANK, 10 + 7 * RANK)), 4)
    seen = 0
    for _ in loader.epochs(2):
        for x, y in loader:
            loss(pair.model, x, y).backward()
            pair.step()
            seen += len(y)
    assert seen == 2 * (10 + 7 * RANK)
    assert_like(pair.model, pair.model)


def test_what_the_servers_cannot_do_is_refused():
    with pytest.raises(covey.Error, match="must be SGD, Adam"):
        Pair(make_optimizer=torch.optim.Adadelta, strategy="downpour")
    with pytest.raises(TypeError, match="no argument 'stalenes'"):
        Pair(stalenes=1)
    pair = Pair(strategy="downpour").train(1)
    pair.model[0].bias.data += 1
    with pytest.raises(covey.Error, match=r"0\.bias was changed outside step"):
        pair.train(1)
    pair.optimizer.join()

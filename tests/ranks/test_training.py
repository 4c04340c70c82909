import copy
import io
import math
from functools import partial

import covey.torch
import pytest
from reference import RANK, SIZE, Pair, assert_like, batch, group, loss, net, own, sgd
from torch.utils._python_dispatch import TorchDispatchMode

import torch
from torch import nn, optim

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=torch.tensor(0.02, dtype=torch.float64), momentum=0.9, nesterov=True),
    "adam": partial(optim.Adam, amsgrad=True, weight_decay=0.1),
    "adamw": partial(optim.AdamW, betas=(0.8, 0.9), fused=True),
    "adagrad": partial(optim.Adagrad, lr_decay=0.1, initial_accumulator_value=0.3),
    "rmsprop": partial(optim.RMSprop, lr=1e-4, momentum=0.5, centered=True),
    "one that is not fused": optim.NAdam,
}
if torch.__version__ >= "2.6":
    OPTIMIZERS["adam, decoupled"] = partial(optim.Adam, weight_decay=0.1, decoupled_weight_decay=True, maximize=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_and_their_state_match(name):
    pair = Pair(make_optimizer=OPTIMIZERS[name]).train(6)
    pair.check()
    assert isinstance(pair.optimizer, type(pair.theirs))
    assert list(pair.model.state_dict()) == list(pair.expected.state_dict())
    if RANK == SIZE - 1:
        state, expected = pair.optimizer.state_dict(), pair.theirs.state_dict()
        assert state["param_groups"] == expected["param_groups"]
        torch.testing.assert_close(state["state"], expected["state"], check_dtype=False)

    fresh = Pair(make_optimizer=OPTIMIZERS[name])
    fresh.model.load_state_dict(pair.expected.state_dict())
    fresh.optimizer.load_state_dict(copy.deepcopy(pair.theirs.state_dict()))
    fresh.expected, fresh.theirs = pair.expected, pair.theirs
    fresh.train(2).check()


def test_an_optimizer_that_has_state_groups_and_a_scheduler_already():
    sides = []
    for distributed in (True, False):
        torch.manual_seed(0)
        model = net().double()
        optimizer = optim.Adam([{"params": model[0].parameters(), "lr": 0.01}, {"params": model[2].parameters()}])
        schedule = optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        for index in range(7):
            if index == 2 and distributed:
                covey.torch.distribute(model, optimizer)
            if index == 4:
                optimizer.add_param_group({"params": model[4].parameters()})
            model.zero_grad()
            rows = batch(index, 6 * SIZE)
            loss(model, *(own(*rows) if distributed and index >= 2 else rows)).backward()
            optimizer.step()
            if index < 4:
                schedule.step()
        sides.append(model)
    assert_like(*sides)


def test_an_optimizer_that_calls_a_closure():
    pair = Pair(make_optimizer=partial(optim.LBFGS, lr=0.1, max_iter=3, line_search_fn="strong_wolfe"))
    for model, optimizer, rows in (
        (pair.model, pair.optimizer, own(*batch(0, 6 * SIZE))),
        (pair.expected, pair.theirs, batch(0, 6 * SIZE)),
    ):

        def closure(model=model, optimizer=optimizer, rows=rows):
            optimizer.zero_grad()
            (value := loss(model, *rows)).backward()
            return value

        optimizer.step(closure)
    pair.check(1e-7)


def test_one_sample_against_seven_and_empty_shares():
    pair = Pair()
    x, y = batch(0, 8)
    rows = [slice(0, 1), slice(1, 8), slice(0, 0)][min(RANK, 2)]
    loss(pair.model, x[rows], y[rows]).backward()
    pair.optimizer.set_samples(len(x[rows]))
    loss(pair.expected, x, y).backward()
    pair.step()
    pair.check()


@pytest.mark.parametrize("fewer", [5, 0])
@pytest.mark.parametrize("make_optimizer", [sgd, optim.NAdam])
def test_ranks_with_fewer_batches_join(fewer, make_optimizer):
    pair = Pair(make_optimizer=make_optimizer)
    for index in range(6):
        x, y = batch(index, 2 * SIZE)
        loss(pair.expected, *((x, y) if index < fewer else (x[:2], y[:2]))).backward()
        pair.theirs.step()
        pair.theirs.zero_grad()
        if index < fewer or RANK == 0:
            loss(pair.model, *own(x, y)).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
    pair.optimizer.join()
    pair.check()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.heads = nn.Linear(6, 9), nn.ModuleList(nn.Linear(9, 3) for _ in range(3))

    def loss(self, head, x, y):
        return nn.functional.cross_entropy(self.heads[head](self.trunk(x).tanh()), y)


def clip_by_hand(model):
    norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    assert norm > 0.1


def change_data(model):
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.clamp_(-0.01, 0.01)
            parameter.grad.data = parameter.grad.data * 2
            parameter.grad /= 3
            parameter.grad = parameter.grad.sign() * parameter.grad.square()


@pytest.mark.parametrize("between", [lambda _: None, clip_by_hand, change_data])
def test_each_rank_uses_its_own_head_and_the_idle_one_stays(between):
    pair = Pair(Heads)
    idle = pair.model.heads[2].weight.clone()
    for index in range(4):
        pair.model.loss((RANK + index) % 2, *batch(RANK)).backward()
        sum(pair.expected.loss((rank + index) % 2, *batch(rank)) for rank in range(SIZE)).div(SIZE).backward()
        between(pair.model)
        between(pair.expected)
        pair.step()
    pair.check()
    assert torch.equal(pair.model.heads[2].weight, idle)


def test_one_rank_alone_logs_the_global_gradient_and_one_without_a_batch_is_clipped_too():
    pair = Pair()
    pair.backward(*batch(0))
    if RANK == 1:
        torch.testing.assert_close(pair.model[2].weight.grad, pair.expected[2].weight.grad, check_stride=False)
    pair.step()
    for model in [pair.expected, pair.model][: 2 if RANK == 1 else 1]:
        loss(model, *batch(1)).backward()
        clip_by_hand(model)
    pair.step()
    pair.check()


@pytest.mark.parametrize("make_optimizer", [optim.SGD, type("Plain", (optim.SGD,), {})])
@pytest.mark.parametrize("by_hand", [False, True])
def test_clipping_comes_after_the_mean(by_hand, make_optimizer):
    model = nn.ParameterList([torch.zeros(1)])
    _, optimizer = covey.torch.distribute(
        model, make_optimizer(model.parameters(), 1), clip_norm=None if by_hand else 0.5
    )
    (model[0] * (-8 if RANK % 2 else 10)).sum().backward()
    if by_hand:
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    assert model[0].item() == pytest.approx(-0.5, abs=1e-5)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_several_passes_through_different_layers_add_up(set_to_none):
    pair = Pair(Heads)
    for step, passes in enumerate((2, 3, 1)):
        for index in range(passes):
            arguments = (
                *batch(10 * step + index, 7 + 4 * index),
                lambda model, *rows, head=index % 2: model.loss(head, *rows),
            )
            if passes == 3 and index < 2:
                with pair.model.no_sync():
                    pair.backward(*arguments)
            else:
                pair.backward(*arguments)
        for model, optimizer in ((pair.model, pair.optimizer), (pair.expected, pair.theirs)):
            optimizer.step()
            (model if step else optimizer).zero_grad(set_to_none)
    pair.check()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.output = nn.Embedding(300, 256, sparse=False), nn.Linear(256, 300)
        self.output.weight, self.extra = self.tokens.weight, nn.Embedding(300, 256, sparse=True)

    def forward(self, x):
        ids = (x[:, 0] * 50).long() % 300
        return self.output((self.tokens(ids) + self.extra(ids)).tanh() / 16)


def test_tied_and_sparse_embeddings():
    pair = Pair(Tied, partial(optim.SGD, lr=0.1)).train(4)
    pair.check()
    assert pair.model.output.weight is pair.model.tokens.weight


def with_batch_norm():
    return nn.Sequential(
        nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4, momentum=None, affine=False), nn.Linear(4, 3)
    )


def two_forwards(model, x, y):
    return loss(model, x, y) + loss(model, x * 2, y)


@pytest.mark.parametrize("rows", [2, 13])
@pytest.mark.parametrize("synchronised", [True, False])
def test_batch_norm_buffers_agree(rows, synchronised):
    pair = Pair(with_batch_norm, sync_batch_norm=synchronised)
    for index in range(3):
        x, y = batch(index, rows if synchronised else rows * SIZE)
        x[len(x) // 2 :] += 10
        pair.backward(x, y, two_forwards)
        pair.step()
    assert_like(pair.model, pair.expected if synchronised else pair.model, 1e-7)
    assert pair.model[1].running_mean.abs().max() > 0.1


@pytest.mark.parametrize("make_optimizer", [sgd, optim.NAdam])
def test_a_nan_makes_all_skip_and_a_dropped_batch_counts_for_nothing(make_optimizer, capfd):
    pair = Pair(make_optimizer=make_optimizer)
    (loss(pair.model, *batch(0)) * (math.nan if RANK == 1 else 1)).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    assert pair.optimizer.committed
    assert not pair.optimizer.applied
    assert RANK > 0 or "rank 1 " in capfd.readouterr().err
    loss(pair.model, *batch(RANK)).backward()
    if RANK > 0:
        pair.model.zero_grad()
    loss(pair.expected, *batch(0)).backward()
    pair.step()
    pair.check()


def test_autocast_with_a_gradient_scaler_that_overflows_once():
    pair = Pair(make_optimizer=partial(optim.SGD, lr=0.02, fused=True), dtype=torch.float32)
    scalers = [torch.amp.GradScaler("cpu", 1024) for _ in range(2)]
    for index in range(4):
        x, y = batch(index, 4 * SIZE)
        for scaler, model, optimizer, rows in zip(
            scalers, (pair.model, pair.expected), (pair.optimizer, pair.theirs), (own(x, y), (x, y)), strict=True
        ):
            with torch.autocast("cpu", torch.bfloat16):
                value = loss(model, rows[0].float(), rows[1])
            scaler.scale(value * (math.inf if index == 1 and (RANK == 1 or model is pair.expected) else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [scaler.get_scale() for scaler in scalers] == [512, 512]
    pair.check(3e-4)


def test_bfloat16_parameters():
    pair = Pair(dtype=torch.bfloat16).train(4, lambda model, x, y: loss(model, x.bfloat16(), y))
    pair.check(5e-3)
    assert pair.optimizer.state[pair.model[0].weight]["momentum_buffer"].dtype == torch.float32


def test_second_derivatives_checkpointing_and_hooks():
    def penalised(model, x, y):
        x = x.clone().requires_grad_()
        [slope] = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        torch.autograd.grad(loss(model, x, y), list(model.parameters()))
        scores = torch.utils.checkpoint.checkpoint(model, x.unsqueeze(0), use_reentrant=True)[0]
        return nn.functional.cross_entropy(scores, y) + slope.square().mean()

    pair = Pair().train(2, penalised)
    for model in (pair.model, pair.expected):
        model[2].weight.register_hook(lambda gradient: gradient * 3)
    pair.train(2).check()


def test_a_layer_that_is_unfrozen_later_and_weights_that_are_replaced():
    def partly_frozen():
        model = net()
        model[2].requires_grad_(False)
        return model

    pair = Pair(partly_frozen).train(2)
    for model in (pair.model, pair.expected):
        model[2].requires_grad_(True)
        model[0].weight.data = model[0].weight.data * 0.5
    pair.train(3).check()


def test_two_optimizers_for_the_parts_of_one_model():
    pair = Pair(make_optimizer=lambda parameters: sgd(list(parameters)[:2]))
    _, second = covey.torch.distribute(pair.model, optim.NAdam(pair.model[2:].parameters()))
    theirs = optim.NAdam(pair.expected[2:].parameters())
    for index in range(3):
        pair.backward(*batch(index, 2 * SIZE))
        pair.step()
        for optimizer in (second, theirs):
            optimizer.step()
            optimizer.zero_grad()
    pair.check()


def test_copies_pickles_and_scripts_of_the_model_are_plain():
    pair = Pair(lambda: nn.Sequential(net(), nn.BatchNorm1d(3)), sync_batch_norm=True).train(1)
    torch.save(pair.model, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    file.seek(0)
    assert b"covey.torch" not in file.getvalue()
    x, y = batch(5)
    for other in (copy.deepcopy(pair.model), torch.load(file, weights_only=False))[: 2 if RANK == 0 else 0]:
        with other.no_sync():
            loss(other, x, y).backward()
        torch.testing.assert_close(other(x), copy.deepcopy(pair.expected)(x))
    if hasattr(torch.jit, "script"):  # PyTorch 2.16 has no TorchScript.
        torch.testing.assert_close(torch.jit.script(pair.model.eval())(x), pair.expected.eval()(x))
    pair.model.train(), pair.expected.train()
    pair.train(1).check()


@pytest.mark.parametrize("make_optimizer", [sgd, optim.Adadelta])
@pytest.mark.parametrize("clip", [False, True])
def test_gradients_that_are_assigned(make_optimizer, clip):
    pair = Pair(make_optimizer=make_optimizer)
    x, y = batch(0, 14)
    for index, share in enumerate(covey.torch.Loader(torch.utils.data.TensorDataset(x, y), 7)):
        for model, rows in ((pair.model, share), (pair.expected, (x.split(7)[index], y.split(7)[index]))):
            parameters = list(model.parameters())
            for parameter, gradient in zip(
                parameters, torch.autograd.grad(loss(model, *rows), parameters), strict=True
            ):
                parameter.grad = gradient
        if clip:
            pair.optimizer.reduce_gradients()
            clip_by_hand(pair.model)
            clip_by_hand(pair.expected)
        pair.step()
    pair.check()


def test_the_best_gradient():
    pair = Pair(combine="best")
    loss(pair.model, *batch(RANK)).backward()
    pair.optimizer.set_loss(abs(RANK - 1))
    loss(pair.expected, *batch(1)).backward()
    pair.step()
    pair.check()


def test_what_cannot_be_supported_is_refused_by_name():
    model = net()
    for words, call in {
        "the model lacks": lambda: covey.torch.distribute(model, sgd([nn.Parameter(torch.ones(1))])),
        "unknown strategy 'psychic'": lambda: covey.torch.distribute(model, sgd(model.parameters()), "psychic"),
        "lazy layer": lambda: covey.torch.distribute(lazy := nn.LazyLinear(2), sgd(lazy.parameters())),
        "no reset_parameters": lambda: covey.torch.distribute(
            meta := nn.ParameterList([torch.ones(1, device="meta")]), sgd(meta.parameters())
        ),
        r"weight as float32 \[1, 1\].*\[2, 1\]": lambda: covey.torch.distribute(
            own := nn.Linear(1, 1 + RANK), sgd(own.parameters())
        ),
    }.items():
        with pytest.raises(covey.Error, match=words):
            call()
    pair = Pair()
    pair.model[0].bias.data += RANK
    with pytest.raises(covey.Error, match=r"the weights of rank 0 .* differ"):
        pair.optimizer.step()
    pair.model.float()
    with pytest.raises(covey.Error, match=r"0.weight was torch.float64"):
        pair.optimizer.step()
    group.barrier()


def test_synchronised_batch_norm_in_half_precision_keeps_cudas_contract(monkeypatch):
    """CUDA's kernel refuses saved moments that are not float32, even empty ones. Here a mock stands for it."""
    kinds = []

    class Kernel(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator is torch.ops.aten.native_batch_norm_backward.default:
                kinds.extend(moment.dtype for moment in args[5:7])
                args = (*args[:5], None, None, *args[7:])
            return operator(*args, **kwargs or {})

    model = nn.BatchNorm1d(4).half()
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters()), sync_batch_norm=True)
    output = model(torch.randn(3, 4).half())
    with monkeypatch.context() as patch, Kernel():
        patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        output.sum().backward()
    optimizer.step()
    assert kinds == [torch.float32] * 2

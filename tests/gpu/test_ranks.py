"""Every rank of a job runs these, on the device that TEST_DEVICES gives it. test_gpu.py starts them."""

import contextlib
import ctypes
import gc
import os
from functools import partial
from pathlib import Path

import covey.torch
import pytest
from reference import DEVICE, RANK, SIZE, Pair, assert_like, batch, group, loss, net, own

import torch
from torch import nn

ADAMW = partial(torch.optim.AdamW, lr=0.01)
IS_MIXED = "-" in os.environ["TEST_GPUS"]
UNFUSED = [] if IS_MIXED else [torch.optim.NAdam]


gc.freeze()  # So that collecting after each test is quick.


@pytest.fixture(autouse=True)
def _forget_earlier_optimizers():
    """While another is alive, no gradient would leave during a backward pass."""
    gc.collect()


def with_batch_norm():
    return nn.Sequential(nn.Linear(6, 40, bias=False), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 3))


def test_the_models_are_where_the_test_says():
    assert Pair().optimizer._binding.engine.is_on_gpu() == (os.environ["TEST_GPUS"].split(",")[RANK] != "-")


@pytest.mark.parametrize("make", [ADAMW, partial(torch.optim.RMSprop, lr=1e-3, momentum=0.5), *UNFUSED])
def test_weights_and_state_match_one_process(make):
    pair = Pair(make_optimizer=make).train(5)
    pair.check()
    if RANK == SIZE - 1:
        states = (optimizer.state_dict()["state"] for optimizer in (pair.optimizer, pair.theirs))
        torch.testing.assert_close(*states, atol=1e-9, rtol=0, check_device=False, check_dtype=False)


def test_a_model_of_several_stripes_with_a_frozen_layer():
    def wide():
        model = nn.Sequential(nn.Linear(6, 1100), nn.Tanh(), nn.Linear(1100, 1000), nn.Tanh(), nn.Linear(1000, 3))
        model[2].bias.requires_grad_(False)
        return model

    pair = Pair(wide).train(2)
    for model in (pair.model, pair.expected):
        model[2].bias.requires_grad_(True)
    pair.optimizer.zero_grad()
    pair.train(2).check()


@pytest.fixture
def emulator():
    if "EMULATED_GPUS" not in os.environ:
        pytest.skip("only the emulator counts bytes")
    library = ctypes.CDLL(os.environ["COVEY_GPU_LIBRARY"])
    library.emulated_bytes_allocated.restype, library.emulated_fill_cache.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
    yield library
    library.emulated_fill_cache(0)


class Adapted(nn.Module):
    """As in LoRA: frozen layers, each with two small trained ones beside it."""

    def __init__(self, width):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.ModuleList(
                [nn.Linear(inputs, outputs).requires_grad_(False), nn.Linear(inputs, 2), nn.Linear(2, outputs)]
            )
            for inputs, outputs in [(6, width), (width, width), (width, 3)]
        )

    def forward(self, x):
        for frozen, down, up in self.layers:
            x = (frozen(x) + up(down(x))).tanh()
        return x


def test_frozen_parameters_take_room_for_their_weights_alone(emulator):
    def bytes_to_train(width):
        before = emulator.emulated_bytes_allocated()
        pair = Pair(partial(Adapted, width), ADAMW).train(1)
        pair.backward(*batch(0))
        for model in (pair.model, pair.expected):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        pair.step()
        covey.torch.save(folder := Path(os.environ["TEST_FOLDER"], "frozen"), pair.model, pair.optimizer)
        covey.torch.load(folder, pair.model, pair.optimizer)
        pair.check()
        return emulator.emulated_bytes_allocated() - before

    weights = sum(parameter.nbytes for parameter in Adapted(600).double().parameters())
    assert bytes_to_train(600) - bytes_to_train(4) < 1.2 * weights


@pytest.mark.parametrize("compression", ["none", "bfloat16"])
def test_parameters_that_are_unfrozen_later_get_their_room(compression):
    def in_float32(model, x, y):
        return loss(model, x.float(), y)

    pair = Pair(partial(Adapted, 70), dtype=torch.float32, compression=compression).train(2, in_float32)
    for layers in (slice(1, 2), slice(None)):
        for model in (pair.model, pair.expected):
            model.layers[layers].requires_grad_(True)
        pair.optimizer.zero_grad()
        pair.train(2, in_float32)
    pair.check(1e-6 if compression == "none" else 1e-3)
    if compression == "none":
        states = (optimizer.state_dict()["state"] for optimizer in (pair.optimizer, pair.theirs))
        torch.testing.assert_close(*states, check_device=False)
    group.barrier()


def test_a_full_gpu_has_pytorch_s_cache_emptied(emulator, monkeypatch):
    monkeypatch.setattr(torch.cuda, "empty_cache", partial(emulator.emulated_fill_cache, 0))
    emulator.emulated_fill_cache(1 << 60)
    pair = Pair(make_optimizer=ADAMW)
    emulator.emulated_fill_cache(1 << 60)  # The optimizer's state comes with the first step.
    pair.train(2).check()


def test_synchronised_batch_norm_in_half_precision():
    pair = Pair(with_batch_norm, dtype=torch.bfloat16, sync_batch_norm=True)
    pair.train(2, lambda model, x, y: loss(model, x.bfloat16(), y)).check(0.02)


def test_passes_of_unequal_shares_add_up():
    pair = Pair()
    for step in range(3):
        for rows in (7, 2, 11)[: 1 + step]:
            pair.backward(*batch(step, rows))
        pair.step()
    pair.check()


@pytest.mark.parametrize("how", ["clip_norm", "all ranks", "one rank", "data"])
def test_clipping_sees_the_global_gradient(how):
    pair = Pair(clip_norm=0.1 if how == "clip_norm" else None)
    for step in range(3):
        pair.backward(*batch(step))
        looks = how != "clip_norm" and (how != "one rank" or RANK == SIZE - 1)
        for model in [pair.expected] + [pair.model] * looks:
            if how == "data":
                model[0].weight.grad.data.mul_(0.5)
            else:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        pair.step()
    pair.check()


@pytest.mark.parametrize("asks", ["nothing", "applied", "state"])
def test_one_gradient_that_is_not_finite_makes_all_skip(asks):
    pair = Pair(make_optimizer=ADAMW).train(2)
    for _ in range(2):
        (loss(pair.model, *own(*batch(0))) * (torch.nan if RANK == 0 else 1)).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    assert asks != "applied" or not pair.optimizer.applied
    assert asks != "state" or pair.optimizer.state[pair.model[0].weight]["step"] == 2
    pair.train(1).check()
    assert pair.optimizer.applied


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_model_clears_the_gradients_and_a_layer_rests(set_to_none):
    pair = Pair(make_optimizer=ADAMW)
    for step in range(4):
        pair.backward(*batch(step), loss if step != 2 else lambda model, x, y: loss(model[0], x, y))
        for model, optimizer in ((pair.model, pair.optimizer), (pair.expected, pair.theirs)):
            optimizer.step()
            model.zero_grad(set_to_none)
    pair.check()


def test_a_sparse_gradient():
    pair = Pair(partial(nn.Embedding, 9, 3, sparse=True), partial(torch.optim.SGD, lr=0.1))
    pair.train(3, lambda model, x, y: loss(model, (x[:, 0] > 0) + y, y)).check()


def test_a_gradient_scaler_that_overflows_once():
    pair, scaler = Pair(make_optimizer=ADAMW), torch.amp.GradScaler(torch.device(DEVICE).type, 1024)
    for step in range(4):
        x, y = batch(step, 4 * SIZE)
        scaler.scale(loss(pair.model, *own(x, y)) * (torch.inf if (step, RANK) == (1, 0) else 1)).backward()
        scaler.step(pair.optimizer)
        scaler.update()
        pair.model.zero_grad()
        if step != 1:
            loss(pair.expected, x, y).backward()
            pair.theirs.step()
            pair.theirs.zero_grad()
    assert scaler.get_scale() == 512
    pair.check()


def test_a_stream_of_the_loop_s_own_that_runs_late():
    def late(model, x, y):
        value = loss(model, x, y)
        if x.is_cuda:
            torch.cuda._sleep(20_000_000)
        return value

    with torch.cuda.stream(torch.cuda.Stream(DEVICE)) if DEVICE != "cpu" else contextlib.nullcontext():
        Pair(make_optimizer=ADAMW).train(4, late).check()


def test_weights_that_the_loop_changes_stay_changed():
    pair = Pair().train(2)
    for model in (pair.model, pair.expected):
        model[2].weight.data.mul_(0.5)
    pair.train(2).check()


@pytest.mark.parametrize("make", [ADAMW, *UNFUSED])
def test_a_rank_with_fewer_batches_stands_in(make):
    pair = Pair(make_optimizer=make).train(2)
    for step in range(2):
        x, y = batch(step)
        if RANK == 0:
            loss(pair.model, x.to(DEVICE), y.to(DEVICE)).backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()
        loss(pair.expected, x, y).backward()
        pair.theirs.step()
        pair.theirs.zero_grad()
    pair.optimizer.join()
    pair.check()


def test_a_checkpoint_holds_buffers_and_state_and_opens_on_a_cpu():
    folder = Path(os.environ["TEST_FOLDER"], "saved")
    pair = Pair(with_batch_norm, ADAMW, sync_batch_norm=True).train(3)
    covey.torch.save(folder, pair.model, pair.optimizer)
    for device in ("cpu", DEVICE):
        covey.torch.load(folder, plain := with_batch_norm().double().to(device))
        assert_like(plain, pair.expected)
    resumed = Pair(with_batch_norm, ADAMW, sync_batch_norm=True)
    covey.torch.load(folder, resumed.model, resumed.optimizer)
    resumed.expected, resumed.theirs = pair.expected, pair.theirs
    resumed.train(2).check()


@pytest.mark.parametrize(("form", "tolerance"), [("bfloat16", 1e-4), ("int8", 5e-4)])
def test_compression_stays_close_and_keeps_replicas_alike(form, tolerance):
    Pair(dtype=torch.float32, compression=form).train(8, lambda model, x, y: loss(model, x.float(), y)).check(tolerance)


@pytest.mark.parametrize(
    "options", [{"strategy": "reduction-server"}, {"strategy": "parameter-server"}, {"layout": {"2": "factors"}}]
)
def test_other_exact_ways(options):
    Pair(**options).train(4).check()


@pytest.mark.parametrize(
    "options", [{"strategy": "local-sgd", "local_steps": 2}, {"strategy": "downpour", "server_lr": 0.005}]
)
def test_asynchronous_strategies_learn(options):
    pair = Pair(**options)
    x, y = (tensor.to(DEVICE) for tensor in batch(0))
    before = loss(pair.model, x, y).item()
    for _ in range(20):
        loss(pair.model, x, y).backward()
        pair.optimizer.step()
        pair.optimizer.zero_grad()
    pair.optimizer.join()
    assert loss(pair.model, x, y).item() < 0.9 * before
    assert_like(pair.model, pair.model)


def test_a_backward_pass_on_one_rank_alone_holds_nothing_up():
    pair = Pair().train(2)
    if RANK == 0:
        loss(pair.model, *own(*batch(0))).backward()
        Pair(group=group.subgroup([0]))
        gc.collect()  # Freeing its memory waits for the whole GPU.
        pair.optimizer.zero_grad()
    group.barrier()
    pair.train(2).check()


def test_what_cannot_be_is_refused_by_name():
    if IS_MIXED:
        with pytest.raises(covey.Error, match="would round differently"):
            Pair(make_optimizer=torch.optim.NAdam)
    with pytest.raises(covey.Error, match="a split of 2 cannot be used on a GPU"):
        Pair(net, strategy="hybrid", layout={"2": "columns"})


def test_collective_calls_take_tensors_on_the_device():
    values = torch.full((3,), RANK + 1.0, device=DEVICE)
    assert group.all_gather(values).device == values.device
    assert group.all_reduce(values).tolist() == [SIZE * (SIZE + 1) / 2] * 3


def test_a_pipeline_with_stages_on_gpus():
    def deep():
        return nn.Sequential(nn.Linear(6, 40), *(nn.Linear(40, 40) for _ in range(4)), nn.Tanh(), nn.Linear(40, 3))

    pair = Pair(deep, ADAMW, strategy="pipeline")
    for index in range(4):
        pair.optimizer.forward_backward(partial(loss, pair.model), *own(*batch(index)))
        loss(pair.expected, *batch(index)).backward()
        for model in (pair.model, pair.expected) if index == 2 else ():
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        pair.step()
        if index % SIZE == RANK:
            x = batch(9)[0]
            torch.testing.assert_close(pair.model(x.to(DEVICE)).cpu(), pair.expected(x))
    pair.check()
    assert SIZE == 1 or "stage 1" in str(pair.optimizer.plan())

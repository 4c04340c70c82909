"""What ordinary loops do gives the result of one process, or an error that names the habit."""

import collections
import copy
import math
import queue
import random
import threading

import covey.torch
import numpy as np
import pytest
from covey.torch import Loader
from reference import RANK, SIZE, Pair, batch, group, loss, net, own, sgd
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

import torch
from torch import nn, optim


def scalars(count, **options):
    model = nn.ParameterList(torch.zeros(1) for _ in range(count))
    return covey.torch.distribute(model, optim.SGD(model.parameters(), 1.0), **options)


def sides(pair):
    return (pair.model, pair.optimizer), (pair.expected, pair.theirs)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_logged(capfd, words, times=1):
    assert capfd.readouterr().err.count(words) == (times if RANK == 0 else 0)


def test_a_parameter_that_nobody_used_has_no_gradient_to_clip():
    model, optimizer = scalars(2)
    for step, norm in enumerate((100, 0.5, 0.5)):
        (model[0] * 0.5 + (model[1] * 100 if step == 0 else 0)).sum().backward()
        assert (model[1].grad is None) == (step > 0)
        assert nn.utils.clip_grad_norm_(model.parameters(), 1000).item() == pytest.approx(norm, 1e-4)
        optimizer.step()
        optimizer.zero_grad()
    assert {type(parameter) for parameter in model} == {nn.Parameter}


def test_the_first_step_after_unfreezing_clips_the_global_gradient():
    pair = Pair(lambda: net().requires_grad_(False))
    for model, _ in sides(pair):
        model.requires_grad_(True)
    pair.backward(*batch(0))
    for model, _ in sides(pair):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    pair.step()
    pair.check()


@pytest.mark.parametrize("keep", [lambda g: g, torch.Tensor.detach, lambda g: g.data[1:], lambda g: g.numpy()])
@pytest.mark.parametrize("steps", [False, True])
def test_a_gradient_that_is_kept_outlives_zero_grad(keep, steps):
    pair, kept = Pair(layout={"2": "factors"}), ([], [])
    for index in range(3):
        pair.backward(*batch(index))
        for (model, optimizer), so_far in zip(sides(pair), kept, strict=True):
            so_far.append(list(map(keep, gradients(model))))
            if steps:
                optimizer.step()
            (model if index else optimizer).zero_grad()
    torch.testing.assert_close(*kept, check_stride=False)


def test_gradients_that_are_read_after_the_step_are_the_global_ones():
    pair = Pair(strategy="hybrid", layout={"0": "factors", "2": "columns"})
    for index in range(3):
        pair.backward(*batch(index))
        for _, optimizer in sides(pair):
            optimizer.step()
        torch.testing.assert_close(gradients(pair.model), gradients(pair.expected))
        for model, _ in sides(pair):
            model.zero_grad()
    pair.check()


def test_one_worker_may_read_the_last_gradients_while_the_others_have_finished():
    pair = Pair()
    pair.backward(*batch(0))
    pair.optimizer.step()
    if RANK == 0:
        torch.testing.assert_close(gradients(pair.model), gradients(pair.expected))
    pair.optimizer.join()


def test_reading_gradients_after_the_step_on_one_worker_is_refused():
    pair = Pair()
    pair.backward(*batch(0))
    pair.optimizer.step()

    def go_on():
        if RANK == 0:
            pair.model[0].weight.grad.norm()
        pair.optimizer.zero_grad()
        pair.train(1)

    with pytest.raises(covey.Error, match=r"rank 0 .*reads .grad after step\(\).* or on every worker"):
        go_on()


def test_clipping_between_passes_on_one_worker_is_refused():
    pair = Pair()
    loss(pair.model, *batch(RANK)).backward()
    if RANK == 0:
        nn.utils.clip_grad_norm_(pair.model.parameters(), 0.01)
    loss(pair.model, *batch(RANK)).backward()
    with pytest.raises(covey.Error, match=r"rank 0 .*other workers did not look"):
        pair.optimizer.step()


def test_gradients_that_are_never_cleared_keep_their_weights():
    pair = Pair(make_optimizer=lambda parameters: optim.SGD(parameters, 0.01))
    x, y = batch(0, 2 * SIZE + 2)
    for index, rows in enumerate(Loader(TensorDataset(x, y), SIZE + 1, shares=[1] * SIZE)):
        loss(pair.model, *rows).backward()
        loss(pair.expected, x.split(SIZE + 1)[index], y.split(SIZE + 1)[index]).backward()
        for _, optimizer in sides(pair):
            optimizer.step()
    pair.check()
    pair.backward(*batch(1, 1))
    with pytest.raises(covey.Error, match=r"gradient of 0.weight holds an earlier gradient.*zero_grad"):
        pair.optimizer.step()


def test_workers_that_change_the_global_gradient_differently_are_told(capfd):
    model, optimizer = scalars(1)
    model[0].sum().backward()
    model[0].grad /= RANK + 2
    optimizer.step()
    assert model[0].item() == -0.5
    assert_logged(capfd, "change the global gradient differently")


def test_a_worker_with_no_pass_gets_the_clipped_gradient_for_its_own_optimizer():
    pair = Pair(make_optimizer=optim.Adadelta)
    for model in [pair.expected, pair.model][: 2 if RANK == 1 else 1]:
        loss(model, *batch(1)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.001)
    pair.step()
    pair.check()


EDITS = {
    "load_state_dict": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
    "one element": lambda model: model[2].weight.detach()[301, 77].zero_(),
    "one element through .data": lambda model: model[2].weight.data[301, 77].zero_(),
    "NumPy": lambda model: model[2].weight.detach().numpy().fill(0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_to_weights_on_one_worker_is_refused_at_once(edit):
    pair = Pair(strategy="allreduce").train(5)
    if RANK == SIZE - 1:
        EDITS[edit](pair.model)
    with pytest.raises(covey.Error, match=r"after 5 steps.* differ in [02].weight; .*alike on every worker"):
        pair.train(1)


def test_a_worker_that_skips_a_batch_is_refused():
    pair = Pair()

    def train():
        for index, rows in enumerate(Loader(TensorDataset(*batch(0, 12 * SIZE)), 2 * SIZE)):
            if not (value := loss(pair.model, *rows) * (math.nan if (index, RANK) == (2, 1) else 1)).isfinite():
                continue
            value.backward()
            pair.optimizer.step()
            pair.optimizer.zero_grad()

    with pytest.raises(covey.Error, match=r"at different batches.*`continue`"):
        train()
    assert pair.optimizer.steps == 2


def test_loaders_with_different_seeds_are_refused():
    pair = Pair()
    for rows in Loader(TensorDataset(*batch(0, 8)), 8, True, seed=RANK):
        loss(pair.model, *rows).backward()
        with pytest.raises(covey.Error, match="the same seed on every worker"):
            pair.optimizer.step()


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_penalty_on_the_gradient():
    pair = Pair()
    for index in range(3):
        x, y = batch(index)
        pair.optimizer.set_samples(len(own(x)[0]))
        for model, rows in ((pair.model, own(x, y)), (pair.expected, (x, y))):
            loss(model, *rows).backward(create_graph=True)
            sum(gradient.square().sum() for gradient in gradients(model)).sqrt().backward()
        pair.step()
    pair.check()


def test_a_hook_that_clips_is_refused_and_one_after_accumulation_sees_the_global_gradient():
    pair = Pair()
    for model, _ in sides(pair):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: p.grad.clamp_(-0.01, 0.01) is None or None)
    pair.train(2).check()
    for clip in (lambda g: (g * 2).clamp(-1e-4, 1e-4), lambda g: g.clamp_(-1e-4, 1e-4), lambda g: g / g.norm()):
        pair = Pair()
        pair.model[4].weight.register_hook(clip)
        with pytest.raises(covey.Error, match=r"a hook on 4.weight clips.*clip_grad_value_"):
            pair.train(3)


def test_linear_hooks_with_a_state_are_exact_and_late_ones_run_on_workers_that_left_their_layer_out():
    pair, sums = Pair(lambda: nn.ModuleList([net(), net()])), []
    for model, _ in sides(pair):
        average, seen = torch.zeros(3).double(), torch.zeros(3).double()
        model[0][4].bias.register_hook(lambda g, average=average: g + average.mul_(0.9).add_(g))
        model[1][4].bias.register_post_accumulate_grad_hook(lambda p, seen=seen: seen.add_(p.grad**2) is None or None)
        sums.append(seen)

    def of_rank(model, rank, index):
        return loss(model[0], *batch(rank + index)) + (loss(model[1], *batch(index)) if rank == 1 else 0)

    for index in range(3):
        of_rank(pair.model, RANK, index).backward()
        sum(of_rank(pair.expected, rank, index) for rank in range(SIZE)).div(SIZE).backward()
        pair.step()
    pair.check()
    torch.testing.assert_close(*sums)


def test_a_loader_in_a_thread_of_its_own_and_a_mask_that_is_removed():
    pair = Pair(lambda: nn.Sequential(*(layers := net())[:4], prune.identity(layers[4].requires_grad_(False), "bias")))
    x, y = batch(0, 12 * SIZE)
    batches = queue.Queue(1 + 9 * RANK)
    thread = threading.Thread(target=lambda: list(map(batches.put, Loader(TensorDataset(x, y), 2 * SIZE))))
    thread.start()
    for index, whole in enumerate(zip(x.split(2 * SIZE), y.split(2 * SIZE), strict=True)):
        for (model, _), rows in zip(sides(pair), (batches.get(), whole), strict=True):
            if index == 2:
                prune.remove(model[4], "bias")
            pair.optimizer.set_samples(len(rows[0])) if model is pair.model else None
            loss(model, *rows).backward()
        pair.step()
    thread.join()
    pair.check()


def test_a_contrastive_loss_trains_both_towers():
    pair = Pair(lambda: nn.ModuleList([nn.Linear(6, 5), nn.Linear(6, 5)]))
    for index in range(3):
        x, _ = batch(index)
        [mine], [targets] = own(x), own(torch.arange(len(x)))
        pair.optimizer.set_samples(len(mine))
        keys = covey.torch.gather(pair.model[1](mine.flip(1)))
        assert keys.tanh().numpy().shape == (11, 5)
        nn.functional.cross_entropy(pair.model[0](mine) @ keys.T, targets).backward()
        scores = pair.expected[0](x) @ pair.expected[1](x.flip(1)).T
        nn.functional.cross_entropy(scores, torch.arange(len(x))).backward()
        pair.step()
    pair.check()


STATE_EDITS = {
    "zero_": lambda optimizer, p: optimizer.state[p]["exp_avg"].zero_(),
    "assign": lambda optimizer, p: optimizer.state[p].update(exp_avg_sq=torch.ones_like(p)),
    "del": lambda optimizer, p: optimizer.state.__delitem__(p),
    "clear": lambda optimizer, p: optimizer.state.clear(),
    "__setstate__": lambda optimizer, p: optimizer.__setstate__({"state": collections.defaultdict(dict)}),
    "replace": lambda optimizer, p: setattr(optimizer, "state", collections.defaultdict(dict)),
}


@pytest.mark.parametrize("edit", STATE_EDITS)
def test_changes_to_the_optimizer_s_state_count_and_are_saved(edit, folder):
    pair = Pair(make_optimizer=optim.Adam).train(2)
    kept = [(one.state[model[4].bias]["exp_avg"], one.state[model[0].bias]) for model, one in sides(pair)]
    for model, optimizer in sides(pair):
        STATE_EDITS[edit](optimizer, model[2].weight)
    covey.torch.save(folder, pair.model, pair.optimizer)
    resumed = Pair(make_optimizer=optim.Adam)
    covey.torch.load(folder, resumed.model, resumed.optimizer)
    resumed.expected, resumed.theirs = copy.deepcopy((pair.expected, pair.theirs))
    resumed.train(2).check()
    pair.train(2).check()
    torch.testing.assert_close(*kept)


def test_changes_to_the_state_that_cannot_count_are_refused():
    pair = Pair(make_optimizer=optim.Adam).train(1)
    pair.optimizer.state[pair.model[0].bias]["slow"] = torch.zeros(256)
    with pytest.raises(covey.Error, match=r"no room for 'slow' of 0.bias"):
        pair.optimizer.step()
    pair = Pair(make_optimizer=optim.Adam).train(1)
    if RANK == 0:
        pair.optimizer.state.clear()
    with pytest.raises(covey.Error, match=r"changed optimizer.state differently"):
        pair.train(1)


class Observed(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("uses", torch.zeros(3, dtype=torch.long))
        self.register_buffer("top", torch.zeros(()))

    def forward(self, x):
        self.uses += x[:, :3].argmax(1).bincount(minlength=3)
        self.top = torch.maximum(self.top, x.max())
        return super().forward(x)


def test_buffers_follow_their_rules_and_without_one_are_named(capfd):
    pair = Pair(Observed, buffers={"uses": "sum", "t*": "max"}).train(9)
    pair.check()
    pair.model.uses.zero_()
    with pytest.raises(covey.Error, match=r"uses has fallen on several workers.*rank 0 alone"):
        pair.train(1)
    assert_logged(capfd, "buffers differently", 0)
    pair = Pair(Observed).train(3)
    assert_logged(capfd, "change these buffers differently: uses, top")
    pair.model.register_buffer("late", torch.zeros(1))
    pair.train(5)
    assert_logged(capfd, "buffer late was added after distribute()")
    for rules, words in ({"use": "sum"}, "no such buffer"), ({"top": "most"}, "choose from mean, sum"):
        with pytest.raises(covey.Error, match=words):
            Pair(Observed, buffers=rules)


def test_a_generator_decides_the_order_and_is_not_reseeded():
    def order(generator):
        return [covey.torch.gather(rows).tolist() for rows in Loader(range(40), 40, True, generator=generator)]

    first, other = (torch.Generator().manual_seed(seed + RANK) for seed in (1, 100))
    [drawn] = order(first)
    assert sorted(drawn) == list(range(40))
    assert [drawn] == order(torch.Generator().manual_seed(1)) != order(other)
    assert first.initial_seed() == 1 + RANK


class Augmented:
    def __len__(self):
        return 4 * SIZE

    def __getitem__(self, _):
        return torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()], dtype=torch.float64)


def test_workers_with_one_seed_draw_their_own_augmentations():
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    state, loader = torch.get_rng_state(), Loader(Augmented(), 2 * SIZE)
    drawn = torch.cat([covey.torch.gather(rows) for _ in range(2) for rows in loader])
    assert len(drawn.unique()) == drawn.numel() == 24 * SIZE
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("reseeds", [False, True])
def test_one_seed_for_dropout_is_mentioned_once(reseeds, capfd):
    pair = Pair(lambda: nn.Sequential(nn.Dropout(), net()))
    if reseeds:
        torch.manual_seed(RANK)
    pair.train(4)
    assert_logged(capfd, "the same dropout masks", 0 if reseeds else 1)


def test_workers_that_train_on_the_same_rows_are_told_once(capfd):
    pair = Pair()
    for index in range(3):
        loss(pair.model, *batch(index)).backward()
        pair.optimizer.step()
    assert_logged(capfd, "train on the same rows")
    Pair().train(3)
    assert_logged(capfd, "train on the same rows", 0)


def test_shares_can_be_multiples():
    loader = Loader(range(45), 20, multiple_of=4, shares=range(3, SIZE + 3))
    rows = [group.all_gather(len(share)).tolist() for share in loader]
    assert list(map(sum, rows)) == [20, 20, 5]
    assert [sorted(count % 4 for count in counts)[-2:] for counts in rows] == [[0, 0], [0, 0], [0, 1]]
    with pytest.raises(covey.Error, match="must divide batch_size"):
        Loader(range(9), 9, multiple_of=2)


def test_layers_that_cannot_be_exact_are_named_with_a_cure():
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1))
    _, optimizer = covey.torch.distribute(model, sgd(model.parameters()))
    model(torch.tensor([RANK])).sum().backward()
    with pytest.raises(covey.Error, match=r"differ in 0.weight.*max_norm.*renorm_"):
        optimizer.step()

    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    _, optimizer = covey.torch.distribute(model, sgd(model.parameters()), sync_batch_norm=True)
    [slope] = torch.autograd.grad(model(x := torch.randn(4, 3, requires_grad=True))[0, 0], x, create_graph=True)
    with pytest.raises(covey.Error, match=r"1 is a synchronised batch norm.*gradient penalty.*LayerNorm"):
        slope.square().sum().backward()


@pytest.mark.filterwarnings("ignore")
def test_quantisation_observers_are_named_with_a_cure():
    model = nn.Sequential(nn.Linear(6, 3))
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    model = torch.ao.quantization.prepare_qat(model)
    _, optimizer = covey.torch.distribute(model, sgd(model.parameters()))
    model(torch.randn(4, 6)).sum().backward()
    with pytest.raises(covey.Error, match=r"buffer 0.weight_fake_quant.*prepare_qat, run one before distribute"):
        optimizer.step()


class Sharpness(optim.SGD):
    def step(self, closure):
        closure()
        nudges = [(p, p.grad * 0.05) for p in self.param_groups[0]["params"]]
        for parameter, nudge in nudges:
            parameter.data += nudge
        self.zero_grad()
        closure()
        for parameter, nudge in nudges:
            parameter.data -= nudge + 0.01 * parameter.grad
        self.zero_grad()


def test_a_closure_that_is_called_twice_is_exact_and_quiet(capfd):
    pair = Pair(make_optimizer=Sharpness)
    for index in range(3):
        x, y = batch(index, 2 * SIZE)
        for (model, optimizer), rows in zip(sides(pair), (own(x, y), (x, y)), strict=True):
            optimizer.step(lambda: (value := loss(model, *rows)).backward() or value)  # noqa: B023
    pair.check()
    assert pair.optimizer.applied
    assert_logged(capfd, "has no gradient", 0)


def test_a_mistyped_argument_is_set_right():
    with pytest.raises(TypeError, match="did you mean 'clip_norm'"):
        scalars(1, clip_nrom=1)

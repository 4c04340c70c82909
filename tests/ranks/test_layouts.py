"""Every exact way to exchange a layer, against one process."""

import copy
import gc
import io

import covey.torch
import pytest
from reference import RANK, SIZE, Pair, assert_like, batch, group, loss, own, sgd
from safetensors.torch import load_file

import torch
from torch import nn


def wide():
    """No width divides evenly."""
    hidden = [nn.Linear(6, 131), nn.ReLU(inplace=True), nn.Linear(131, 67), nn.GELU(), nn.Linear(67, 29), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(29, 3))


UNEQUAL = [3, 1, 0, 2][:SIZE]
LAYOUTS = {
    "mirrored": {"layout": {"*": "mirrored"}},
    "factors": {"layout": {"*": "factors"}},
    "sliced factors": {"layout": {"*": "sliced-factors"}, "shares": UNEQUAL},
    "pairs": {"mesh": f"model:{SIZE}"},
    "unequal pairs": {"mesh": f"model:{SIZE}", "shares": UNEQUAL},
    "lone halves": {"layout": {0: "rows", "*": "columns", "6": "factors"}},
}
if SIZE == 4:
    LAYOUTS["data and model"] = {"mesh": "data:2,model:2", "shares": UNEQUAL}
    LAYOUTS["two axes"] = {
        "mesh": "a:2,b:2",
        "layout": {"0": "columns:a", "2": "rows:a", "4": "columns:b", "6": "rows:a"},
    }
PAIRS = {"strategy": "hybrid", **LAYOUTS["pairs"]}


@pytest.fixture(params=LAYOUTS)
def options(request):
    return {"strategy": "hybrid", **LAYOUTS[request.param]}


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.01)


def test_weights_and_state_match(options):
    pair = Pair(wide, adam, **options).train(6)
    assert {layer.choice for layer in pair.optimizer.plan().layers} != {"gradient"}
    if RANK == SIZE - 1:  # Alone.
        torch.testing.assert_close(pair.model.state_dict(), pair.expected.state_dict())
        torch.testing.assert_close(
            pair.optimizer.state_dict()["state"], pair.theirs.state_dict()["state"], check_dtype=False
        )
    pair.train(2).check()
    x, _ = batch(9)
    with torch.inference_mode():
        torch.testing.assert_close(pair.model(*own(x)), *own(pair.expected(x)))


def test_float32_under_overlap_forward(options):
    pair = Pair(wide, dtype=torch.float32, overlap_forward=True, **options)
    pair.train(6, lambda model, x, y: loss(model, x.float(), y)).check(1e-5)


def test_passes_add_up_whatever_their_shares(options):
    pair = Pair(wide, **options)
    for step in range(3):
        for index, rows in enumerate((1, 7, 12)):
            pair.backward(*batch(3 * step + index, rows))
        pair.step()
    pair.check()


@pytest.mark.parametrize("clear", ["before backward", "to zeros", "by the model", "never"])
def test_every_way_to_clear_gradients(options, clear):
    pair = Pair(wide, **options)
    for index in range(4):
        x, y = batch(index, 2 * SIZE)
        for model, optimizer, share in ((pair.model, pair.optimizer, own(x, y)), (pair.expected, pair.theirs, (x, y))):
            value = loss(model, *share)
            if clear == "before backward":
                optimizer.zero_grad()
            value.backward()
            optimizer.step()
            if clear in ("to zeros", "by the model"):
                model.zero_grad(set_to_none=clear == "by the model")
    pair.check()


@pytest.mark.parametrize("how", ["clip_norm", "clip_grad_norm_", "unfused"])
def test_clipping_sees_the_global_gradient(options, how):
    pair = Pair(
        wide,
        torch.optim.NAdam if how == "unfused" else sgd,
        clip_norm=None if how == "clip_grad_norm_" else 0.1,
        **options,
    )
    for index in range(4):
        pair.backward(*batch(index))
        norm = nn.utils.clip_grad_norm_(pair.expected.parameters(), 0.1).item()
        seen = nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1).item() if how == "clip_grad_norm_" else None
        pair.step()
        assert (seen or pair.optimizer.gradient_norm) == pytest.approx(norm)
    pair.check()


def test_weights_that_are_also_used_and_changed_outside_their_layers(options):
    def regularised(model, x, y):
        return loss(model, x, y) + sum(parameter.square().sum() for parameter in model.parameters()) / 100

    pair = Pair(wide, **options)
    for _ in range(2):
        pair.train(2, regularised)
        with torch.no_grad():
            for parameter in (*pair.model.parameters(), *pair.expected.parameters()):
                parameter.mul_(0.9)
    pair.train(1).check()


def test_zeroed_gradients_still_move_an_idle_layer(options):
    pair = Pair(wide, **options)
    for depth in (7, 3, 7):
        pair.backward(*batch(depth), lambda model, x, y: loss(nn.Sequential(model[:depth], nn.LogSoftmax(1)), x, y))  # noqa: B023
        for optimizer in (pair.optimizer, pair.theirs):
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    pair.check()


def test_swapping_other_weights_in_and_out(options):
    pair = Pair(wide, **options).train(2)
    kept = [parameter.data for parameter in pair.model.parameters()]
    for parameter in pair.model.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert not pair.model(batch(0)[0]).any()
    for parameter, values in zip(pair.model.parameters(), kept, strict=True):
        parameter.data = values
    pair.train(2).check()


def test_a_change_to_a_split_weight_on_one_rank_is_noticed():
    pair = Pair(wide, **PAIRS).train(3)
    if RANK == 0:
        pair.model[2].weight.data.zero_()
    with pytest.raises(covey.Error, match="must be made alike on every worker"):
        pair.train(1)


def test_a_worker_with_nan_or_that_drops_its_batch(options):
    pair = Pair(wide, **options).train(1)
    x, y = batch(1, 2 * SIZE)
    spoilt = torch.nan if RANK == SIZE - 1 else 1
    (loss(pair.model, *own(x, y)) * spoilt).backward()
    pair.optimizer.step()
    pair.optimizer.zero_grad()
    assert not pair.optimizer.applied
    (loss(pair.model, *own(x, y)) * spoilt).backward()
    if RANK == SIZE - 1:
        pair.optimizer.zero_grad()
    loss(pair.expected, x[:-2], y[:-2]).backward()
    pair.step()
    pair.check()


def test_checkpoints_do_not_depend_on_the_plan(options, folder):
    pair = Pair(wide, adam, **options).train(3)
    covey.torch.save(folder, pair.model, pair.optimizer)
    group.barrier()
    torch.testing.assert_close(load_file(folder / "model.safetensors"), dict(pair.expected.state_dict()))
    for other in ({"strategy": "allreduce"}, PAIRS):
        resumed = Pair(wide, adam, **other)
        covey.torch.load(folder, resumed.model, resumed.optimizer)
        resumed.expected, resumed.theirs = copy.deepcopy((pair.expected, pair.theirs))
        resumed.train(2).check()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(context, gradient):
        gate = (x := context.saved_tensors[0]).sigmoid()
        return gradient * gate * (1 + x * (1 - gate))


BETWEEN = {
    "element-wise": lambda h: nn.functional.leaky_relu(torch.tanh(h) * 2, 0.1).relu_(),
    "a norm": lambda h: nn.functional.layer_norm(h, h.shape[-1:]),
    "a custom function": Swish.apply,
    "two uses": lambda h: h.relu() * h.mean(-1, keepdim=True),
    "recomputed": lambda h: torch.utils.checkpoint.checkpoint(torch.tanh, h, use_reentrant=False),
}


class Language(nn.Module):
    def __init__(self, between=torch.relu, tie=""):
        super().__init__()
        self.between, self.tie = between, tie
        self.tokens = nn.Embedding(23, 10, padding_idx=2)
        self.up, self.down, self.head = nn.Linear(10, 37), nn.Linear(37, 10, bias=False), nn.Linear(10, 23)
        if tie == "layer":
            self.head.weight = self.tokens.weight

    def forward(self, x):
        states = self.tokens((x * 9).long() % 23)
        states = states + self.down(self.between(self.up(states)))
        return (states @ self.tokens.weight.T if self.tie == "product" else self.head(states)).mean(1)


@pytest.mark.parametrize("between", BETWEEN)
def test_anything_may_stand_between_a_pair(between):
    Pair(lambda: Language(BETWEEN[between]), **PAIRS).train(3).check()


class Recomputed(nn.Sequential):
    def forward(self, x):
        first = torch.utils.checkpoint.checkpoint(self[0], x.clone().requires_grad_(), use_reentrant=True)
        return self[1](first.tanh())


def test_the_first_of_a_pair_may_be_recomputed():
    Pair(lambda: Recomputed(nn.Linear(6, 9), nn.Linear(9, 3)), **PAIRS).train(3).check()


@pytest.mark.parametrize("tie", ["", "layer", "product"])
@pytest.mark.parametrize("choice", ["factors", "sliced-factors", "rows"])
def test_embeddings(choice, tie):
    pair = Pair(lambda: Language(tie=tie), adam, strategy="hybrid", layout={"tokens": choice}, shares=UNEQUAL)
    pair.train(4).check()
    assert (pair.model.head.weight is pair.model.tokens.weight) == (tie == "layer")


def test_gradients_of_inputs_alone_leave_no_trace():
    pair = Pair(wide, **PAIRS)
    x, y = batch(0)
    [ours], [theirs] = (
        torch.autograd.grad(model(rows).sum(), rows)
        for model, rows in ((pair.model, own(x)[0].requires_grad_()), (pair.expected, x.clone().requires_grad_()))
    )
    torch.testing.assert_close(ours, *own(theirs))
    pair.train(2).check()
    with pytest.raises(covey.Error, match=r"6.weight is split"):
        torch.autograd.grad(loss(pair.model, *own(x, y)), pair.model[6].weight)


def test_a_split_model_outlives_its_optimizer_and_copies_are_plain():
    pair = Pair(wide, **PAIRS).train(2)
    pair.optimizer = None
    del pair.model.no_sync
    gc.collect()
    torch.save(pair.model, file := io.BytesIO())
    file.seek(0)
    x, _ = batch(5)
    for model in (pair.model, copy.deepcopy(pair.model), torch.load(file, weights_only=False)):
        torch.testing.assert_close(model(x), pair.expected(x))
    _, pair.optimizer = covey.torch.distribute(pair.model, adam(pair.model.parameters()), "allreduce")
    pair.theirs = adam(pair.expected.parameters())
    pair.train(2).check()


def test_a_variable_batch_updates_split_layers_after_each_pass():
    pair = Pair(wide, strategy="hybrid", layout={"4": "columns"})
    head = sgd(pair.expected[4].parameters())
    pair.theirs = sgd([parameter for name, parameter in pair.expected.named_parameters() if not name.startswith("4")])
    for index in range(6):
        pair.backward(*batch(index, 7 + index))
        pair.optimizer.step_split_layers()
        head.step()
        head.zero_grad()
        if index % 3 == 2:
            pair.step()
    pair.check()


def test_a_model_that_is_built_split_does_not_depend_on_the_layout():
    models = []
    for options in (PAIRS, {"strategy": "hybrid"}, {"strategy": "allreduce"}):
        torch.manual_seed(RANK)
        with torch.device("meta"):
            model = nn.Sequential(
                nn.Embedding(300, 200, padding_idx=1),
                nn.LayerNorm(200),
                nn.Linear(200, 301),
                nn.ReLU(),
                nn.Linear(301, 9),
            )
        _, optimizer = covey.torch.distribute(model, adam(model.parameters()), **options)
        assert (optimizer.plan().layers[0].choice == "rows") == (options["strategy"] == "hybrid")
        models.append(model)
        assert_like(model, models[0], 0)
    table, weight = model[0].weight.detach(), model[2].weight.detach()
    assert (table.std().item(), table.mean().item(), table[1].any()) == pytest.approx((1, 0, False), abs=0.02)
    assert (weight.std().item(), weight.max().item()) == pytest.approx((600**-0.5, 200**-0.5), rel=0.02)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mesh": "data:7,model:2"}, f"has 14 places, but there are {SIZE} workers"),
        ({"mesh": f"tp:{SIZE}"}, "no axis named model"),
        ({"layout": "columns"}, "must map names of layers to choices"),
        ({"mesh": "model"}, "each needs a name and a size"),
        ({"mesh": f"a:1,a:{SIZE}"}, "two axes named a"),
        ({"layout": {"up": "rows:data"}}, "unknown mesh axis 'data'; choose from model"),
        ({"layout": {"up": "diagonal"}}, "choose from gradient, mirrored"),
        ({"layout": {"fc": "rows"}}, "no layer has that name; .* are tokens, up, down, head"),
        ({"layout": {"tokens": "columns"}}, "an embedding, which splits by rows"),
        ({"layout": {"up.bias": "rows"}}, "up.bias is not the weight of a plain linear"),
        ({"layout": {"*p": "rows", "u*": "columns"}}, "up has another choice from '.p'"),
        ({"layout": {"up": "rows"}, "strategy": "auto"}, "only strategy hybrid splits"),
        ({"layout": {"up": "factors"}, "combine": "max"}, "needs each worker's whole gradient"),
        ({"compression": "zip"}, "choose from none, bfloat16, int8"),
    ],
)
def test_an_illegal_layout_is_explained(options, words):
    with pytest.raises(covey.Error, match=words):
        Pair(Language, **{"strategy": "hybrid", **options})

"""PowerSGD on every rank's share, against the plain algorithm in one process on the whole batch."""

import covey.torch
import pytest
from reference import RANK, SIZE, Pair, batch, group, loss, own

import torch
from torch import nn

VECTORS = 3
COMPRESSED = ["embedding.weight", "conv.weight", "wide.weight"]


class Net(nn.Module):
    """No width is a whole number of vectors or cache lines, and `wide` takes several threads."""

    def __init__(self):
        super().__init__()
        self.first, self.embedding = nn.Linear(6, 52), nn.Embedding(31, 52)
        self.conv = nn.Conv2d(13, 37, 2).to(memory_format=torch.channels_last)
        self.wide, self.last = nn.Linear(37, 1201), nn.Linear(1201, 3)

    def forward(self, x, *, narrow=False):
        hidden = self.first(x).tanh() + self.embedding((x.abs() * 100).long() % 31).mean(1)
        hidden = self.conv(hidden.view(-1, 13, 2, 2)).flatten(1).tanh()
        return hidden[:, :3] if narrow else self.last(self.wide(hidden).tanh())


def adam(parameters):
    return torch.optim.AdamW(parameters, 0.003, eps=1e-4)


class Compressed(Pair):
    """Covey starts from random vectors, so the reference takes the first approximation from it, and checks it."""

    def __init__(self, make_optimizer=adam, **options):
        options = {"strategy": "allreduce", "compression": "powersgd", "compression_rank": VECTORS, **options}
        super().__init__(Net, make_optimizer, **options)
        self.residuals, self.starts = {}, {}
        self.backward(*batch(99))
        self.optimizer.reduce_gradients()
        for name in COMPRESSED:
            whole, sent = (model.get_parameter(name).grad.flatten(1).clone() for model in (self.expected, self.model))
            left, values, right = torch.linalg.svd(sent, full_matrices=False)
            assert (values > 1e-9 * values[0]).sum() == VECTORS
            torch.testing.assert_close(left[:, :VECTORS] @ left[:, :VECTORS].T @ whole, sent)
            self.residuals[name], self.starts[name] = whole - sent, right[:VECTORS].T
        for name in COMPRESSED:
            self.expected.get_parameter(name).grad.copy_(self.model.get_parameter(name).grad)
        if options.get("clip_norm"):
            nn.utils.clip_grad_norm_(self.expected.parameters(), options["clip_norm"])
        self.step()

    def compress(self):
        for name in COMPRESSED:
            if (gradient := self.expected.get_parameter(name).grad) is None:
                continue
            matrix = gradient.flatten(1) + self.residuals[name]
            left = torch.linalg.qr(matrix @ self.starts[name]).Q
            self.starts[name] = matrix.T @ left
            self.residuals[name] = matrix - left @ self.starts[name].T
            gradient.copy_((matrix - self.residuals[name]).view(gradient.shape))

    def train(self, steps, loss=loss):
        for index in range(steps):
            self.backward(*batch(index), loss)
            self.compress()
            self.step()
        return self


@pytest.mark.parametrize("threads", [1, 3])
def test_it_follows_the_algorithm_and_the_plan_names_it(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    pair = Compressed()
    torch.set_num_threads(before)
    pair.train(6).check()
    chosen = [
        layer.layer.removesuffix(".weight") for layer in pair.optimizer.plan().layers if layer.choice == "powersgd"
    ]
    assert chosen == ["embedding", "conv", "wide"]
    torch.testing.assert_close(
        pair.optimizer.state_dict()["state"], pair.theirs.state_dict()["state"], check_dtype=False
    )


def test_the_result_does_not_depend_on_shares_or_passes():
    pair = Compressed()
    for step, passes in enumerate([(1, 7), (SIZE - 1,), (12, 2, 5), (9,)]):
        for index, rows in enumerate(passes):
            pair.backward(*batch(3 * step + index, rows))
        pair.compress()
        pair.step()
    pair.check()


@pytest.mark.parametrize("how", ["clip_norm", "clip_grad_norm_", "unfused"])
def test_clipping_sees_the_approximation(how):
    make_optimizer = (lambda parameters: torch.optim.NAdam(parameters, eps=1e-4)) if how == "unfused" else adam
    pair = Compressed(make_optimizer, clip_norm=None if how == "clip_grad_norm_" else 0.1)
    for index in range(4):
        pair.backward(*batch(index))
        pair.compress()
        norm = nn.utils.clip_grad_norm_(pair.expected.parameters(), 0.1).item()
        seen = nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1).item() if how == "clip_grad_norm_" else None
        pair.step()
        assert (seen or pair.optimizer.gradient_norm) == pytest.approx(norm)
    pair.check()


@pytest.mark.parametrize("looks", [False, True])
def test_a_gradient_that_is_not_finite_spoils_nothing(looks):
    pair = Compressed().train(2)
    (loss(pair.model, *own(*batch(7))) * (torch.inf if RANK == SIZE - 1 else 1)).backward()
    if looks:  # As a gradient scaler does.
        assert not pair.model.wide.weight.grad.isfinite().all()
    pair.optimizer.step()
    assert not pair.optimizer.applied
    pair.optimizer.zero_grad()
    pair.train(3).check()


def test_a_batch_that_the_loop_rejects_leaves_no_residual():
    def run(factor):
        pair = Compressed()
        (loss(pair.model, *own(*batch(7))) * factor).backward()
        assert pair.model.wide.weight.grad.norm() > 0
        pair.optimizer.zero_grad()
        return pair.train(2).model.state_dict()

    torch.testing.assert_close(run(1), run(1000), atol=0, rtol=0)


def test_workers_whose_clipping_rounds_differently_keep_the_same_bits():
    pair = Compressed()
    for index in range(4):
        pair.backward(*batch(index))
        pair.compress()
        nn.utils.clip_grad_norm_(pair.expected.parameters(), 0.1)
        nn.utils.clip_grad_norm_(pair.model.parameters(), 0.1 + RANK * 1e-13)
        pair.step()
    pair.check()


def test_a_rank_at_which_nothing_is_compressed_is_logged(capfd):
    Pair(compression="powersgd", compression_rank=256).train(1).check()
    assert ("all parameters travel uncompressed" in capfd.readouterr().err) == (RANK == 0)


def test_a_layer_that_is_not_used_keeps_its_weights_and_its_residual():
    pair = Compressed().train(2)
    pair.train(2, lambda model, x, y: nn.functional.cross_entropy(model(x, narrow=True), y))
    pair.train(2).check()


EDITS = {
    "none": lambda parameters: None,
    "keeps the rank": lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.1),
    "raises the rank": lambda parameters: nn.utils.clip_grad_value_(parameters, 1e-3),
}


@pytest.mark.parametrize("edit", EDITS)
def test_workers_that_stand_in_give_their_residuals_and_take_the_edits(edit):
    pair = Compressed().train(2)
    for index in range(3):
        for model in (pair.expected, pair.model) if RANK == 0 else (pair.expected,):
            loss(model, *batch(index)).backward()
            if model is pair.expected:
                pair.compress()
            EDITS[edit](model.parameters())
            optimizer = pair.theirs if model is pair.expected else pair.optimizer
            optimizer.step()
            optimizer.zero_grad()
    pair.optimizer.join()
    pair.check()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_gradient_of_low_enough_rank_arrives_exactly(dtype):
    """Under `auto`, and so across a change of plan. Eleven rows make a gradient of rank 11 at most."""
    pair = Pair(dtype=dtype, compression="powersgd", compression_rank=13)
    assert [layer.choice for layer in pair.optimizer.plan().layers].count("powersgd") == 1
    pair.train(6, lambda model, x, y: loss(model, x.to(dtype), y)).check(1e-5 if dtype == torch.float32 else 1e-9)


def test_a_load_starts_afresh(folder):
    def run():
        covey.torch.load(folder, pair.model, pair.optimizer)
        for index in range(3):
            pair.backward(*batch(index))
            pair.step()
        return [parameter.detach().clone() for parameter in pair.model.parameters()]

    pair = Compressed().train(2)
    covey.torch.save(folder, pair.model, pair.optimizer)
    group.barrier()
    torch.testing.assert_close(run(), run(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": "powersgd", "compression_rank": 0}, "compression_rank is 0; it must be from 1 to 256"),
        ({"compression": "powersgd", "compression_rank": 2.5}, "it must be a whole number"),
        ({"compression": "int8", "compression_rank": 4}, "compression_rank is for compression powersgd"),
    ],
)
def test_a_rank_that_cannot_be_is_refused(options, message):
    with pytest.raises(covey.Error, match=message):
        Pair(**options)

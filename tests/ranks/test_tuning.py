"""The planner, moving shares and compression, on a real job."""

import time

import covey.torch
import pytest
from reference import RANK, SIZE, Pair, batch, group, loss

import torch
from torch import nn


def heavy():
    return nn.Sequential(
        nn.Linear(6, 700), nn.ReLU(), nn.Linear(700, 900), nn.ReLU(), nn.Linear(900, 800), nn.Tanh(), nn.Linear(800, 3)
    )


@pytest.mark.parametrize("strategy", ["auto", "hybrid"])
def test_the_plan_takes_over_after_three_steps_and_changes_no_result(strategy):
    pair = Pair(heavy, torch.optim.Adam, strategy=strategy).train(2)
    assert {layer.choice for layer in pair.optimizer.plan().layers} == {"gradient"}
    with pytest.raises(covey.Error, match="needs 3 steps"):
        pair.optimizer.plan(workers=8)
    pair.train(4).check()
    plan = pair.optimizer.plan()
    assert {layer.layer: layer.choice for layer in plan.layers}["2"] != "gradient"
    assert plan.seconds > 0

    slow, fast = (pair.optimizer.plan(workers=32, link=link) for link in ("10mbit", "100 Gbit/s"))
    assert slow.seconds > max(fast.seconds, slow.seconds_alone)
    assert "32 workers at 10.0 Mbit/s" in str(slow)
    assert "times as slow" in slow.verdict
    assert str(slow).startswith(f"{slow.verdict}\n{slow.advice}\n")


def test_a_plan_answers_what_ifs_and_changes_nothing():
    pair = Pair(heavy).train(3)
    with pytest.raises(covey.Error, match="batch_size needs the present one"):
        pair.optimizer.plan(batch_size=64)
    pair = Pair(heavy, dtype=torch.float32)
    for x, y in covey.torch.Loader(torch.utils.data.TensorDataset(*batch(0, 48)), 12):
        loss(pair.model, x.float(), y).backward()
        pair.step()
    before = str(pair.optimizer.plan())

    def plan(**changes):
        return pair.optimizer.plan(workers=2, link="10mbit", **changes)

    weights = sum(parameter.nbytes for parameter in pair.model.parameters())
    whole = plan(strategy="allreduce").bytes
    assert whole == pytest.approx(2 * weights, rel=0.06)
    assert plan(strategy="allreduce", compression="int8").bytes == pytest.approx(whole / 4, rel=0.05)
    assert plan(strategy="local-sgd", local_steps=10).bytes == pytest.approx(whole / 10, rel=0.01)
    factors_of_a_row = 4 * (700 + 900 + 900 + 800)
    assert plan(batch_size=24).bytes - plan().bytes == pytest.approx(12 * factors_of_a_row, rel=0.06)
    assert plan(batch_size=1200).seconds_alone > 10 * plan().seconds_alone
    assert pair.optimizer.plan(batch_size=24).link_rate == pair.optimizer.plan().link_rate
    for changes, cause in (
        ({"strategy": "downpour"}, "and not downpour"),
        ({"strategy": "pipeline"}, "forward_backward"),
        ({"strategy": "local-sgd", "compression": "powersgd"}, "powersgd is for"),
        ({"compression": "zip"}, "compression"),
        ({"local_steps": 4}, "local_steps is a setting of"),
        ({"batch_size": 0}, "batch_size is 0"),
    ):
        with pytest.raises(covey.Error, match=cause):
            plan(**changes)
    assert str(pair.optimizer.plan()) == before


@pytest.mark.parametrize("processes", [0, 1])
def test_shares_follow_speed_and_every_sample_counts_once(processes):
    """Rank 0 is slow for two epochs, and then the last rank is. Only rank 0's loader fetches ahead."""
    pair, size = Pair(), 8 * SIZE
    x, y = batch(0, 8 * size)
    loader = covey.torch.Loader(torch.utils.data.TensorDataset(x, y), size, num_workers=processes if RANK == 0 else 0)
    rows = []
    for epoch in loader.epochs(4):
        for share, *whole in zip(loader, x.split(size), y.split(size), strict=True):
            is_slow = (0 if epoch < 2 else SIZE - 1) == RANK
            time.sleep((0.03 if is_slow else 0.005) * len(share[0]))
            loss(pair.model, *share).backward()
            loss(pair.expected, *whole).backward()
            pair.step()
        rows.append(group.all_gather(len(share[0])).tolist())
    pair.check()
    assert rows[1][0] < min(8, rows[1][-1])
    assert rows[3][-1] < min(8, rows[3][0])


@pytest.mark.parametrize("looks", [False, True])
@pytest.mark.parametrize("form", ["bfloat16", "int8"])
def test_compression_makes_up_for_what_it_drops(form, looks):
    """One huge gradient sets each run's scale, beside which the others round to nothing at first."""
    model = nn.ParameterList([torch.zeros(4096)])
    _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 0.01), compression=form)
    gradient = torch.full((4096,), 1.003).index_fill(0, torch.arange(0, 4096, 16), 400)
    for step in range(100):
        (model[0] * gradient).sum().backward()
        if looks:
            optimizer.reduce_gradients()
        optimizer.step()
        optimizer.zero_grad()
        if step == 0:
            assert not torch.allclose(model[0], -0.01 * gradient, rtol=1e-4)
    torch.testing.assert_close(model[0].detach(), -gradient, atol=0.04 if form == "int8" else 2e-4, rtol=1e-4)
    assert torch.equal(model[0], group.broadcast(model[0].detach().clone()))

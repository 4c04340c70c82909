"""A script that knows nothing of Covey but its name."""

import copy
import gc
import weakref

import pytest
import torch.distributed as dist
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import torch
from torch import nn

dist.init_process_group("covey")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS = list(range(SIZE))


@pytest.mark.parametrize("zero", [False, True])
@pytest.mark.parametrize("members", [RANKS, RANKS[-2:]], ids=["all", "a subgroup"])
def test_ddp_matches_one_process(zero, members):
    group = None if members is RANKS else dist.new_group(members)
    if RANK not in members:
        return
    torch.manual_seed(0)
    expected = nn.Sequential(nn.Linear(8, 700), nn.Tanh(), nn.Linear(700, 700), nn.Linear(700, 2)).double()
    expected.register_parameter("unused", nn.Parameter(torch.ones(2)))
    model = DistributedDataParallel(
        copy.deepcopy(expected), process_group=group, bucket_cap_mb=1, find_unused_parameters=True
    )
    theirs = torch.optim.SGD(expected.parameters(), 0.01, momentum=0.9)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    if zero:
        optimizer = ZeroRedundancyOptimizer(list(model.parameters())[1:], torch.optim.SGD, group, lr=0.01, momentum=0.9)
    for _ in range(4):
        x = torch.randn(len(members), 3, 8).double()
        model(x[members.index(RANK)]).square().mean().backward()
        expected(x).square().mean().backward()
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
    torch.testing.assert_close(model.module.state_dict(), expected.state_dict())
    if zero:
        optimizer.consolidate_state_dict()
        assert members[0] != RANK or len(optimizer.state_dict()["state"]) == 6


def test_a_work_lives_until_it_is_waited_for_as_older_ddp_needs():
    work = weakref.ref(dist.group.WORLD.allreduce([torch.ones(1)]))
    for _ in range(40):
        dist.barrier()
    gc.collect()
    assert work().wait()
    dist.barrier()
    gc.collect()
    assert work() is None


def test_reductions():
    values = torch.arange(1, SIZE + 1)
    for op, expected in (
        (dist.ReduceOp.SUM, values.sum()),
        (dist.ReduceOp.MAX, SIZE),
        (dist.ReduceOp.PRODUCT, values.prod()),
    ):
        strided = torch.full((2, 3), RANK + 1.0).T
        dist.all_reduce(strided, op)
        assert strided.eq(expected).all()
        own = torch.tensor([RANK + 1])
        dist.reduce(own, 1, op)
        assert RANK != 1 or own == expected
        dist.reduce_scatter(own, [torch.tensor([RANK + 1])] * SIZE, op)
        assert own == expected
    [mean] = dist.all_reduce(torch.tensor(RANK * 2.0), dist.ReduceOp.AVG, async_op=True).get_future().wait()
    assert mean == SIZE - 1


def test_moving_tensors_and_objects():
    own, whole = torch.tensor([RANK]), torch.zeros(SIZE, dtype=torch.long)
    dist.all_gather_into_tensor(whole, own)
    assert whole.tolist() == RANKS
    dist.scatter(own, list((whole * 2).split(1)) if RANK == 1 else None, src=1)
    assert own == 2 * RANK
    received = torch.zeros(SIZE * (RANK + 1))
    dist.all_to_all_single(
        received, torch.full((sum(RANKS) + SIZE,), RANK * 1.0), [RANK + 1] * SIZE, [rank + 1 for rank in RANKS]
    )
    assert received.tolist() == [rank for rank in RANKS for _ in range(RANK + 1)]
    objects = [None] * SIZE
    dist.all_gather_object(objects, "x" * RANK)
    assert objects == ["x" * rank for rank in RANKS]
    dist.gather_object(RANK, objects if RANK == 0 else None)
    assert RANK > 0 or objects == RANKS
    pending = dist.irecv(own, (RANK - 1) % SIZE)
    dist.send(torch.tensor([RANK]), (RANK + 1) % SIZE)
    pending.wait()
    assert own == (RANK - 1) % SIZE
    dist.barrier()


def test_covey_s_own_group_beside_it_and_a_second_start():
    import covey

    assert covey.init().all_reduce(1) == SIZE
    dist.destroy_process_group()
    dist.init_process_group("covey")
    dist.all_reduce(one := torch.ones(1))
    assert one == SIZE

"""A script that knows nothing of Covey but its name."""

import copy
import gc
import itertools
import os
import weakref
from pathlib import Path

import pytest
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import torch
from torch import nn

if torch.__version__ < "2.7":  # Those releases do not look for a back end among the installed packages.
    import covey.torch  # noqa: F401

dist.init_process_group("covey")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
RANKS = list(range(SIZE))
needs_pytorch_2_6 = pytest.mark.skipif(torch.__version__ < "2.6", reason="PyTorch 2.5 has another API for it")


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


def mlp():
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(6, 5 * SIZE), nn.Tanh(), nn.Linear(5 * SIZE, 6)) for _ in range(SIZE))
    return nn.Sequential(*blocks).double()


def train(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(3):
        loss_of(model, torch.randn(SIZE, 4, 6, generator=torch.Generator().manual_seed(step)).double()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def whole_loss(model, x):
    return model(x).square().mean()


@needs_pytorch_2_6
def test_fsdp2_matches_one_process_and_its_checkpoints_load_anywhere():
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
    from torch.distributed.fsdp import fully_shard

    model, mesh = mlp(), init_device_mesh("cpu", (SIZE,))
    for part in [*model, model]:
        fully_shard(part, mesh=mesh)
    train(model, lambda model, x: whole_loss(model, x[RANK]))
    expected, whole = train(mlp(), whole_loss).state_dict(), StateDictOptions(full_state_dict=True)
    torch.testing.assert_close(get_model_state_dict(model, options=whole), expected)

    folder = Path(os.environ["TEST_FOLDER"])
    checkpoint.save(model.state_dict(), checkpoint_id=folder / "now")
    checkpoint.async_save(model.state_dict(), checkpoint_id=folder / "later").result()
    for name in ("now", "later"):
        checkpoint.load(loaded := mlp().state_dict(), checkpoint_id=folder / name)
        torch.testing.assert_close(loaded, expected)
    given = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_model_state_dict(model, mlp().state_dict() if RANK == 0 else {}, options=given)
    torch.testing.assert_close(get_model_state_dict(model, options=whole), mlp().state_dict())


def test_dtensors_and_tensor_parallelism():
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    mesh, whole = init_device_mesh("cpu", (SIZE,)), torch.arange(35.0).view(5, 7)
    for source, target in itertools.product([Shard(0), Shard(1), Replicate()], repeat=2):
        assert distribute_tensor(whole, mesh, [source]).redistribute(mesh, [target]).full_tensor().equal(whole)
    assert DTensor.from_local(whole, mesh, [Partial()]).redistribute(mesh, [Shard(0)]).full_tensor().equal(SIZE * whole)

    styles = {"0": ColwiseParallel, "2": RowwiseParallel}
    model = mlp()
    for block in model:
        parallelize_module(block, mesh, {name: style() for name, style in styles.items()})
    train(model, whole_loss)
    weights = {name: value.full_tensor() for name, value in model.state_dict().items()}
    torch.testing.assert_close(weights, train(mlp(), whole_loss).state_dict())


@needs_pytorch_2_6
@pytest.mark.parametrize("schedule", ["ScheduleGPipe", "Schedule1F1B"])
def test_pytorch_s_pipelines(schedule):
    from torch.distributed import pipelining

    block, expected, x = mlp()[RANK], mlp(), torch.randn(2 * SIZE, 6).double()
    stage = pipelining.PipelineStage(block, RANK, SIZE, torch.device("cpu"))
    getattr(pipelining, schedule)(stage, SIZE, nn.functional.mse_loss).step(*[x] * (RANK == 0), target=x)
    nn.functional.mse_loss(expected(x), x).backward()
    torch.testing.assert_close(*([one.grad for one in part.parameters()] for part in (block, expected[RANK])))
    dist.monitored_barrier()


def test_a_back_end_that_pytorch_drops_is_named(capfd):
    dist.destroy_process_group()
    dist.init_process_group("cpu:covey,cuda:gloo")
    dist.all_reduce(torch.ones(1))
    assert ("has dropped cuda:gloo" in capfd.readouterr().err) == (RANK == 0)


def test_covey_s_own_group_beside_it_and_a_second_start():
    import covey

    assert covey.init().all_reduce(1) == SIZE
    dist.destroy_process_group()
    dist.init_process_group("covey")
    dist.all_reduce(one := torch.ones(1))
    assert one == SIZE

"""Children that are forked after covey.init()."""

import textwrap

import pytest
from jobs import free_port, run

START = """
import multiprocessing, os, sys, covey

def in_children(work, count=2):
    children = [multiprocessing.get_context("fork").Process(target=work, args=[rank]) for rank in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join()
    assert [child.exitcode for child in children] == [0] * count

def become(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="localhost", MASTER_PORT=sys.argv[1])

def refusal(action):
    try:
        action()
    except covey.Error as error:
        return str(error)
    raise AssertionError("it was not refused")
"""


def python(script):
    return ["python", "-c", START + textwrap.dedent(script), free_port()]


def test_children_with_ranks_of_their_own_train_together():
    script = """
    import time, torch, covey.torch
    inherited, rows = covey.init(), torch.arange(8.0).view(8, 1)
    early_loader = covey.torch.Loader(rows, 8)
    early_model = torch.nn.Linear(1, 1)
    _, early_optimizer = covey.torch.distribute(early_model, torch.optim.SGD(early_model.parameters()))

    def work(rank):
        assert "call distribute() after the fork" in refusal(early_optimizer.step)
        become(rank)
        assert "use the group that init() returns there" in refusal(inherited.barrier)
        model = torch.nn.Linear(1, 300, bias=False)
        torch.nn.init.zeros_(model.weight)
        _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters(), 1, momentum=0.5))
        assert "made before this process had its RANK" in refusal(lambda: next(iter(early_loader)))
        for x in covey.torch.Loader(rows, 8):
            assert len(x) == 4
            model(x).sum(1).mean().backward()
            optimizer.step()
        assert model.weight.eq(-3.5).all()
        if rank == 0:  # The other has ended by now, but for its part of the state.
            time.sleep(0.5)
            assert optimizer.state[model.weight]["momentum_buffer"].eq(3.5).all()

    in_children(work)
    assert covey.init() is inherited and inherited.all_reduce(1) == 1
    """
    run(*python(script))


def test_a_process_that_was_alone_joins_once_it_has_a_rank(start):
    """As under multiprocessing's spawn, which imports the script again before it calls the worker's function."""
    command = python("covey.init()\nbecome(sys.argv[2])\nprint('sum', covey.init().all_reduce(21))")
    for process in [start(*command, rank) for rank in range(2)]:
        assert "sum 42" in process.finish()


@pytest.mark.parametrize("transport", ["auto", "mpi"])
def test_a_child_of_a_rank_knows_its_place_and_leaves_the_job_alone(transport):
    script = """
    group = covey.init()
    place = group.rank, group.size

    def work(_):
        assert (covey.init().rank, covey.init().size) == place
        for action in (covey.init().barrier, lambda: group.abort("no")):
            assert f"forked from rank {group.rank}" in refusal(action)

    in_children(work, 1)
    for status in (0, 3):
        if os.fork() == 0:
            sys.exit(status)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == status
    print("sum", group.all_reduce(21))
    """
    variables = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
    done = run("covey", "run", "-n", 2, "--transport", transport, "--", *python(script), env=variables)
    assert done.stdout.count("sum 42") == 2


def test_a_data_loader_s_workers_may_ask_for_their_rank():
    script = """
    import torch, covey.torch

    class Ranks(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return covey.init().rank

    group = covey.init()
    batches = list(covey.torch.Loader(Ranks(), 4, num_workers=1, multiprocessing_context="fork"))
    assert torch.cat(batches).tolist() == [group.rank] * 4
    print("sum", group.all_reduce(21))
    """
    assert run("covey", "run", "-n", 2, "--", *python(script)).stdout.count("sum 42") == 2

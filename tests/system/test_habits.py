"""Generated programs against one process, and the habits that need a whole script."""

import os
import textwrap

import pytest
from jobs import ROOT, run

PROGRAMS = ROOT / "tests" / "support" / "programs.py"


def run_programs(workers, transport, first, count):
    done = run(
        "covey", "run", "-n", workers, "--", "python", PROGRAMS, first, count, env={"COVEY_TRANSPORT": transport}
    )
    assert done.stdout.count(f"{count} programs gave the result of one process") == workers


@pytest.mark.parametrize(("workers", "transport", "count"), [(1, "auto", 50), (2, "auto", 150), (3, "tcp", 100)])
def test_generated_programs(workers, transport, count):
    run_programs(workers, transport, 0, count)


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "transport"), [(1, "auto"), (2, "auto"), (2, "tcp"), (3, "auto"), (3, "tcp")])
def test_many_generated_programs(workers, transport):
    count = int(os.environ.get("PROGRAMS", "1000")) // 5
    first = 1000 + count * (transport == "tcp")
    for start in range(first, first + count, 1000):
        run_programs(workers, transport, start, min(1000, first + count - start))


def run_script(text, folder, status=0):
    (folder / "script.py").write_text("import copy, time, torch, covey.torch\n" + textwrap.dedent(text))
    return run("covey", "run", "-n", 2, "--", "python", folder / "script.py", status=status)


def test_ddp_around_a_distributed_model_is_harmless_and_a_plain_loader_is_mentioned(tmp_path):
    script = """
        torch.distributed.init_process_group("gloo")
        rank, DDP = torch.distributed.get_rank(), torch.nn.parallel.DistributedDataParallel
        torch.manual_seed(rank)
        model = torch.nn.Linear(1, 1)
        _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters()))
        for x in torch.utils.data.DataLoader(torch.arange(64.0).view(-1, 1), 16, shuffle=True):
            model(x).mean().backward()
            optimizer.step()

        for wraps_first in (False, True):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Tanh(), torch.nn.Linear(9, 1)).double()
            alone, wrapped = copy.deepcopy(model), DDP(model) if wraps_first else None
            optimizer, theirs = (torch.optim.SGD(one.parameters(), 0.1) for one in (model, alone))
            covey.torch.distribute(model, optimizer, layout={"0": "factors"})
            wrapped = wrapped or DDP(model, gradient_as_bucket_view=True)
            for x in torch.randn(6, 7, 9).double():
                optimizer.set_samples(len(x[rank::2]))
                for one, its, rows in ((wrapped, optimizer, x[rank::2]), (alone, theirs, x)):
                    one(rows).square().mean().backward()
                    its.step()
                    its.zero_grad()
            torch.testing.assert_close(model.state_dict(), alone.state_dict())
    """
    assert run_script(script, tmp_path).stderr.count("train on the same rows") == 1


def test_an_error_after_the_shares_have_moved_names_the_cure(tmp_path):
    script = """
        model = torch.nn.Linear(1, 1)
        _, optimizer = covey.torch.distribute(model, torch.optim.SGD(model.parameters()), "allreduce")
        other = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
        for options, state in (({"multiple_of": 4}, 0), ({}, torch.zeros(12, 1))):
            for x in covey.torch.Loader(torch.ones(24 * 40, 1), 24, **options):
                assert len(x) % 4 == 0 or not options
                time.sleep(len(x) * 0.004 * covey.init().rank)
                model(x + state).mean().backward()
                optimizer.step()
                other.step()
                if len(x) != 12:
                    break
            print("moved to", len(x))
    """
    done = run_script(script, tmp_path, status=1)
    assert "[1] moved to 4" in done.stdout
    assert "share of each batch moved from 12 rows to" in done.stderr
    assert "shares=" in done.stderr
    assert "SGD steps parameters that have not been through" in done.stderr

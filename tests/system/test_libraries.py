"""Trainer, Accelerate and Lightning give on several workers what they give alone. The runs are in tests/libraries."""

import ast
import json
import os
import re

import pytest
from jobs import ROOT, run
from marks import slow_but

import torch

LIBRARIES = ("trainer", "accelerate", "lightning")
MAIN = "tokens_accumulation_clipping_and_evaluation"


def script_of(library):
    return ROOT / "tests" / "libraries" / f"{library}_runs.py"


def runs_of(library):
    functions = [node for node in ast.parse(script_of(library).read_text()).body if isinstance(node, ast.FunctionDef)]
    return [one.name for one in functions if not (one.args.args or one.args.kwarg or one.name == "with_faults")]


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """Gives the folder with the results of those runs in one process without Covey."""
    folders = {}

    def folder_of(library, names, **variables):
        key = (library, *names, *variables.values())
        if key not in folders:
            folder = tmp_path_factory.mktemp("plain")
            run("python", script_of(library), "plain", folder, *names, env={"OMP_NUM_THREADS": 1, **variables})
            folders[key] = folder
        return folders[key]

    return folder_of


def assert_alike(folder, plain, names, ranks):
    for name in names:
        for rank in ranks:
            ours, theirs = torch.load(folder / f"{name}-{rank}.pt"), torch.load(plain / f"{name}-0.pt")
            for result in (ours, theirs) if rank > 0 else ():
                result.pop("on_the_chief", None)
            where = f"{name}, on rank {rank}: "
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, msg=where.__add__)


@pytest.mark.parametrize("library", LIBRARIES)
def test_the_usual_loop_matches_one_process(library, alone, start, tmp_path):
    job = start("covey", "run", "-n", 2, "--", "python", script_of(library), "pipeline", tmp_path, MAIN)
    plain, output = alone(library, [MAIN]), job.finish()
    assert_alike(tmp_path, plain, [MAIN], range(2))
    assert ("pipeline for 2 workers" in output) == (library != "accelerate")
    assert "same random seed" not in output
    assert "without Covey" not in output


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "strategy"), [(2, "auto"), (3, "pipeline")])
@pytest.mark.parametrize("library", LIBRARIES)
def test_every_run_matches_one_process(library, workers, strategy, alone, start, tmp_path):
    names = runs_of(library)
    job = start("covey", "run", "-n", workers, "--", "python", script_of(library), strategy, tmp_path, *names)
    plain = alone(library, names)
    job.finish()
    assert_alike(tmp_path, plain, names, range(workers))


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_so_does_every_run_with_the_oldest_versions(library, alone, start, tmp_path):
    names, variables = runs_of(library), {"PYTHONPATH": f"{os.environ['OLDEST_LIBRARIES']}:{os.environ['PYTHONPATH']}"}
    job = start(
        "covey", "run", "-n", 2, "--", "python", script_of(library), "pipeline", tmp_path, *names, env=variables
    )
    plain = alone(library, names, **variables)
    job.finish()
    assert_alike(tmp_path, plain, names, range(2))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("library", LIBRARIES)
def test_the_planner_s_choice_on_a_slow_link_matches_one_process(library, workers, alone, make_hosts, start, tmp_path):
    hosts, variables = make_hosts(workers), {"TEST_WIDTH": 256}
    for index in range(workers):
        hosts.cap(index, "200mbit")
    command = ["python", script_of(library), "auto", tmp_path, MAIN]
    ranks = hosts.start_ranks(start, *command, env=variables | {"OMP_NUM_THREADS": 1})
    output = "".join(rank.finish() for rank in ranks)
    assert_alike(tmp_path, alone(library, [MAIN], **variables), [MAIN], range(workers))
    assert re.search("sufficient factors" if library == "accelerate" else "pipeline for|idle", output), output


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
def test_an_asynchronous_strategy_ends_with_the_same_weights_on_all_workers(library, tmp_path):
    run("covey", "run", "-n", 2, "--", "python", script_of(library), "local-sgd", tmp_path, MAIN)
    first, second = (torch.load(tmp_path / f"{MAIN}-{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("strategy", "faults", "restarts"),
    [
        ("auto", [[0, 4, "on_evaluate"], [1, 9, "on_substep_end"]], 0),
        ("auto", [[1, 6, "on_epoch_end"], [0, 12, "on_save"]], 0),
        ("pipeline", [[0, 4, "on_step_end"], [2, 15, "on_pre_optimizer_step"]], 0),
        ("pipeline", [[0, 3, "on_step_begin"]], 1),
    ],
    ids=["in an evaluation and a step", "between epochs and in a save", "stages", "with a replacement"],
)
def test_a_trainer_outlives_lost_workers(strategy, faults, restarts, alone, start, tmp_path):
    variables = {"TEST_FAULTS": json.dumps(faults), "TEST_AWAITED": 3 * restarts}
    launcher = ["covey", "run", "-n", 3, "--min", 1, "--restarts", restarts, "--"]
    job = start(*launcher, "python", script_of("trainer"), strategy, tmp_path, "with_faults", env=variables)
    plain, output = alone("trainer", ["with_faults"]), job.finish()
    assert len(list(tmp_path.glob("fault *"))) == len(faults)
    lost = set() if restarts else {rank for rank, _, _ in faults}
    assert_alike(tmp_path, plain, ["with_faults"], {0, 1, 2} - lost)
    assert not restarts or "going on with 3 workers" in output
    saved = {path.parent.name for path in tmp_path.glob("rank*/faults/*/trainer_state.json")}
    assert saved == {path.name for path in (plain / "rank0" / "faults").iterdir()}


RESUMED = """
import sys, lightning, torch, covey.lightning
class Line(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
    def training_step(self, rows):
        return (self.weight - rows).square().mean()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, 0.5)
quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
trainer = lightning.Trainer(strategy=covey.lightning.CoveyStrategy(), max_epochs=2, **quiet)
trainer.fit(module := Line(), torch.utils.data.DataLoader(torch.arange(12.0), 3), ckpt_path=sys.argv[1])
print("weight", module.weight.item())
"""


@pytest.mark.parametrize("workers", slow_but(1, every=[1, 3]))
def test_a_stored_lightning_checkpoint_resumes_with_its_global_batch(workers):
    """Two workers saved it after the first epoch."""
    stored = ROOT / "tests" / "fixtures" / "lightning-v1.ckpt"
    output = run("covey", "run", "-n", workers, "--", "python", "-c", RESUMED, stored).stdout
    weight = velocity = 0
    for mean_of_batch in (2.5, 8.5) * 2:
        velocity = 0.5 * velocity + 2 * (weight - mean_of_batch)
        weight -= 0.1 * velocity
    assert [float(found) for found in re.findall(r"weight (\S+)", output)] == [pytest.approx(weight)] * workers


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"train.py": "from transformers import Trainer\nTrainer()"}, "covey.transformers.distribute(trainer)"),
        ({"train.py": "\ufeffimport os, trl as t\r\nt.SFTTrainer()"}, "covey.transformers.distribute(trainer)"),
        ({"train.py": "from loop import go", "loop.py": "import accelerate, train\nAccelerator()"}, "covey.accelerate"),
        ({"train.py": "import transformers\nimport lightning.pytorch as L\nL.Trainer()"}, "CoveyStrategy"),
        ({"train.py": "import trl\ntrl.SFTTrainer()\n# covey.transformers.distribute(trainer)"}, "covey.transformers"),
        ({"train.py": "import trl, covey.transformers\ntrl.SFTTrainer()"}, "covey.transformers.distribute(trainer)"),
        ({"train.py": "import trl, covey\ncovey.transformers.distribute(trl.SFTTrainer())"}, None),
        ({"train.py": "from transformers import AutoModel\n" + "x" * 1_000_000}, None),
    ],
)
def test_a_script_without_the_adapter_is_told(files, advice, tmp_path):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    errors = run("covey", "run", "-n", 2, "--", "true", "train.py", cwd=tmp_path).stderr
    assert errors.count("train.py uses") == bool(advice)
    assert not advice or advice in errors


def test_an_untested_version_is_refused_by_name(tmp_path):
    (tmp_path / "lightning-9.1.0.dist-info").mkdir()
    (tmp_path / "lightning-9.1.0.dist-info" / "METADATA").write_text("Name: lightning\nVersion: 9.1.0\n")
    variables = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    errors = run("python", "-c", "import covey; covey.lightning", env=variables, status=1).stderr
    assert 'Covey has not been tested with lightning 9.1.0; run: pip install "lightning>=2.5,<2.7"' in errors

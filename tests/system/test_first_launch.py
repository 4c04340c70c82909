"""The README's way from a wheel to a job on three machines as people have them."""

import re
import shlex
import shutil
import sys
import tempfile
import time
from pathlib import Path

import pytest
from household import Household, give_to_user
from jobs import BUILD_SECONDS, ROOT, find_conda, run

SMALL_MODEL = """
import sys, transformers as t
t.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(sys.argv[1])
t.GPT2LMHeadModel(t.GPT2Config(n_layer=2, n_embd=64, n_head=2)).save_pretrained(sys.argv[1])
"""
LAUNCH = """
source venv/bin/activate && cd project
covey run --hosts localhost,host1,host2 --sync . --min 2 -- python trainer_lora.py text --model model
"""


@pytest.fixture
def public_folder():
    """Other users cannot enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o755)
        yield Path(name)


@pytest.mark.slow
def test_a_closed_host_a_bare_one_and_one_behind_nat(public_folder, portable_wheel, make_hosts, start):
    hosts, python, wheels = make_hosts(3), public_folder / "python" / "bin", public_folder / "wheels"
    run(
        find_conda(),
        "create",
        "--yes",
        "--prefix",
        python.parent,
        "--override-channels",
        "-c",
        "conda-forge",
        "python=3.13",
        "pip",
        env={"CONDA_ALWAYS_COPY": "true"},
    )
    packages = ["torch", "transformers<5.28", "accelerate<1.17", "peft"]
    run(
        python / "pip",
        "download",
        "--dest",
        wheels,
        portable_wheel,
        *packages,
        env={"PYTHONPATH": ""},
        timeout=BUILD_SECONDS,
    )
    hosts.close(0)
    hosts.put_behind_nat(2)
    household = Household(hosts, start, public_folder, python, wheels)

    project = household.home(0) / "project"
    run(sys.executable, "-c", SMALL_MODEL, project / "model")
    shutil.copy(ROOT / "examples" / "trainer_lora.py", project)
    (project / "text").write_text("".join(f"Worker {n} trains{' and trains' * (n % 5)}.\n" for n in range(96)))
    give_to_user(project)
    install = f"python -m venv venv && venv/bin/pip install {wheels / portable_wheel.name} {shlex.join(packages)}"
    run(*household.shell(0, install), timeout=BUILD_SECONDS)

    first = start(*household.shell(0, "export COVEY_FAULT=step-agreed:2:6:kill" + LAUNCH))
    assert first.wait(BUILD_SECONDS) == 0, first.output
    assert first.output.count("building the job's Python environment") == 2
    assert "host0 and host2 through host1" in first.output
    assert "going on with 2 workers" in first.output
    before, after = map(float, re.search(r"the loss went from (\S+) to (\S+)", first.output).groups())
    assert after < before
    assert (project / "runs" / "lora" / "adapter_model.safetensors").exists()

    shutil.rmtree(project / "runs")
    began, second = time.monotonic(), start(*household.shell(0, LAUNCH))
    second.wait_for("plan for 3 workers")
    print(f"the second launch had taken three steps after {time.monotonic() - began:.1f} s")
    assert not re.search("building|copying Covey", second.finish())

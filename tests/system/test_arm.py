"""The core for aarch64, under emulation."""

import os
import shutil
import subprocess

import pytest
from jobs import ROOT, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        os.geteuid() != 0 and not shutil.which("qemu-aarch64"), reason="only as root does ./dev install the emulator"
    ),
]
PROGRAMS = ROOT / "build" / "arm" / "bin"


@pytest.fixture(scope="module")
def emulator():
    subprocess.run([ROOT / "dev", "build", "arm"], check=True)  # With no time limit: from cold it takes many minutes.
    return ["qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu"]


def test_the_core(emulator):
    done = run(*emulator, PROGRAMS / "core_tests", "--gtest_brief=1", timeout=3600)
    assert "[  PASSED  ]" in done.stdout


def test_an_x86_and_an_arm_rank_end_with_the_same_bits(emulator):
    def hashes(*command):
        lines = run("covey", "run", "-n", 2, "--", *command, env={"COVEY_TRANSPORT": "tcp"}).stdout.splitlines()
        return [[line[4:] for line in lines if line.startswith(f"[{rank}]")] for rank in range(2)]

    expected, _ = hashes("probe", "bits")
    assert len(set(expected)) == 7
    by_rank = ["sh", "-c", '[ $RANK = 1 ] && exec "$@" bits; exec probe bits', "sh"]
    on_x86, on_arm = hashes(*by_rank, *emulator, PROGRAMS / "probe")
    assert on_x86 == on_arm
    del on_arm[2], expected[2]  # PowerSGD's factors, which each worker makes of its own gradient, depend on its CPU.
    assert on_arm == expected

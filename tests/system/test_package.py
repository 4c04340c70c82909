"""Each way of installing, into a new environment outside the checkout."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from jobs import ROOT, run

BUILD_SECONDS = 3600  # A build from nothing takes over ten minutes on two cores.
# One write a rank, since mpirun interleaves the pieces of a print.
JOB = """
import sys, covey, numpy
sys.stdout.write(f"{covey.init().all_reduce(numpy.ones(1))[0]} {covey.__file__}\\n")
"""


@pytest.fixture
def environment(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", shutil.which("ccache"))
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv" / "bin"


def check_a_job(environment):
    job = [environment / "covey", "run", "-n", 2, "--", "python", "-c", JOB]
    lines = run(*job, env={"PATH": f"{environment}:/usr/bin:/bin"}, cwd=environment).stdout.splitlines()
    assert [f" 2.0 {environment.parent}" in line for line in lines] == [True, True]


@pytest.mark.slow
def test_a_wheel_carries_what_it_needs(environment, tmp_path):
    # With the release build's flags and depth of folder, ccache has most of it already.
    settings = ["-Cbuild-dir=build/wheel", "-Ccmake.define.COVEY_DEVELOPER=ON", "-Ccmake.define.COVEY_MPI=ON"]
    shutil.rmtree(ROOT / "build" / "wheel", ignore_errors=True)
    run(environment / "pip", "wheel", "--no-deps", *settings, ROOT, cwd=tmp_path, timeout=BUILD_SECONDS)
    [wheel] = tmp_path.glob("covey-*.whl")
    assert {"covey/_core.pyi", "covey/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    run(environment / "pip", "install", wheel)
    check_a_job(environment)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    assert run(*mpirun, environment / "python", "-c", JOB).stdout.count("2.0 ") == 2
    assert "4096" in run(*mpirun, environment / "covey", "bench", "allreduce", "--sizes", "4KiB").stdout
    [package] = environment.parent.glob("lib/*/site-packages/covey")
    for binary in (*package.glob("_core*.so"), package / "bin" / "covey"):
        for library in re.findall(r"=> (\S+)", run("ldd", binary).stdout):
            on_any_linux = re.fullmatch(r"(/usr)?/lib.*/lib(c|m|z|dl|rt|pthread|gcc_s|stdc\+\+)\.so.*", library)
            assert on_any_linux or library.startswith(str(environment.parent))


@pytest.fixture
def plain_path(monkeypatch):
    monkeypatch.delenv("CMAKE_PREFIX_PATH", raising=False)
    monkeypatch.setenv("PATH", os.environ["PATH"].replace(f"{sys.prefix}/bin:", ""))


@pytest.mark.slow
def test_pip_installs_from_git_and_borrows_a_compiler(environment, plain_path):
    no_compiler = {"CXX": "no-compiler-here"} if Path(sys.prefix, "conda-meta").exists() else {}
    run(environment / "pip", "install", f"git+file://{ROOT}", env=no_compiler, timeout=BUILD_SECONDS)
    check_a_job(environment)


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="only as root does ./dev install Debian's libraries")
def test_pip_installs_from_a_folder_with_debian_s_compiler_and_libraries(environment, plain_path):
    run(
        environment / "pip",
        "install",
        ROOT,
        env={"CXX": "/usr/bin/g++", "CC": "/usr/bin/gcc", "PATH": "/usr/bin:/bin"},
        timeout=BUILD_SECONDS,
    )
    check_a_job(environment)

"""Each way of installing, into a new environment outside the checkout."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from jobs import ROOT, run

JOB = "import covey, numpy; print(covey.init().all_reduce(numpy.ones(1))[0], covey.__file__)"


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
    run(environment / "pip", "wheel", "--no-deps", *settings, ROOT, cwd=tmp_path)
    [wheel] = tmp_path.glob("covey-*.whl")
    assert {"covey/_core.pyi", "covey/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    run(environment / "pip", "install", wheel)
    check_a_job(environment)
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2]
    assert run(*mpirun, environment / "python", "-c", JOB).stdout.count("2.0 ") == 2
    assert "4 KiB" in run(*mpirun, environment / "covey", "bench", "allreduce", "--sizes", "4KiB").stdout
    [package] = environment.parent.glob("lib/*/site-packages/covey")
    for binary in (*package.glob("_core*.so"), package / "bin" / "covey"):
        for library in re.findall(r"=> (\S+)", run("ldd", binary).stdout):
            on_any_linux = re.fullmatch(r"(/usr)?/lib.*/lib(c|m|z|dl|rt|pthread|gcc_s|stdc\+\+)\.so.*", library)
            assert on_any_linux or library.startswith(str(environment.parent))


@pytest.mark.slow
@pytest.mark.parametrize("source", [ROOT, f"git+file://{ROOT}"], ids=["folder", "git"])
def test_pip_installs_from_source_without_the_development_environment(environment, source, monkeypatch):
    monkeypatch.delenv("CMAKE_PREFIX_PATH", raising=False)
    monkeypatch.setenv("PATH", os.environ["PATH"].replace(f"{sys.prefix}/bin:", ""))
    if Path(sys.prefix, "conda-meta").exists():
        monkeypatch.setenv("CXX", "no-compiler-here")  # The build must then borrow one, with the libraries.
    run(environment / "pip", "install", source)
    check_a_job(environment)

"""Each way of installing, into a new environment outside the checkout."""

import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from jobs import BUILD_SECONDS, PYTEST, ROOT, find_conda, run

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


@pytest.mark.slow
def test_the_portable_wheel_has_cuda_and_suits_glibc_2_28(portable_wheel, environment):
    assert portable_wheel.name.endswith("-manylinux_2_28_x86_64.whl")
    run(environment / "pip", "install", portable_wheel)
    check_a_job(environment)
    assert "need the LibTorch build" in run(environment / "covey", "--help").stdout
    assert "LibTorch" not in run(environment / "covey", "ps", "--help").stdout
    [library] = environment.parent.glob("lib/*/site-packages/covey/libcovey_cuda.so")
    assert "nccl" not in run("ldd", library).stdout
    assert "CUDA driver version" in run("gpu_kernels", env={"COVEY_GPU_LIBRARY": library}, status=1).stderr


HAS_NCCL = """
import ctypes, os, sys, torch
nccl = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
assert all(hasattr(nccl, name) for name in sys.argv[1:])
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_newest", [False, True])
def test_the_portable_wheel_with_the_oldest_and_the_newest_pytorch(portable_wheel, environment, is_newest, request):
    request.addfinalizer(lambda: shutil.rmtree(environment.parent))  # With CUDA, PyTorch takes several gigabytes.
    packages = [portable_wheel, "pytest", "safetensors"]
    packages += ["torch", "transformers<5.28", "peft"] if is_newest else ["torch==2.5.*"]
    run(environment / "pip", "install", "--no-compile", *packages, timeout=BUILD_SECONDS)
    names = ["training", "data", "layouts", "frozen", "backend"]
    names += ["habits", "pipelines", "pipeline_loops", "weight_files"] if is_newest else []
    job = [environment / "covey", "run", "-n", 2, "--", "python", *PYTEST]
    for name in names:
        (folder := environment.parent / name).mkdir()
        variables = {"PATH": f"{environment}:/usr/bin:/bin", "TEST_FOLDER": folder}
        done = run(*job, ROOT / "tests" / "ranks" / f"test_{name}.py", env=variables, timeout=BUILD_SECONDS)
        assert done.stdout.count(" passed") == 2
    functions = re.findall(r"FUNCTION\((nccl\w+)\)", (ROOT / "src" / "cuda" / "nccl_library.h").read_text())
    assert functions
    run(environment / "python", "-c", HAS_NCCL, *functions)


@pytest.mark.parametrize(
    ("header", "text"),
    [
        ("hwy/highway.h", "#define HWY_MAJOR 0\n#define HWY_MINOR 16\n"),
        ("nlohmann/json.hpp", "#define NLOHMANN_JSON_VERSION_MAJOR 3\n#define NLOHMANN_JSON_VERSION_MINOR 10\n"),
    ],
)
@pytest.mark.slow
def test_ubuntu_22_04_s_libraries_count_as_missing(header, text, tmp_path):
    check = [os.environ.get("CXX", "c++"), f"-I{tmp_path}", f"-I{sys.prefix}/include", "-std=c++20", "-fsyntax-only"]
    run(*check, ROOT / "tools" / "least-versions.h")
    (tmp_path / header).parent.mkdir()
    (tmp_path / header).write_text(text)
    assert "static assertion failed" in run(*check, ROOT / "tools" / "least-versions.h", status=1).stderr


@pytest.fixture
def plain_path(monkeypatch):
    monkeypatch.setenv("SKBUILD_CMAKE_BUILD_TYPE", "None")  # Optimising takes most of a build's time.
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


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0 or not find_conda(), reason="Debian's CMake needs root, and nvcc needs conda")
def test_debian_s_cmake_builds_the_cuda_library(tmp_path):
    cache = (ROOT / "build" / "cuda" / "CMakeCache.txt").read_text()
    settings = re.findall(r"^(?:CMAKE_CUDA_COMPILER|NCCL_INCLUDE_DIR):.*", cache, re.MULTILINE)
    debian = ["env", "-i", "PATH=/usr/bin:/bin", "cmake"]
    run(*debian, "-S", ROOT / "src" / "cuda", "-B", tmp_path, *(f"-D{one}" for one in settings), timeout=BUILD_SECONDS)
    run(*debian, "--build", tmp_path, timeout=BUILD_SECONDS)
    library = tmp_path / "libcovey_cuda.so"
    assert "CUDA driver version" in run("gpu_kernels", env={"COVEY_GPU_LIBRARY": library}, status=1).stderr

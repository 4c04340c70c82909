"""scikit-build-core, with additions: it finds the C++ libraries and CUDA, and packs what the wheel needs into it.

The setting `portable=true` takes all of them from conda-forge, for a wheel that does not depend on this machine.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, Any]
TOOLS = Path(__file__).parent
CUDA_SETTING = "cmake.define.COVEY_CUDA"
# They reach from the GTX 10 series to Hopper, and later GPUs compile the last for themselves.
GPUS = "60-real;70-real;75-real;80-real;90"
DEBIAN_PACKAGES = "g++ python3-dev libhwy-dev libsqlite3-dev libssl-dev zlib1g-dev nlohmann-json3-dev libcli11-dev"
DEBIAN_PACKAGES += " libcpp-httplib-dev pkgconf"
# conda-forge's start-up code is marked as needing x86-64-v2, for which wheels have no tag.
REPAIR = ["--disable-isa-ext-check"]
REPAIR += ["--exclude", "libmpi.so*"]  # MPI must be the one whose launcher starts the job.


def has_libraries() -> bool:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    folders = [f"-I{prefix}/include" for prefix in os.environ.get("CMAKE_PREFIX_PATH", "").split(":") if prefix]
    command = [*compiler, *folders, "-std=c++20", "-fsyntax-only", "-x", "c++", str(TOOLS / "least-versions.h")]
    return bool(shutil.which(compiler[0])) and subprocess.run(command, capture_output=True, check=False).returncode == 0


def with_conda(*words: str | Path) -> str | None:
    """Runs a function of environment.sh, and returns its output if it succeeds."""
    command = ["bash", "-c", 'source "$0" && "$@"', TOOLS / "environment.sh", *words]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode == 0:
        return done.stdout.strip()
    print(done.stdout, file=sys.stderr)
    return None


def borrow_libraries() -> None:
    if not (prefix := with_conda("other_environment", "wheel")):
        sys.exit(
            "Building Covey needs micromamba, mamba or conda on PATH, or else these packages, at least as new as "
            f"Debian 12's or Ubuntu 24.04's: apt install {DEBIAN_PACKAGES}"
        )
    os.environ.update(CXX=f"{prefix}/bin/c++", CC=f"{prefix}/bin/cc", CMAKE_PREFIX_PATH=prefix)


def borrow_cuda(folder: Path) -> Path:
    if with_conda("build_cuda_library", folder, folder, f"-DCMAKE_CUDA_ARCHITECTURES={GPUS}") is None:
        sys.exit(
            f"Covey's CUDA library needs nvcc, or micromamba, mamba or conda. Leave it out with -C {CUDA_SETTING}=OFF"
        )
    return folder / "libcovey_cuda.so"


def source_of_cuda(settings: Settings) -> str | None:
    """Returns "conda", "nvcc" or nothing. Unless the settings say, a machine with NVIDIA's driver gets CUDA."""
    if settings.get("portable") == "true":
        return "conda"
    if CUDA_SETTING not in settings:
        return "conda" if shutil.which("nvidia-smi") and with_conda("find_conda") else None
    if settings[CUDA_SETTING].upper() in ("OFF", "FALSE", "NO", "0"):
        return None
    return "nvcc" if shutil.which(os.environ.get("CUDACXX", "nvcc")) else "conda"


def for_scikit_build(settings: Settings) -> Settings:
    theirs = {name: value for name, value in settings.items() if name != "portable"}
    return theirs | {CUDA_SETTING: "ON" if source_of_cuda(settings) == "nvcc" else "OFF"}


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    settings = config_settings or {}
    # An isolated build does not see PyTorch's NCCL, and needs only its header.
    for_cuda = {"nvcc": ["nvidia-nccl-cu12"], "conda": ["cmake>=3.25", "ninja"], None: []}[source_of_cuda(settings)]
    return [*build.get_requires_for_build_wheel(for_scikit_build(settings)), *for_cuda]


def prepare_metadata_for_build_wheel(metadata_directory: str, config_settings: Settings | None = None) -> str:
    return build.prepare_metadata_for_build_wheel(metadata_directory, for_scikit_build(config_settings or {}))  # type: ignore[no-any-return]


def build_wheel(
    wheel_directory: str, config_settings: Settings | None = None, metadata_directory: str | None = None
) -> str:
    given = config_settings or {}
    settings, is_portable = for_scikit_build(given), given.get("portable") == "true"
    if is_portable or not has_libraries():
        borrow_libraries()
    settings["cmake.define.COVEY_PORTABLE"] = "ON" if is_portable else "OFF"
    with tempfile.TemporaryDirectory() as scratch:
        if source_of_cuda(given) == "conda":
            settings["cmake.define.COVEY_BUILT_CUDA_LIBRARY"] = str(borrow_cuda(Path(scratch, "cuda")))
        wheel, packed = Path(scratch, build.build_wheel(scratch, settings)), Path(scratch, "packed")
        repair = [sys.executable, "-m", "auditwheel", "repair", *REPAIR]
        repair += ["--plat", "manylinux_2_28_x86_64", "--only-plat"] if is_portable else []
        subprocess.run([*repair, "--wheel-dir", packed, wheel], check=True)
        [result] = packed.iterdir()
        shutil.move(result, Path(wheel_directory, result.name))
        return result.name

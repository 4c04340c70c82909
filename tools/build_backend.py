"""scikit-build-core, with two additions: it finds the C++ libraries that a build needs, and packs them in the wheel."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

HEADERS = ("hwy/highway.h", "openssl/evp.h", "sqlite3.h", "zlib.h", "nlohmann/json.hpp", "CLI/CLI.hpp", "httplib.h")
DEBIAN_PACKAGES = "g++ python3-dev libhwy-dev libsqlite3-dev libssl-dev zlib1g-dev nlohmann-json3-dev libcli11-dev"
DEBIAN_PACKAGES += " libcpp-httplib-dev pkgconf"
# conda-forge's start-up code is marked as needing x86-64-v2, for which wheels have no tag.
REPAIR = ["--disable-isa-ext-check"]
# A process can have only one NCCL, and PyTorch brings it. MPI must be the one whose launcher starts the job.
REPAIR += ["--exclude", "libnccl.so.2", "--exclude", "libmpi.so*"]


def has_libraries() -> bool:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    folders = [f"-I{prefix}/include" for prefix in os.environ.get("CMAKE_PREFIX_PATH", "").split(":") if prefix]
    command = [
        *compiler,
        *folders,
        "-std=c++20",
        "-E",
        "-x",
        "c++",
        *(f"-include{name}" for name in HEADERS),
        os.devnull,
    ]
    return bool(shutil.which(compiler[0])) and subprocess.run(command, capture_output=True, check=False).returncode == 0


def borrow_libraries() -> None:
    script = Path(__file__).with_name("environment.sh")
    done = subprocess.run(
        ["bash", "-c", 'source "$0" && other_environment wheel', script], stdout=subprocess.PIPE, text=True, check=False
    )
    if done.returncode != 0:
        sys.exit(f"Building Covey needs micromamba, mamba or conda on PATH, or else: apt install {DEBIAN_PACKAGES}")
    prefix = done.stdout.strip()
    os.environ.update(CXX=f"{prefix}/bin/c++", CC=f"{prefix}/bin/cc", CMAKE_PREFIX_PATH=prefix)


def build_wheel(wheel_directory: str, config_settings: Any = None, metadata_directory: str | None = None) -> str:
    if not has_libraries():
        borrow_libraries()
    with tempfile.TemporaryDirectory() as bare, tempfile.TemporaryDirectory() as packed:
        wheel = Path(bare, build.build_wheel(bare, config_settings))
        subprocess.run(
            [sys.executable, "-m", "auditwheel", "repair", *REPAIR, "--wheel-dir", packed, wheel], check=True
        )
        [result] = Path(packed).iterdir()
        shutil.move(result, Path(wheel_directory, result.name))
        return result.name

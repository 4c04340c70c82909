"""Packs the sources with the libraries and Python packages that tools/gpu-check needs and its machine lacks."""

import re
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT, PREFIX = Path(__file__).parents[1], Path(sys.prefix)
MAX_MIB = 60
HEADERS = ["CLI", "hwy", "nlohmann", "openssl", "toml++", "sqlite3.h", "zconf.h", "zlib.h"]
LIBRARIES = ["crypto", "hwy*", "sqlite3", "ssl", "tomlplusplus", "z"]
PACKAGES = ["CLI11", "hwy", "nlohmann_json", "tomlplusplus"]
WHEELS = [
    "--python-version=3.12",
    "--only-binary=:all:",
    "--platform=manylinux_2_28_x86_64",
    "greenlet",
    "nanobind<3",
    "numpy",
    "pytest",
]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout


def from_environment() -> set[Path]:
    libraries = {path for name in LIBRARIES for path in (PREFIX / "lib").glob(f"lib{name}.so*")}
    needed = {
        Path(path).name for path in re.findall(rf"=> ({re.escape(str(PREFIX))}\S+)", output_of("ldd", *libraries))
    }
    libraries |= {path for name in needed for path in (PREFIX / "lib").glob(f"{name}*")}
    packages = {path for name in PACKAGES for path in PREFIX.glob(f"*/cmake/{name}")}
    return libraries | packages | {PREFIX / "include" / name for name in HEADERS}


def main(name: str) -> None:
    if not (PREFIX / "conda-meta").exists():
        sys.exit("The bundle's libraries come from conda-forge; put micromamba, mamba or conda on PATH.")
    bundle = Path(name)
    bundle.parent.mkdir(exist_ok=True)
    with tarfile.open(bundle, "w:gz") as archive, tempfile.TemporaryDirectory() as python:
        output_of(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", python, *WHEELS)
        archive.add(python, "covey-gpu/bundled/python")
        for path in sorted(from_environment()):
            archive.add(path, Path("covey-gpu/bundled", path.relative_to(PREFIX)))
        for source in output_of("git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
            archive.add(ROOT / source, Path("covey-gpu", source))
    mib = bundle.stat().st_size / (1 << 20)
    print(f"{bundle}: {mib:.0f} MiB. On the GPU's machine: tar xf {bundle.name} && covey-gpu/tools/gpu-check")
    if mib > MAX_MIB:
        sys.exit(f"That is over {MAX_MIB} MiB.")


if __name__ == "__main__":
    main(*sys.argv[1:])

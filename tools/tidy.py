"""Runs clang-tidy on the sources of a build, or on those whose paths hold one of the given words."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def compiler_includes() -> list[str]:
    """Clang does not find the headers of a GCC that lives in a conda environment."""
    command = [os.environ.get("CXX", "c++"), "-E", "-v", "-x", "c++", os.devnull]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    folders = re.findall(r"^ (/\S+)$", listing, re.MULTILINE)
    # GCC's intrinsics are its own, and Clang brings others.
    own = re.compile(r"/gcc/[^/]+/[^/]+/include(-fixed)?$")
    return [f"--extra-arg=-isystem{folder}" for folder in folders if not own.search(folder)]


def main(build: str, *words: str) -> int:
    compiled = {entry["file"] for entry in json.loads(Path(build, "compile_commands.json").read_text())}
    # The build also compiles nanobind's sources, which are not ours to lint.
    sources = [
        source for source in compiled if Path(source).resolve().is_relative_to(Path(__file__).resolve().parents[1])
    ]
    chosen = sorted(source for source in sources if not words or any(word in source for word in words))
    command = ["clang-tidy", "--quiet", "-p", build, *compiler_includes()]

    def check(source: str) -> bool:
        done = subprocess.run([*command, source], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            print(done.stdout or done.stderr, flush=True)
        return done.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, chosen))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files pass")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

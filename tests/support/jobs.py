"""Running real processes from tests."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PATIENCE = 600
BUILD_SECONDS = 3600  # A build from nothing takes over ten minutes on two cores.
PYTEST = ["-m", "pytest", "-x", "--tb=short", "-p", "no:cacheprovider"]  # Python's arguments on each rank.


def environment(variables):
    return {**os.environ, **{name: str(value) for name, value in (variables or {}).items()}}


def run(*command, env=None, cwd=None, status=0, timeout=PATIENCE):
    done = subprocess.run(
        [str(word) for word in command],
        env=environment(env),
        cwd=cwd,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=timeout,
        check=False,
    )
    assert status is None or done.returncode == status, f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return done


def find_conda():
    return next(filter(None, map(shutil.which, ["micromamba", "mamba", "conda"])), None)


def wait_until(condition, describe=str, seconds=PATIENCE / 10):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"it never happened\n{describe()}"
        time.sleep(0.02)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += [int(child) for child in listing.read_text().split()]
    return found + [below for child in found for below in descendants(child)]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        return holder.getsockname()[1]


def rank_variables(rank, size, port, address="127.0.0.1"):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": address, "MASTER_PORT": port}


class Process(subprocess.Popen):
    """With both output streams in one file, which can be read at any time."""

    def __init__(self, command, env, cwd):
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        words = [str(word) for word in command]
        super().__init__(
            words, env=environment(env), cwd=cwd, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log
        )

    @property
    def output(self):
        return os.pread(self.log.fileno(), 1 << 24, 0).decode(errors="replace")

    def wait_for(self, text, times=1, seconds=PATIENCE / 10):
        wait_until(lambda: self.output.count(text) >= times or self.poll() is not None, lambda: self.output, seconds)
        assert self.output.count(text) >= times, self.output

    def finish(self, status=0):
        assert self.wait(PATIENCE) == status, f"status {self.returncode}\n{self.output}"
        return self.output


class Processes:
    def __init__(self):
        self.started = []

    def start(self, *command, env=None, cwd=None):
        self.started.append(Process(command, env, cwd))
        return self.started[-1]

    def end(self):
        for process in self.started:
            process.kill()
            process.wait()
            process.log.close()

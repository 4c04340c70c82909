"""Runs a function on several workers, from a script or a notebook."""

import codecs
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from covey import _core

Result = TypeVar("Result")


def launch(function: Callable[..., Result], *args: Any, workers: int = 2, **kwargs: Any) -> list[Result]:
    """Calls `function(*args, **kwargs)` in that many new processes on this host, and returns their results by rank.

    The processes are one job, as under `covey run`. The function, what it refers to and its results are pickled, so
    the workers change only copies. If a worker fails, all end, and this raises `covey.Error` with its traceback.
    """
    import cloudpickle  # Here, so that no other use of Covey waits for it.

    if not callable(function):
        raise TypeError(f"launch() takes a function, not a {type(function).__name__}")
    if type(workers) is not int or workers < 1:
        raise _core.Error(f"workers is {workers!r}; it must be a whole number from 1 up")
    try:
        call = cloudpickle.dumps((function, args, kwargs))
    except (pickle.PicklingError, TypeError, _core.Error) as error:
        raise _core.Error(
            f"the function cannot be sent to the workers: {error}; make that object inside the function"
        ) from error
    bundled = Path(__file__).parent / "bin" / "covey"
    program = str(bundled) if bundled.exists() else shutil.which("covey") or "covey"
    with tempfile.TemporaryDirectory(prefix="covey-") as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps(sys.path) + call)
        status = _run([program, "run", "-n", str(workers), "--", sys.executable, "-m", "covey._launched", name])
        results = [folder / f"result-{rank}" for rank in range(workers)]
        if status == 0 and all(result.exists() for result in results):
            return [pickle.loads(result.read_bytes()) for result in results]
        # A worker that failed by itself comes before those that failed through it.
        failures = [*sorted(folder.glob("failure-*")), *sorted(folder.glob("victim-*"))]
        if not failures:
            raise _core.Error(f"the job ended with status {status} before every worker's function had returned")
        raise _core.Error(f"rank {failures[0].name.partition('-')[2]} failed:\n{failures[0].read_text()}")


def _run(command: list[str]) -> int:
    """A notebook shows only what goes through `sys.stdout`."""
    is_relayed = sys.stdout is not sys.__stdout__
    streams: Any = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    sys.stdout.flush()
    with subprocess.Popen(command, **streams if is_relayed else {}) as launcher:
        try:
            for line in codecs.iterdecode(launcher.stdout or (), "utf-8", "replace"):
                print(line, end="", flush=True)
            return launcher.wait()
        except BaseException:
            launcher.kill()  # Its workers end with it.
            raise

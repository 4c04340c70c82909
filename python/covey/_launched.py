"""The program of each worker that `covey.launch` starts."""

import os
import pickle
import sys
import traceback
from pathlib import Path

import cloudpickle

from covey import _core


def main(folder: Path, rank: str) -> None:
    try:
        with (folder / "call").open("rb") as call:
            sys.path[:] = pickle.load(call)
            function, args, kwargs = pickle.load(call)
        (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(function(*args, **kwargs)))
    except Exception as error:
        kind = "victim" if isinstance(error, _core.PeerError) else "failure"
        (folder / f"{kind}-{rank}").write_text(traceback.format_exc())
        raise


if __name__ == "__main__":
    main(Path(sys.argv[1]), os.environ["RANK"])

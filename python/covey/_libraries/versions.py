"""The adapters override private methods, so they take only the versions that they have been tested with."""

import importlib.metadata

TESTED = {"transformers": ((5, 20), (5, 27)), "accelerate": ((1, 13), (1, 16)), "lightning": ((2, 5), (2, 6))}


def require(library: str) -> None:
    oldest, newest = TESTED[library]
    cure = f'run: pip install "{library}>={oldest[0]}.{oldest[1]},<{newest[0]}.{newest[1] + 1}"'
    try:
        version = importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"this adapter of Covey needs {library}, which is not installed; {cure}") from None
    if not oldest <= tuple(int(part) for part in version.split(".")[:2]) <= newest:
        raise ImportError(f"Covey has not been tested with {library} {version}; {cure}")

"""Explains errors that follow a change of shares, since code that needs a fixed batch size fails far from the cause."""

import functools
import sys
import weakref
from typing import Any

from covey import _core

_RECENT_BATCHES = 3
_moved: weakref.WeakSet[Any] = weakref.WeakSet()


class Share:
    """One loader's rows on this worker."""

    def __init__(self) -> None:
        self._rows = self._total = self._age = self._before = 0

    def note(self, rows: int, total: int) -> None:
        self._age += 1
        if total == self._total and rows != self._rows:
            self._before, self._age = self._rows, 0
            _moved.add(self)
            _explain_errors()
        self._rows, self._total = rows, total

    def explain(self) -> None:
        if self._age < _RECENT_BATCHES:
            _core.log(
                f"just before this error, this worker's share of each batch moved from {self._before} rows to "
                f"{self._rows}, to follow its speed; give the Loader multiple_of= if the code needs even shares, or "
                "shares= if it needs fixed ones, as a recurrent state does"
            )


@functools.cache
def _explain_errors() -> None:
    earlier = sys.excepthook

    def explain(kind: type[BaseException], *rest: Any) -> None:
        earlier(kind, *rest)
        for share in _moved if issubclass(kind, Exception) and not issubclass(kind, _core.Error) else []:
            share.explain()

    sys.excepthook = explain

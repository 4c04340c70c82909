"""`breakpoint()` in a worker. The launcher lends its keyboard to one stopped worker at a time; see keyboard.h."""

import io
import os
import pdb
import sys

_ASKS = "\x05"


def _ask(prompt: str) -> None:
    sys.stdout.flush()
    os.write(1, f"{_ASKS}{prompt}\n".encode())


class _Keyboard(io.TextIOBase):
    """It is the debugger's input and output. The launcher passes on whole lines, so a prompt is held back."""

    def __init__(self) -> None:
        self._unfinished = ""

    def write(self, text: str) -> int:
        lines, end, self._unfinished = (self._unfinished + text).rpartition("\n")
        sys.stdout.write(lines + end)
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        prompt, self._unfinished = self._unfinished, ""
        with open(os.environ["COVEY_KEYBOARD"]) as keyboard:
            _ask(prompt or ">")
            return keyboard.readline()


class _Debugger(pdb.Pdb):
    def set_continue(self) -> None:
        _ask("")
        super().set_continue()

    def set_quit(self) -> None:
        _ask("")
        super().set_quit()


def set_trace(*, header: str | None = None) -> None:
    keyboard = _Keyboard()
    debugger = _Debugger(stdin=keyboard, stdout=keyboard, nosigint=True)  # type: ignore[arg-type]
    debugger.use_rawinput = False
    if header:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))

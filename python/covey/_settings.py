import difflib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from covey import _core


def apply(
    options: _core.TrainingOptions, settings: Mapping[str, object], caller: Callable[..., Any]
) -> _core.TrainingOptions:
    """Gives the core a strategy's own settings. None means the default, but for `staleness` it means no limit."""
    for name, value in settings.items():
        if name not in _core.setting_names():
            own = [
                key for key, given in inspect.signature(caller).parameters.items() if given.default is not given.empty
            ]
            close = difflib.get_close_matches(name, [*own, *_core.setting_names()], 1)
            raise TypeError(
                f"{caller.__name__}() has no argument {name!r}; "
                + (f"did you mean {close[0]!r}? " if close else "")
                + f"It takes {', '.join(own)}; and strategies take {', '.join(_core.setting_names())}"
            )
        if value is not None or name == "staleness":
            options.set(name, str(value))
    return options

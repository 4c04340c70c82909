from collections.abc import Mapping

from covey import _core


def apply(options: _core.TrainingOptions, settings: Mapping[str, object]) -> _core.TrainingOptions:
    """Gives the core a strategy's own settings. None leaves one at its default, but is no bound for `staleness`."""
    for name, value in settings.items():
        if name not in _core.setting_names():
            raise TypeError(
                f"distribute() has no argument {name!r}; strategies take {', '.join(_core.setting_names())}"
            )
        if value is not None or name == "staleness":
            options.set(name, str(value))
    return options

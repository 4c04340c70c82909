import pytest


def slow_but(*quick, every):
    """The cases of a test, of which CI runs only some."""
    return [
        case if case in quick else pytest.param(*case if isinstance(case, tuple) else [case], marks=pytest.mark.slow)
        for case in every
    ]

import pytest


def full(*values):
    """Cases of `parametrize` that only `make test-full` runs."""
    return [pytest.param(value, marks=pytest.mark.full) for value in values]

"""Fixtures of the tests that spill."""

import pytest

from sgm.io.stores import FileStore


@pytest.fixture
def files(monkeypatch):
    """The file stores that have been opened."""
    opened, start = [], FileStore.__init__
    monkeypatch.setattr(
        FileStore, "__init__", lambda self, *args: (start(self, *args), opened.append(self))[0]
    )
    return opened

"""The error that a user can mend, and how its message names the option that mends it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Spelling = Callable[[str, object], str]
"""Gives the text that sets an option to a value, or that names it if the value is None."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the commands print it without a traceback."""


def as_keyword(name: str, value: object) -> str:
    """An option as a caller types it in Python."""
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


# For the whole process, since a job's threads raise errors too.
_spellings: list[Spelling] = [as_keyword]


def option(name: str, value: object = None) -> str:
    """The library's argument `name`, for a message, as the user would type it.

    Example:
        >>> f"Pass {option('overwrite', True)}, or choose another {option('output')}."
        'Pass `overwrite=True`, or choose another `output`.'
    """
    return _spellings[-1](name, value)


def current_spelling() -> Spelling:
    """The spelling in force, to hand to a process that is spawned."""
    return _spellings[-1]


@contextmanager
def spelling_options(spelling: Spelling) -> Iterator[None]:
    """Within it, messages name options by `spelling`. A command gives its flags or its config keys."""
    _spellings.append(spelling)
    try:
        yield
    finally:
        _spellings.pop()

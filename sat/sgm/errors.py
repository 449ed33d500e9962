"""The error that a user can mend."""


class UserError(ValueError):
    """Bad input. The message names the cause and the fix; the commands print it without a traceback."""

"""Refuse a setting whose value is out of its range."""

from sgm.errors import UserError


def check_setting(condition: bool, key: str, value: object, expected: str) -> None:
    """Unless `condition` holds, raise a `UserError` that gives the key, its value and what is `expected`."""
    if not condition:
        raise UserError(f"{key} is {value!r}. It must be {expected}.")


def check_at_least(least: int, section: str, settings: object, *names: str) -> None:
    """Check that the attributes `names` of `settings`, the config's `section`, are None or not too small."""
    for name in names:
        value = getattr(settings, name)
        check_setting(value is None or value >= least, f"{section}.{name}", value, f"at least {least}")

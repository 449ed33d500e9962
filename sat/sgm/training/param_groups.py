"""Apply `args.param_groups`: which parameters are frozen, and which get a rate or a decay of their own."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from sgm.config.schema import nearest
from sgm.errors import UserError
from sgm.runs.args import ParamGroup

_OPTIMIZER_OPTIONS = ("lr", "weight_decay")


def check_patterns(groups: Sequence[ParamGroup], names: Iterable[str]) -> None:
    """Raise a `UserError` for a pattern that matches none of the parameters' `names`."""
    names = list(names)
    for pattern in (pattern for group in groups for pattern in group.match):
        if not any(fnmatchcase(name, pattern) for name in names):
            raise UserError(
                f"In args.param_groups, {pattern} matches no parameter. A pattern covers a whole name, such "
                f"as {nearest(pattern, names)}, and * stands for any text."
            )


def option_of(groups: Sequence[ParamGroup], name: str, option: str) -> Any:
    """What the last group that matches the parameter `name` and sets `option` says, or None."""
    matching = (group for group in groups if any(fnmatchcase(name, pattern) for pattern in group.match))
    values = [value for group in matching if (value := getattr(group, option)) is not None]
    return values[-1] if values else None


def optimizer_groups(
    groups: Sequence[ParamGroup], parameters: Mapping[str, nn.Parameter]
) -> list[dict[str, Any]]:
    """Return PyTorch's parameter groups, one for each set of options. Those with no rate come first."""
    members: dict[tuple[tuple[str, float], ...], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        options = ((option, option_of(groups, name, option)) for option in _OPTIMIZER_OPTIONS)
        members.setdefault(tuple(pair for pair in options if pair[1] is not None), []).append(parameter)
    result = [{"params": params, **dict(options)} for options, params in members.items()]
    return sorted(result, key=lambda group: "lr" in group)

"""How the library's messages name an option during training: by the config key that sets it."""

import inspect
from dataclasses import fields

from sgm.data import ClipDataset
from sgm.errors import as_keyword
from sgm.parallel import Plan
from sgm.runs.args import TrainArgs

# A later entry wins. `timeout` is the data's, since only reading a video has an option of that name.
_KEYS = {
    **{option.name: f"plan.{option.name}" for option in fields(Plan)},
    **{option.name: f"args.{option.name}" for option in fields(TrainArgs)},
    **{name: f"data.params.{name}" for name in inspect.signature(ClipDataset).parameters},
    "seed": "args.seed",
    "path_column": "--path-column (args.path_column)",
    "caption_column": "--caption-column (args.caption_column)",
    "sources": "args.train_data",
    "output": "args.save",
    "config": "`--base`",
}


def as_config_key(name: str, value: object) -> str:
    """An option as an override sets it. One that no key sets keeps its name in Python.

    Example:
        >>> as_config_key("frame_folders", False), as_config_key("variant", None)
        ('data.params.frame_folders=false', 'args.variant')
    """
    if name not in _KEYS:
        return as_keyword(name, value)
    if value is None:
        return _KEYS[name]
    return f"{_KEYS[name]}={str(value).lower() if isinstance(value, bool) else value}"

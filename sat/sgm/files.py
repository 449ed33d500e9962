"""The released name of `sgm.io.files`."""

from collections.abc import Iterable
from pathlib import Path

from sgm.errors import UserError
from sgm.io.files import *  # noqa: F403
from sgm.io.files import Inputs, PathLike, refuse_existing


def check_output(path: PathLike, *, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse an output that would replace one of `inputs`, or anything else without `overwrite`."""
    if source := Inputs(map(Path, inputs)).replaced_by(Path(path)):
        raise UserError(f"The output {path} would replace the input {source}. Choose another output.")
    if not overwrite:
        refuse_existing(path)

"""Read an architecture's sizes, and latent statistics, off a file's tensors, for the adapters."""

import re
import statistics
from collections.abc import Sequence

from sgm.errors import UserError
from sgm.io.tensor_files import Tensors


def read_statistics(tensors: Tensors, names: Sequence[str], count: int) -> list[tuple[float, ...]]:
    """Return the values of the named tensors, each of which must hold `count` finite numbers."""
    for name in names:
        if name not in tensors or tensors[name].shape != (count,) or not tensors[name].isfinite().all():
            raise UserError(f"its latent statistic `{name}` is missing, or is not {count} finite numbers.")
    return [tuple(tensors[name].tolist()) for name in names]


def count_numbered(tensors: Tensors, prefix: str) -> int:
    """Return how many different numbers follow `prefix` in the tensors' names."""
    return len({match[1] for key in tensors if (match := re.match(rf"{re.escape(prefix)}(\d+)\.", key))})


def infer_size(tensors: Tensors, pattern: str, axis: int = 0) -> int:
    """Return the most common size along `axis` of the weights whose names start with `pattern`.

    With a majority vote, one misshapen weight is reported as such instead of changing the architecture.
    """
    sizes = [
        value.shape[axis] for key, value in tensors.items() if re.match(pattern, key) and value.ndim > axis
    ]
    if not sizes:
        raise UserError("it has no weight named " + pattern.replace("\\", "") + ".")
    return statistics.mode(sizes)

"""CogVideoX's second home for the names of `sgm.util`: the same objects, with one state behind them."""

from sgm.util import *  # noqa: F403
from sgm.util import __all__ as __all__

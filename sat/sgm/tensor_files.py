"""The released name of `sgm.io.tensor_files`."""

from sgm.io.tensor_files import *  # noqa: F403

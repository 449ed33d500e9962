"""The released name of `sgm.io.files`."""

from sgm.io.files import *  # noqa: F403

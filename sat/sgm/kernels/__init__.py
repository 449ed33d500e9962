"""The arithmetic behind the layers, for each device. Nothing here knows about ranks or chunks."""

from sgm.kernels.backend import Backend
from sgm.kernels.choice import backend_of, choose_backend

__all__ = ["Backend", "backend_of", "choose_backend"]

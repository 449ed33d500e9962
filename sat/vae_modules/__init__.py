"""The model families, their weights, the autoencoder and the two commands."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgm.parallel import Plan
    from vae_modules.diffusers_adapter import accelerate
    from vae_modules.loading import load_vae

__version__ = "0.1.0"
__all__ = ["Plan", "accelerate", "load_vae"]

_MODULE_OF = {
    "Plan": "sgm.parallel",
    "accelerate": "vae_modules.diffusers_adapter",
    "load_vae": "vae_modules.loading",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the commands can answer --help without importing PyTorch.
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)

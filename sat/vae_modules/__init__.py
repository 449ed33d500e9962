"""The model families, their weights, the autoencoder, training and the two commands."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgm.parallel import Plan
    from vae_modules.diffusers_adapter import accelerate
    from vae_modules.loading import load_vae
    from vae_modules.training.job import TrainResult, train
    from vae_modules.weights.family import Family
    from vae_modules.weights.registry import register_family

__version__ = "0.3.0"
__all__ = ["Family", "Plan", "TrainResult", "accelerate", "load_vae", "register_family", "train"]

_MODULE_OF = {
    "Family": "vae_modules.weights.family",
    "Plan": "sgm.parallel",
    "TrainResult": "vae_modules.training.job",
    "accelerate": "vae_modules.diffusers_adapter",
    "load_vae": "vae_modules.loading",
    "register_family": "vae_modules.weights.registry",
    "train": "vae_modules.training.job",
}


def __getattr__(name: str) -> Any:
    # On first use, so that the commands can answer --help without importing PyTorch.
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)

"""What other tools do with a model's latents. Each family states its own, and `sgm.data.latents` follows."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class MusubiArchitecture(NamedTuple):
    """An architecture for which musubi-tuner caches latents."""

    short_name: str  # at the end of a file's name
    full_name: str  # in its metadata
    stills_only: bool = False
    scaled: bool = True  # whether the cache has the model's latent scale applied


MUSUBI_ARCHITECTURES: dict[str, MusubiArchitecture] = {}
"""Those of the registered families, by their short names. A cache's files for any other are left alone."""


@dataclass(frozen=True)
class OtherTools:
    """The defaults are those of a model that ComfyUI treats as most others, and musubi-tuner does not train.

    Attributes:
        comfy_scale: How much of the latent scale ComfyUI's VAE Encode applies. Its samplers apply the rest.
            "unknown" is "none", but a scale of 1 means that the model has only the samplers' latents.
        comfy_patch: The side of the patches that it then folds into the channels.
        musubi: The model's architecture in musubi-tuner.
    """

    comfy_scale: Literal["none", "statistics", "whole", "unknown"] = "none"
    comfy_patch: int = 1
    musubi: MusubiArchitecture | None = None

"""A diffusers folder, on disk or on the Hugging Face Hub."""

import logging
import re
from pathlib import Path

from sgm.errors import UserError
from vae_modules.weights.family import Params
from vae_modules.weights.files import Tensors, read_json, read_tensors

logger = logging.getLogger(__name__)

CONFIG_NAME = "config.json"
WEIGHTS_STEM = "diffusion_pytorch_model"

# A pipeline keeps its VAE in vae/, and may have another model's config at its top.
_CONFIG_PLACES = (f"vae/{CONFIG_NAME}", CONFIG_NAME)
_VARIANT_FILE = rf"{WEIGHTS_STEM}\.(?:(\w+)\.(?:safetensors|bin)|(?:safetensors|bin)\.index\.(\w+)\.json)"


class Folder:
    """A VAE as diffusers saves it, alone or in a pipeline."""

    def __init__(self, source: str) -> None:
        self.source = source
        root = self._fetch(*_CONFIG_PLACES)
        place = next((Path(place) for place in _CONFIG_PLACES if (root / place).is_file()), None)
        if place is None:
            raise UserError(
                f"{source} holds no model: it has no {' or '.join(_CONFIG_PLACES)}, and is not a run. "
                "Give a run's folder, a diffusers folder, or a file of weights."
            )
        self._subfolder = place.parent
        self._path = root / place.parent
        self.config: Params = read_json(root / place)

    def read_weights(self, variant: str | None) -> Tensors:
        files = self._weight_files(variant)
        others = self._variants()
        if not files and variant is None and len(others) == 1:
            logger.info("%s has only the variant %s: loading that.", self.source, others[0])
            files = self._weight_files(others[0])
        if not files:
            wanted = ".".join(filter(None, (WEIGHTS_STEM, variant, "safetensors")))
            fix = (
                f"Choose a variant: {', '.join(others)}"
                if others
                else "Check the variant, or download it again"
            )
            raise UserError(f"{self.source} has no {wanted}, nor its shards. {fix}.")
        return {name: tensor for file in files for name, tensor in read_tensors(file).items()}

    def _fetch(self, *names: str) -> Path:
        """The local root, with those of `names` in it that the source has."""
        return Path(self.source)

    def _files(self, *names: str) -> list[Path]:
        root = self._fetch(*((self._subfolder / name).as_posix() for name in names))
        return [root / self._subfolder / name for name in names]

    def _weight_files(self, variant: str | None) -> list[Path]:
        tag = f".{variant}" if variant else ""
        for suffix in ("safetensors", "bin"):
            whole, index = self._files(
                f"{WEIGHTS_STEM}{tag}.{suffix}", f"{WEIGHTS_STEM}.{suffix}.index{tag}.json"
            )
            if index.is_file():
                return self._files(*_shard_names(index))
            if whole.is_file():
                return [whole]
        return []

    def _variants(self) -> list[str]:
        matches = (re.fullmatch(_VARIANT_FILE, file.name) for file in self._path.iterdir())
        return sorted({match[1] or match[2] for match in matches if match})


class HubFolder(Folder):
    """Downloads only the files that are read: a pipeline's other models are many gigabytes."""

    def _fetch(self, *names: str) -> Path:
        import huggingface_hub  # slow to import, and a local model never needs it

        try:
            return Path(huggingface_hub.snapshot_download(self.source, allow_patterns=list(names)))
        except Exception as error:  # the Hub's errors and its HTTP client's share no narrower base
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{self.source} does not exist as a file or folder, and could not be fetched from the "
                f"Hugging Face Hub either ({type(error).__name__}: {reason}). "
                "Check the path, or the id and your access to it."
            ) from error


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(f"{index} must have a `weight_map` that names files beside it. Download it again.")
    return sorted(set(names))

"""A folder that holds a VAE, as diffusers or a publisher lays it out."""

import json
import logging
import re
from pathlib import Path

from sgm.errors import UserError, option
from sgm.io.files import check_readable
from sgm.io.tensor_files import Tensors, read_tensors
from vae_modules.weights.family import Params
from vae_modules.weights.registry import FAMILIES, family_of_config

logger = logging.getLogger(__name__)

CONFIG_NAME = "config.json"
WEIGHTS_STEM = "diffusion_pytorch_model"
MAX_JSON_BYTES = 16 * 2**20

# A pipeline keeps its VAE in vae/, and may have another model's config at its top.
PLACES = ("vae", ".")
_VARIANT_FILE = rf"{WEIGHTS_STEM}\.(?:(\w+)\.(?:safetensors|bin)|(?:safetensors|bin)\.index\.(\w+)\.json)"


class Folder:
    """A local folder with a VAE, at its top or in `vae/`.

    Attributes:
        config: The content of diffusers' `config.json`, or an empty dict if there is none.
        published_file: The original weight file, such as `3d-vae.pt`, if this is not a diffusers VAE.
    """

    def __init__(self, source: str, subfolder: str = "") -> None:
        self.source = source
        places = [Path(subfolder, place) for place in PLACES]
        config = next(filter(self._has, (place / CONFIG_NAME for place in places)), None)
        self.config: Params = read_json(self._root / config) if config else {}
        self._subfolder = config.parent if config else Path(subfolder)

        names = [name for family in FAMILIES for name in family.published_files]
        candidates = (
            [] if family_of_config(self.config) else [place / name for place in places for name in names]
        )
        files = list(filter(self._has, candidates))
        if len(files) > 1:
            raise UserError(f"{source} holds both {files[0]} and {files[1]}. Give the path of one.")
        if not (config or files):
            raise self._no_model(subfolder, names)
        self.published_file = self._root / files[0] if files else None

    def read_weights(self, variant: str | None) -> Tensors:
        """Return the diffusers weights of `variant`, such as "fp16", from one file or from its shards."""
        files = self._weight_files(variant)
        if not files and variant is None and len(others := self._variants()) == 1:
            logger.info("%s has only the variant %s: loading that.", self.source, others[0])
            files = self._weight_files(others[0])
        if not files:
            wanted = ".".join(filter(None, (WEIGHTS_STEM, variant, "safetensors")))
            raise UserError(f"{self.source} has no {wanted}, nor its shards. {self._advice_on_weights()}")
        return {name: tensor for file in files for name, tensor in read_tensors(self._root / file).items()}

    @property
    def _root(self) -> Path:
        return Path(self.source)

    def _has(self, file: Path) -> bool:
        """Whether `file` exists. If so, it can be read under `_root` from then on."""
        return (self._root / file).is_file()

    def _no_model(self, subfolder: str, names: list[str]) -> UserError:
        return UserError(
            f"{Path(self.source, subfolder).as_posix()} holds no model: it is not a run, and has none of "
            f"{', '.join([CONFIG_NAME, *names])} at its top or in vae/. "
            "Give a run's folder, a diffusers folder, or a file of weights."
        )

    def _advice_on_weights(self) -> str:
        return self._choose_from(self._variants())

    @staticmethod
    def _choose_from(variants: list[str]) -> str:
        if not variants:
            return "Check the variant, such as fp16, or download it again."
        return f"Choose a variant: {', '.join(variants)}. Give it as {option('variant')}."

    def _weight_files(self, variant: str | None) -> list[Path]:
        for names in weight_names(variant):
            index, whole = (self._subfolder / name for name in names)
            # What is on this machine comes first, which spares the Hub a request.
            candidates = sorted([index, whole], key=lambda file: not (self._root / file).is_file())
            if found := next(filter(self._has, candidates), None):
                return [whole] if found == whole else self._shards(index)
        return []

    def _shards(self, index: Path) -> list[Path]:
        shards = [index.with_name(name) for name in shard_names(self._root / index)]
        for shard in shards:
            if not self._has(shard):
                raise UserError(f"{Path(self.source, shard)} does not exist. {self._advice_on_weights()}")
        return shards

    def _variants(self) -> list[str]:
        matches = (
            re.fullmatch(_VARIANT_FILE, file.name) for file in (self._root / self._subfolder).iterdir()
        )
        return sorted({match[1] or match[2] for match in matches if match})


def weight_names(variant: str | None) -> list[tuple[str, str]]:
    """Return the names of the shards' index and of the whole file in each format, the preferred first."""
    tag = f".{variant}" if variant else ""
    return [
        (f"{WEIGHTS_STEM}.{suffix}.index{tag}.json", f"{WEIGHTS_STEM}{tag}.{suffix}")
        for suffix in ("safetensors", "bin")
    ]


def read_json(path: Path) -> Params:
    """Return the JSON object in `path`. Raise `UserError` for any other content."""
    check_readable(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for a config. Check the path.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Fix it or download it again.")
    return content


def shard_names(index: Path) -> list[str]:
    """Return the files that an index of sharded weights names."""
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(f"{index} must have a `weight_map` that names files beside it. Download it again.")
    return sorted(set(names))

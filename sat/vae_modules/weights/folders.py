"""A folder that holds a VAE, on disk or on the Hugging Face Hub."""

import json
import logging
import re
from pathlib import Path

from sgm.errors import UserError
from sgm.io.files import check_input
from sgm.io.tensor_files import Tensors, read_tensors
from vae_modules.weights.family import Params
from vae_modules.weights.registry import FAMILIES

logger = logging.getLogger(__name__)

CONFIG_NAME = "config.json"
WEIGHTS_STEM = "diffusion_pytorch_model"
MAX_JSON_BYTES = 16 * 2**20

# A pipeline keeps its VAE in vae/, and may have another model's config at its top.
_PLACES = ("vae", ".")
_NOT_FETCHED = "does not exist as a file or folder, and could not be fetched from the Hugging Face Hub"
_VARIANT_FILE = rf"{WEIGHTS_STEM}\.(?:(\w+)\.(?:safetensors|bin)|(?:safetensors|bin)\.index\.(\w+)\.json)"


class Folder:
    """A local folder with a VAE, at its top or in `vae/`.

    Attributes:
        config: The content of diffusers' `config.json`, or an empty dict if there is none.
        published_file: The original weight file, such as `3d-vae.pt`, if this is not a diffusers VAE.
    """

    _missing_hint = ""  # appended to errors about a missing file

    def __init__(self, source: str, subfolder: str = "") -> None:
        self.source = source
        places = [Path(subfolder, place) for place in _PLACES]
        configs = self._existing([place / CONFIG_NAME for place in places])
        self.config: Params = read_json(self._root / configs[0]) if configs else {}
        self._subfolder = configs[0].parent if configs else Path(subfolder)

        names = [name for family in FAMILIES for name in family.published_files]
        is_vae = any(self.config.get("_class_name") == family.diffusers_class for family in FAMILIES)
        files = [] if is_vae else self._existing([place / name for place in places for name in names])
        if len(files) > 1:
            raise UserError(f"{source} holds both {files[0]} and {files[1]}. Give the path of one.")
        if not (configs or files):
            raise self._no_model(subfolder, names)
        self.published_file = self._root / files[0] if files else None

    def read_weights(self, variant: str | None) -> Tensors:
        """Return the diffusers weights of `variant`, such as "fp16", from one file or from its shards."""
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
            raise UserError(f"{self.source} has no {wanted}, nor its shards. {fix}.{self._missing_hint}")
        return {name: tensor for file in files for name, tensor in read_tensors(file).items()}

    def _no_model(self, subfolder: str, names: list[str]) -> UserError:
        return UserError(
            f"{Path(self.source, subfolder).as_posix()} holds no model: it is not a run, and has none of "
            f"{', '.join([CONFIG_NAME, *names])} at its top or in vae/. "
            "Give a run's folder, a diffusers folder, or a file of weights."
        )

    def _fetch(self, files: list[Path]) -> Path:
        """Make those of `files` that exist available locally, and return their root folder."""
        return Path(self.source)

    def _existing(self, files: list[Path]) -> list[Path]:
        self._root = self._fetch(files)
        return [file for file in files if (self._root / file).is_file()]

    def _files(self, *names: str) -> list[Path]:
        root = self._fetch([self._subfolder / name for name in names])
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
        matches = (
            re.fullmatch(_VARIANT_FILE, file.name) for file in (self._root / self._subfolder).iterdir()
        )
        return sorted({match[1] or match[2] for match in matches if match})


class HubFolder(Folder):
    """A Hub repository. Only the VAE's files are downloaded: a pipeline's other models are large."""

    _missing_hint = " If you are offline, only the files in the Hugging Face cache are seen."

    def __init__(self, source: str, subfolder: str = "", revision: str | None = None) -> None:
        self._revision = revision
        self._snapshot: Path | None = None  # the commit's folder in the cache, once a file has shown it
        self._is_unreachable = False
        super().__init__(source, subfolder)

    def _fetch(self, files: list[Path]) -> Path:
        """Files are asked for by name, since some mirrors cannot list a repository."""
        for file in files:
            if path := self._download(file):
                self._snapshot = path.parents[len(file.parts) - 1]
        return self._snapshot or Path(self.source)

    def _no_model(self, subfolder: str, names: list[str]) -> UserError:
        if not self._is_unreachable:
            return super()._no_model(subfolder, names)
        return UserError(
            f"{self.source} {_NOT_FETCHED}: you are offline or the Hub is down, and the cache lacks the "
            "files. Check the path, or your connection and HF_HUB_OFFLINE."
        )

    def _download(self, file: Path) -> Path | None:
        # Slow to import, and a local model never needs it.
        from huggingface_hub import errors, hf_hub_download

        # A branch may move between two files.
        revision = self._snapshot.name if self._snapshot else self._revision
        try:
            return Path(hf_hub_download(self.source, file.as_posix(), revision=revision))
        except errors.LocalEntryNotFoundError:
            self._is_unreachable = True
            return None
        except errors.EntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise UserError(
                f"{self.source} has no branch, tag or commit {self._revision}. Check the revision."
            ) from error
        except Exception as error:  # the Hub's errors and its HTTP client's share no narrower base
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{self.source} {_NOT_FETCHED} either ({type(error).__name__}: {reason}). "
                "Check the path, or the id and your access to it."
            ) from error


def read_json(path: Path) -> Params:
    """Return the JSON object in `path`. Raise `UserError` for any other content."""
    check_input(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise UserError(f"{path} is over {MAX_JSON_BYTES >> 20} MiB, too large for a config. Check the path.")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON ({error}). Fix it or download it again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object. Fix it or download it again.")
    return content


def _shard_names(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise UserError(f"{index} must have a `weight_map` that names files beside it. Download it again.")
    return sorted(set(names))

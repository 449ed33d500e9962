"""Published VAEs that are small enough to download for a test or a benchmark."""

import functools
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

REPOSITORIES = {"stable_diffusion": "stabilityai/sd-vae-ft-mse", "sdxl": "stabilityai/sdxl-vae"}

_FILES = ("config.json", "diffusion_pytorch_model.safetensors")
_PROBE_SECONDS = 5


def cached(name: str) -> Path | None:
    """The diffusers folder of one of `REPOSITORIES` in the Hugging Face cache, or None. Uses no network."""
    paths = [try_to_load_from_cache(REPOSITORIES[name], file) for file in _FILES]
    return Path(str(paths[0])).parent if all(isinstance(path, str) for path in paths) else None


@functools.cache
def fetch(name: str) -> Path | None:
    """As `cached`, but downloads what is missing. None if the Hub does not answer within a few seconds."""
    if folder := cached(name):
        return folder
    try:
        # A download retries for half a minute before it gives up.
        get_hf_file_metadata(hf_hub_url(REPOSITORIES[name], _FILES[0]), timeout=_PROBE_SECONDS)
        for file in _FILES:  # by name, since some mirrors cannot list a repository
            hf_hub_download(REPOSITORIES[name], file)
    except Exception:  # the Hub's errors and its HTTP client's share no narrower base
        return None
    return cached(name)

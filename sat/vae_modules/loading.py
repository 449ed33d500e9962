"""Building a model from a saved source, a config, or both. `load_vae` also serves both commands."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sgm.config import instantiate_from_config
from sgm.config.schema import plain
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.files import PathLike, real_path, user_path
from sgm.io.tensor_files import Tensors
from sgm.kernels import choose_backend
from sgm.kernels.deferred import working_dtype
from sgm.parallel import Plan
from sgm.runs.folder import BEST, LATEST, RUN_MARKER, is_run
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.weights.registry import family_of_model
from vae_modules.weights.sources import ModelSource, open_source

logger = logging.getLogger(__name__)


def load_vae(
    source: PathLike | nn.Module | Tensors | None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    plan: Plan | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    variant: str | None = None,
    ema: bool = True,
    revision: str | None = None,
    subfolder: str | None = None,
) -> VideoAutoencoder:
    """Load a VAE in eval mode. A missing, extra or misshapen weight is an error.

    Args:
        source: A run's folder or one checkpoint in it; a publisher's single file, or a whole checkpoint; a
            folder or Hugging Face id with such a file, a diffusers VAE or a pipeline; a diffusers model or a
            state dict, which is copied. None builds `config` as it stands: from its `ckpt_path`, or else
            untrained.
        dtype: The type of the weights, which is also the type to compute in. An image VAE that may
            overflow float16 only returns that type, and computes in float32.
        device: "meta" builds the model and reads no weights.
        plan: How to run. A run's own plan is never inherited.
        config: `target` and `params` of the autoencoder, in place of the source's architecture.
        variant: Which of a diffusers folder's weights, such as "fp16".
        ema: Whether to take a run's averaged weights, where it has them.
        revision: A branch, tag or commit of a Hugging Face id.
        subfolder: Where in the folder or the id to look.

    Example:
        >>> vae = load_vae("model", plan=Plan(memory="1GiB")).requires_grad_(False)
        >>> z = vae.encode(torch.zeros(1, 3, 9, 16, 24))
        >>> z.shape, vae.decode(z).shape
        (torch.Size([1, 4, 3, 2, 3]), torch.Size([1, 3, 9, 16, 24]))
    """
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UserError(f"dtype is {dtype!r}. Give a floating-point type, such as torch.float32.")
    config = plain(config)
    is_meta = torch.device(device).type == "meta"
    if source is None:
        if config is None:
            raise UserError("There is no model to load. Give a source, a config or both.")
        vae = _instantiate(config, plan, "meta" if is_meta else "cpu", read_ckpt_path=not is_meta)
        return vae.to(device, dtype).eval()

    saved = open_source(source, variant, ema, revision, subfolder)
    config = saved.architecture() if config is None else saved.complete(config)
    vae = _instantiate(config, plan, "meta")
    saved.describe(vae)  # before the cast, which its config's `force_upcast` decides
    vae.to(dtype)
    if not is_meta and (left_out := saved.load_into(vae, _ignored_keys(config, source, saved), device)):
        logger.warning("ignore_keys leaves %d weights at their initial values, untrained.", len(left_out))
        initial = _instantiate(config, plan, "cpu").state_dict()
        own = vae.state_dict()
        weights = {key: initial[key].to(device, own[key].dtype) for key in left_out}
        vae.load_state_dict(weights, strict=False, assign=True)
    return vae.eval()


def describe_model(vae: Autoencoder) -> str:
    """One line: its family and compression, and the device, type and backend in which it would now run."""
    family = family_of_model(vae)
    name = family.name if family else f"{type(vae.encoder).__name__} and {type(vae.decoder).__name__}"
    compression = f"{vae.time_factor}x{vae.space_factor}x{vae.space_factor}"
    if vae.upscale > 1:
        compression += f", upscaled {vae.upscale}x"
    with vae.decoder.safe_autocast():
        dtype = working_dtype(vae.last_layer)
    backend = choose_backend(vae.runner.effective_plan.kernels, vae.device, dtype)
    backend_name = type(backend).__name__.removesuffix("Backend").lower() or "plain"
    return (
        f"{name}; compression {compression}, {vae.encoder.in_channels} to {vae.latent_channels} channels; "
        f"device {vae.device}; {str(dtype).removeprefix('torch.')}; backend {backend_name}"
    )


def model_files(source: str) -> list[Path]:
    """The files on this machine of a saved model, and of the rest of its run or pipeline."""
    path = real_path(user_path(source))
    try:
        if is_run(path):
            run = path if (path / RUN_MARKER).is_file() else path.parent
            files = [run / name for name in (RUN_MARKER, LATEST, BEST)]
            folders = {record.parent for record in run.glob("*/checkpoint.json")}
        else:
            files = []
            roots = [path] if path.exists() else _cached_snapshots(source)
            folders = {*roots, *(root / "vae" for root in roots)}
            folders |= {config.parent for root in roots for config in root.glob("*/*config.json")}
        return files + [file for folder in folders for file in folder.glob("*") if file.is_file()]
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}. Check the path.") from error


def _cached_snapshots(hub_id: str) -> list[Path]:
    from huggingface_hub.constants import HF_HUB_CACHE  # slow to import, and a local model never needs it

    return list(Path(HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}").glob("snapshots/*"))


def _ignored_keys(
    config: Mapping[str, Any], source: PathLike | nn.Module | Tensors, saved: ModelSource
) -> Sequence[str]:
    """A config's `ignore_keys` apply to the file that it starts from, not to a run that it trained."""
    params = config.get("params") or {}
    if not (saved.is_bare or str(source) == params.get("ckpt_path")):
        return ()
    return params.get("ignore_keys") or ()


def _instantiate(
    config: Mapping[str, Any], plan: Plan | None, device: str, read_ckpt_path: bool = False
) -> VideoAutoencoder:
    replaced = set() if read_ckpt_path else {"ckpt_path", "ignore_keys"}
    if plan is not None:
        replaced |= {"cp_size", "plan"}
    params = {key: value for key, value in (config.get("params") or {}).items() if key not in replaced}
    with torch.device(device):
        vae = instantiate_from_config({**config, "params": params})
    if not isinstance(vae, VideoAutoencoder):
        raise UserError(f"The config builds a {type(vae).__name__}. Its target must be a VideoAutoencoder.")
    if plan is not None:
        vae.plan = plan
    return vae

"""Open a saved model, whatever its format."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from sgm.config import instantiate_from_config
from sgm.errors import UserError
from sgm.io.files import PathLike
from sgm.parallel import Plan
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.weights.matching import match_weights
from vae_modules.weights.sources import Source, open_source

logger = logging.getLogger(__name__)


def load_vae(
    source: PathLike | nn.Module,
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
        source: A run's folder or one checkpoint in it; CogVideoX's 3d-vae.pt or Wan's single file; a
            folder or Hugging Face id with such a file, a diffusers VAE or a pipeline; or a diffusers model,
            which is copied.
        device: "meta" builds the model and reads no weights.
        plan: How to run. A run's own plan is never inherited.
        config: `target` and `params` of the autoencoder, in place of the source's architecture.
        variant: Which of a diffusers folder's weights, such as "fp16".
        ema: Whether to take a run's averaged weights, where it has them.
        revision: A branch, tag or commit of a Hugging Face id.
        subfolder: Where in the folder or the id to look.
    """
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise UserError(f"dtype is {dtype!r}. Give a floating-point type, such as torch.float32.")
    saved = open_source(source, variant, ema, revision, subfolder)
    config = saved.architecture() if config is None else config
    vae = _build(config, plan, "meta").to(dtype)
    vae.latent_scale, vae.source_config = saved.latent_scale, saved.diffusers_config
    if torch.device(device).type != "meta":
        tensors, empty = saved.tensors(), vae.state_dict()
        names = match_weights(vae, tensors, saved.name, _ignored_keys(config, source, saved))
        weights = {ours: tensors[theirs] for ours, theirs in names.items()}
        if left_out := len(empty) - len(weights):
            logger.warning("ignore_keys leaves %d weights at their initial values, untrained.", left_out)
            weights = _build(config, plan, "cpu").state_dict() | weights
        # Copies, so that the model neither pages its weights in from the file nor changes with it.
        state = {
            key: tensor.detach().to(
                device, empty[key].dtype, copy=True, memory_format=torch.contiguous_format
            )
            for key, tensor in weights.items()
        }
        vae.load_state_dict(state, assign=True)
    return vae.eval()


def _ignored_keys(config: Mapping[str, Any], source: PathLike | nn.Module, saved: Source) -> Sequence[str]:
    """They describe the file that a config starts from. A run that it then trained must load whole."""
    params = config.get("params") or {}
    if not (saved.is_bare or str(source) == params.get("ckpt_path")):
        return ()
    keys = params.get("ignore_keys") or ()
    return [keys] if isinstance(keys, str) else keys


def _build(config: Mapping[str, Any], plan: Plan | None, device: str) -> VideoAutoencoder:
    # The source stands in for a config's own weights, and the plan for its cp_size.
    replaced = {"ckpt_path", "ignore_keys"} | (set() if plan is None else {"cp_size", "plan"})
    params = {key: value for key, value in (config.get("params") or {}).items() if key not in replaced}
    with torch.device(device):
        vae = instantiate_from_config({**config, "params": params})
    if not isinstance(vae, VideoAutoencoder):
        raise UserError(f"The config builds a {type(vae).__name__}. Its target must be a VideoAutoencoder.")
    if plan is not None:
        vae.plan = plan
    return vae

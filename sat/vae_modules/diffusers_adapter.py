"""`pipe.vae = accelerate(pipe.vae)`: a diffusers VAE whose networks run on our layers.

The result is still an instance of its diffusers class, and that class still owns the weights. So its config,
`.to()`, slicing, outputs, saving and offload hooks are diffusers' own, and only the two methods that run
the networks are replaced.
"""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import nn

from sgm.errors import UserError
from sgm.inference.schedule import OverBudgetError
from sgm.parallel import Plan
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.loading import load_vae
from vae_modules.weights.matching import match_weights

DiffusersVae = TypeVar("DiffusersVae", bound=nn.Module)


def accelerate(diffusers_vae: DiffusersVae, plan: Plan | None = None) -> DiffusersVae:
    """Return a VAE to assign to a pipeline. It shares its weights with `diffusers_vae`, which still works."""
    if not isinstance(diffusers_vae, nn.Module):
        raise UserError(f"accelerate takes a pipeline's `.vae`, not a {type(diffusers_vae).__name__}.")
    model = load_vae(diffusers_vae, device="meta", plan=plan)
    names = match_weights(model, diffusers_vae.state_dict(), type(diffusers_vae).__name__)
    accelerated = copy.copy(diffusers_vae)
    diffusers_class: type = type(diffusers_vae)
    accelerated.__class__ = _accelerated_class(diffusers_class)
    # Set past nn.Module, which would register the model and so list and save every weight twice.
    vars(accelerated).update(_model=model, _weight_names=names)
    return accelerated


class _Accelerated(nn.Module):
    """Overrides what diffusers' `encode` and `decode` call for a batch, or for each slice of it."""

    _model: VideoAutoencoder
    _weight_names: dict[str, str]

    def _encode(self, x: torch.Tensor) -> torch.Tensor:
        video = _as_video(x)
        # Pipelines count on diffusers' number of latents, which rounds down where ours rounds up.
        spare_frames = (video.shape[2] - 1) % self._model.time_factor
        video = video[:, :, : video.shape[2] - spare_frames]
        moments = self._run(lambda: self._model.encode(video, unregularized=True)[0])
        return _like(moments, x)

    def _decode(self, z: torch.Tensor, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        sample = _like(self._run(lambda: self._model.decode(_as_video(z))), z)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def _run(self, call: Callable[[], torch.Tensor]) -> torch.Tensor:
        """Scripts enable tiling to fit in memory, so tiles are used only where no exact way fits."""
        model = self._model
        model.checkpoint_activations = bool(self.is_gradient_checkpointing)
        with self._lent_weights():
            try:
                return call()
            except OverBudgetError:
                if not self.use_tiling:
                    raise
            plan, model.plan = model.plan, replace(model.runner.effective_plan, tiles=True)
            try:
                return call()
            finally:
                model.plan = plan

    @contextmanager
    def _lent_weights(self) -> Iterator[None]:
        """Run our model on the parameters as they are now: loading and offloading replace them."""
        try:
            with ExitStack() as stack:
                for module in self.modules():
                    _bring_weights(module, stack)
                self._tie_parameters()
                yield
        finally:
            self._tie_parameters()

    def _tie_parameters(self) -> None:
        parameters = dict(self.named_parameters())
        for ours, theirs in self._weight_names.items():
            if theirs not in parameters:
                raise UserError(f"The VAE has lost {theirs}. Merge any LoRA into it before `accelerate`.")
            if self._model.get_parameter(ours) is not parameters[theirs]:
                owner, _, name = ours.rpartition(".")
                self._model.get_submodule(owner).register_parameter(name, parameters[theirs])


@functools.cache
def _accelerated_class(diffusers_class: type) -> type:
    if issubclass(diffusers_class, _Accelerated):
        return diffusers_class
    # Under diffusers' own name, which a saved pipeline records, so that it loads without this package.
    names = {"__module__": diffusers_class.__module__}
    return type(diffusers_class.__name__, (_Accelerated, diffusers_class), names)


def _bring_weights(module: nn.Module, stack: ExitStack) -> None:
    """Stand in for the hooks on a layer's `forward`, which is never called."""
    if hooks := getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
        raise UserError(
            f"An accelerated VAE cannot run under diffusers' {', '.join(hooks)}. "
            "Leave the VAE out of it, or use `enable_model_cpu_offload`."
        )
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        # Hugging Face's package of that name, which set the hook.
        from accelerate.utils import align_module_device  # type: ignore[import, unused-ignore]

        stack.enter_context(align_module_device(module))


def _as_video(x: torch.Tensor) -> torch.Tensor:
    return x.unsqueeze(2) if x.ndim == 4 else x


def _like(video: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
    # Contiguous, as scripts call `.view` on what diffusers returns.
    return (video.squeeze(2) if given.ndim == 4 else video).contiguous()

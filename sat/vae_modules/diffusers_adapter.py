"""`pipe.vae = accelerate(pipe.vae)`: a diffusers VAE whose networks run on our layers.

The result is still an instance of its diffusers class, and that class still owns the weights. So its config,
`.to()`, slicing, outputs, saving and offload hooks are diffusers' own, and only the two methods that run
the networks are replaced.
"""

import functools
import inspect
import logging
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.inference.calls import check_input
from sgm.inference.conditions import takes_timestep
from sgm.inference.runner import Runner
from sgm.inference.schedule import OverBudgetError
from sgm.inference.sessions import Session
from sgm.layers import Network
from sgm.parallel import Plan
from sgm.parallel.agreement import shared_refusal
from sgm.parallel.distributed import world_size
from sgm.parallel.eager import eager
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.diffusers_checks import (
    ModuleSettings,
    check_call_path,
    check_unmodified,
    decode_arguments,
    hook_error,
    module_settings,
    uncompiled,
)
from vae_modules.diffusers_framing import diffusers_framing, output_size
from vae_modules.diffusers_time_tiles import in_time_tiles, run_as_one_of
from vae_modules.loading import load_vae
from vae_modules.weights.hunyuan1 import Hunyuan1
from vae_modules.weights.matching import match_weights, own_weights
from vae_modules.weights.registry import family_of_class
from vae_modules.weights.tiny import Taesd

logger = logging.getLogger(__name__)

DiffusersVae = TypeVar("DiffusersVae", bound=nn.Module)

# A custom operator cannot take a module as an argument, so it looks its VAE up by `id`.
_instances: weakref.WeakValueDictionary[int, "_Accelerated"] = weakref.WeakValueDictionary()
# Offloading moves the shared weights for the length of a call, so such calls take turns.
_offloading = threading.RLock()


def accelerate(diffusers_vae: DiffusersVae, plan: Plan | None = None) -> DiffusersVae:
    """Run a diffusers VAE on our layers, optionally split across ranks.

    Args:
        diffusers_vae: Of any family that `load_vae` takes.
        plan: How to run. With several ranks, each must call `accelerate`, and then make the same calls
            to the VAE with the same tensors.

    Returns:
        An instance of the same diffusers class, with diffusers' methods and tensor shapes. It shares its
        weights with `diffusers_vae`, which still works.

    Raises:
        UserError: If the VAE's layers have been changed in a way that our networks cannot follow.

    Example:
        >>> from diffusers import AutoencoderKLWan
        >>> fast = accelerate(AutoencoderKLWan.from_pretrained("model"), plan=Plan(chunk_frames=4))
        >>> fast.decode(torch.zeros(1, 4, 3, 2, 3)).sample.shape
        torch.Size([1, 3, 9, 16, 24])
    """
    if not isinstance(diffusers_vae, nn.Module):
        raise UserError(f"accelerate takes a pipeline's `.vae`, not a {type(diffusers_vae).__name__}.")
    original: Any = getattr(diffusers_vae, "_orig_mod", diffusers_vae)  # inside `torch.compile(vae)`
    state = _state_for(original, plan)
    accelerated = _new_accelerated(getattr(original, "_diffusers_class", type(original)))
    for name, value in original.__getstate__().items():
        vars(accelerated)[name] = _rebound(name, value, original, accelerated)
    vars(accelerated).update(state)
    _check_gpu(accelerated._model, _execution_device(original))
    return accelerated


def _state_for(vae: Any, plan: Plan | None) -> dict[str, Any]:
    """Check a diffusers VAE, and return the attributes that `_Accelerated` adds to it.

    They must bypass `nn.Module.__setattr__`, which would register `_model` and so save every weight twice.
    """
    model = load_vae(vae, device="meta", plan=plan)
    diffusers_class = getattr(vae, "_diffusers_class", type(vae))
    with torch.device("meta"):
        stock = diffusers_class.from_config(model.source_config)
    model.encoder.overflows_float16 = model.decoder.overflows_float16 = False  # the pipeline upcasts
    if model.upscale > 1:
        model.decoder.end_with(None)  # diffusers leaves the pixel shuffle to its caller
    settings = module_settings(stock)
    arguments = decode_arguments(stock)
    if not _is_tiny(diffusers_class):
        check_call_path(stock, "return_dict" in arguments)
    check_unmodified(vae, settings)
    return {
        "_model": model,
        "_weight_names": match_weights(model, own_weights(vae), diffusers_class.__name__),
        "_stock_settings": settings,
        "_decode_arguments": arguments,
    }


class _Accelerated(nn.Module):
    """A mixin that overrides `_encode` and `_decode`, through which diffusers runs its networks."""

    _diffusers_class: type
    _model: VideoAutoencoder
    _weight_names: dict[str, str]
    _stock_settings: ModuleSettings
    _decode_arguments: Sequence[str] = ("return_dict",)

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_accelerated, (self._diffusers_class,), self.__getstate__()

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise hook_error("group_offloading")

    def enable_layerwise_casting(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise hook_error("layerwise_casting")

    def encode_session(self, **options: Any) -> Session:
        """As that of a model from `load_vae`: it takes and returns five axes, and samples the posterior."""
        return self._on_shared_weights(self._model.encode_session(**options))

    def decode_session(self, **options: Any) -> Session:
        """As that of a model from `load_vae`."""
        return self._on_shared_weights(self._model.decode_session(**options))

    def _on_shared_weights(self, session: Session) -> Session:
        @contextmanager
        def around() -> Iterator[None]:
            self._fetch_offloaded()
            with self._shared_weights():
                with self._model.runner.shared_refusal(self._model.decoder):
                    self._follow_settings()
                yield

        session.around = around
        session.settings["checkpoint"] = bool(self.is_gradient_checkpointing)
        return session

    def _follow_settings(self) -> None:
        """Take up what a user has set since the last call, or refuse it."""
        check_unmodified(self, self._stock_settings)
        family_of_class(self._diffusers_class.__name__).follow(self._model, self)

    def _fetch_offloaded(self) -> None:
        """As diffusers' own `encode` and `decode` do first."""
        if (hook := getattr(self, "_hf_hook", None)) is not None:
            hook.pre_forward(self)

    def _encode(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # LTX-2's may be asked to be causal, which it always is.
        return _with_ndim_of(self._call("encoder", _as_video(x)), x)

    def _decode(self, z: Tensor, *args: Any, **kwargs: Any) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        names = self._decode_arguments
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if given.get("causal") and self._model.decoder.lag:
            raise UserError(
                "An accelerated decoder cannot turn causal for one call. Set `decoder_causal` in its config."
            )
        sample = _with_ndim_of(self._call("decoder", _as_video(z), given.get("temb")), z)
        if "return_dict" not in names:
            return sample
        return DecoderOutput(sample=sample) if given.get("return_dict", True) else (sample,)

    def _call(self, network: str, x: Tensor, timestep: Tensor | None = None, tiles: int = 1) -> Tensor:
        """Run a network. Under `torch.compile` it is one operator, as `fullgraph=True` allows no break."""
        if torch.compiler.is_compiling() and not (
            torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
        ):
            return _run_operator(x, id(self), network, timestep, tiles)
        return self._run(network, x, timestep, tiles)

    @eager
    def _run(self, name: str, x: Tensor, timestep: Tensor | None, tiles: int) -> Tensor:
        """Run a network exactly. If that cannot fit in memory and tiling is enabled, run it in tiles.

        Args:
            tiles: How many calls like this one share the budget.
        """
        runner = self._model.runner
        network: Network = getattr(self._model, name)
        is_timed = takes_timestep(network)
        with shared_refusal(runner.grid, x.device):
            self._follow_settings()
            check_input(network, x)
            frames, framing = diffusers_framing(network, x.shape[2:])
            if is_timed and timestep is None:
                raise UserError("This decoder takes a timestep. Give one for each clip: `decode(z, temb)`.")
        settings = {
            "timestep": timestep if is_timed else None,
            "checkpoint": bool(self.is_gradient_checkpointing),
            "framing": framing,
            "options": {"the method": f"an accelerated {name}"},
        }
        with self._shared_weights():
            try:
                y = run_as_one_of(tiles, runner, network, x[:, :, :frames], **settings)
            except OverBudgetError:
                with shared_refusal(runner.grid, x.device):
                    if network.tiles or not self.use_tiling:
                        raise
                tiled = Runner(replace(runner.effective_plan, tiles=True))
                y = run_as_one_of(tiles, tiled, network, x[:, :, :frames], **settings)
        return network.clamped(y)

    @contextmanager
    def _shared_weights(self) -> Iterator[None]:
        """Point our model at the VAE's current parameters, since loading and offloading replace them."""
        offloaded = [module for module in self.modules() if _is_offloaded(module)]
        with ExitStack() as stack:
            if offloaded:
                # Hugging Face's package of that name, whose hooks never fire since no `forward` is called.
                from accelerate.utils import align_module_device  # type: ignore[import, unused-ignore]

                stack.enter_context(_offloading)
                stack.callback(self._tie_parameters)  # lets go of the weights on the device
                for module in offloaded:
                    stack.enter_context(align_module_device(module))
            self._tie_parameters()
            yield

    def _tie_parameters(self) -> None:
        parameters = own_weights(self)
        for ours, theirs in self._weight_names.items():
            if theirs not in parameters:
                raise UserError(f"The VAE has lost {theirs}. Merge any LoRA into it before `accelerate`.")
            owner, _, name = ours.rpartition(".")
            if getattr(layer := self._model.get_submodule(owner), name) is not parameters[theirs]:
                setattr(layer, name, parameters[theirs])


class _AcceleratedHunyuan1(_Accelerated):
    """Its tiles in time are on by default, and change the result. Each is a call of its own."""

    def _call(self, network: str, x: Tensor, timestep: Tensor | None = None, tiles: int = 1) -> Tensor:
        return in_time_tiles(
            self, network, x, lambda tile, count: _Accelerated._call(self, network, tile, None, count)
        )


class _AcceleratedTiny(_Accelerated):
    """`AutoencoderTiny` calls its networks straight from `encode` and `decode`, so these are replaced."""

    def encode(self, x: Tensor, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders.autoencoder_tiny import AutoencoderTinyOutput

        latents = self._in_slices("encoder", x)[:, : self._model.latent_channels].contiguous()
        return AutoencoderTinyOutput(latents=latents) if return_dict else (latents,)

    def decode(self, x: Tensor, generator: torch.Generator | None = None, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        sample = self._in_slices("decoder", x)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def _in_slices(self, network: str, x: Tensor) -> Tensor:
        self._fetch_offloaded()
        parts = x.split(1) if self.use_slicing else [x]
        results = [_with_ndim_of(self._call(network, _as_video(part)), part) for part in parts]
        return torch.cat(results) if self.use_slicing else results[0]


def _is_tiny(diffusers_class: type) -> bool:
    return diffusers_class.__name__ == Taesd.diffusers_class


@torch.library.custom_op("halo_vae::run", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _run_operator(x: Tensor, vae: int, network: str, timestep: Tensor | None, tiles: int) -> Tensor:
    return _instances[vae]._run(network, x, timestep, tiles).to(x).contiguous()


@_run_operator.register_fake
def _(x: Tensor, vae: int, network: str, timestep: Tensor | None, tiles: int) -> Tensor:
    layers: Network = getattr(_instances[vae]._model, network)
    return x.new_empty((x.shape[0], layers.out_channels, *output_size(layers, x.shape[2:])))


@functools.cache
def _accelerated_class(diffusers_class: Any) -> Any:
    @functools.wraps(diffusers_class.__init__)  # `from_config` and `from_pretrained` read its signature
    def initialise(self: Any, *args: Any, **kwargs: Any) -> None:
        diffusers_class.__init__(self, *args, **kwargs)
        vars(self).update(_state_for(self, None))
        _instances[id(self)] = self

    # A saved pipeline records the class's name. Keep diffusers', so that it loads without this package.
    members = {
        "__module__": diffusers_class.__module__,
        "_diffusers_class": diffusers_class,
        "__init__": initialise,
    }
    if not diffusers_class._supports_gradient_checkpointing:  # as Wan. Our layers do in every family
        members |= {"_supports_gradient_checkpointing": True, "gradient_checkpointing": False}
    mixins = {Taesd.diffusers_class: _AcceleratedTiny, Hunyuan1.diffusers_class: _AcceleratedHunyuan1}
    mixin = mixins.get(diffusers_class.__name__, _Accelerated)
    return type(diffusers_class.__name__, (mixin, diffusers_class), members)


def _new_accelerated(diffusers_class: type) -> Any:
    """Return an instance with no state. Pickles name this function, since the class is dynamic."""
    accelerated = object.__new__(_accelerated_class(diffusers_class))
    _instances[id(accelerated)] = accelerated
    return accelerated


def _rebound(name: str, value: Any, original: nn.Module, accelerated: nn.Module) -> Any:
    """Return an attribute of `original` for use on `accelerated`, with methods bound to the latter."""
    if isinstance(value, MethodType) and value.__self__ is original:
        return MethodType(value.__func__, accelerated)
    if isinstance(value, functools.partial) and value.args == (original,):  # an offload hook's `forward`
        rebound = functools.partial(value.func, accelerated)
        return functools.update_wrapper(rebound, MethodType(type(accelerated).forward, accelerated))
    if name not in ("forward", "encode", "decode", "_encode", "_decode"):
        return value
    if (method := uncompiled(value)) is not value and inspect.ismethod(method):
        return _rebound(name, method, original, accelerated)  # nothing of it is left to compile
    raise UserError(f"The VAE's `{name}` has been replaced. Replace it after `accelerate`, on the result.")


def _execution_device(vae: Any) -> torch.device:
    """Return the device on which the VAE runs. Under offloading its weights are stored elsewhere."""
    devices = (
        getattr(getattr(module, "_hf_hook", None), "execution_device", None) for module in vae.modules()
    )
    return torch.device(next((device for device in devices if device is not None), vae.device))


def _check_gpu(model: VideoAutoencoder, device: torch.device) -> None:
    """Report ranks that share a GPU, before denoising starts. `pipe.to("cuda")` often means GPU 0."""
    if device.type != "cuda" or world_size() == 1:
        return
    model.grid.connect(device)
    if device.index not in (None, torch.cuda.current_device()):
        logger.warning(
            "The VAE is on %s, but this rank's GPU is cuda:%d, so ranks may be sharing one. "
            "Use `pipe.to(sgm.parallel.start_distributed())`.",
            device,
            torch.cuda.current_device(),
        )


def _is_offloaded(module: nn.Module) -> bool:
    return bool(getattr(getattr(module, "_hf_hook", None), "offload", False))


def _as_video(x: Tensor) -> Tensor:
    return x.unsqueeze(2) if x.ndim == 4 else x


def _with_ndim_of(video: Tensor, given: Tensor) -> Tensor:
    # Contiguous, as scripts call `.view` on what diffusers returns.
    return (video.squeeze(2) if given.ndim == 4 else video).contiguous()

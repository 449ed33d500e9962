"""`pipe.vae = accelerate(pipe.vae)`: a diffusers VAE whose networks run on our layers.

The result is still an instance of its diffusers class, and that class still owns the weights. So its config,
`.to()`, slicing, outputs, saving and offload hooks are diffusers' own, and only the two methods that run
the networks are replaced.
"""

import functools
import inspect
import logging
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.inference.eager import eager
from sgm.inference.schedule import OverBudgetError
from sgm.layers import Network
from sgm.parallel import Plan
from sgm.parallel.agreement import shared_refusal
from sgm.parallel.distributed import world_size
from vae_modules import diffusers_checks as checks
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.loading import load_vae
from vae_modules.weights.matching import match_weights
from vae_modules.weights.modules import own_weights

logger = logging.getLogger(__name__)

DiffusersVae = TypeVar("DiffusersVae", bound=nn.Module)

# An operator takes no module, so it finds its VAE by `id`.
_instances: weakref.WeakValueDictionary[int, "_Accelerated"] = weakref.WeakValueDictionary()


def accelerate(diffusers_vae: DiffusersVae, plan: Plan | None = None) -> DiffusersVae:
    """Return a VAE to assign to a pipeline. It shares its weights with `diffusers_vae`, which still works.

    Args:
        diffusers_vae: An `AutoencoderKLCogVideoX`, `AutoencoderKLWan` or `AutoencoderKL`.
        plan: How to run. If it has several ranks, each calls `accelerate`, and then the VAE alike.

    Raises:
        UserError: If the VAE has been changed in a way that our networks cannot follow.
    """
    if not isinstance(diffusers_vae, nn.Module):
        raise UserError(f"accelerate takes a pipeline's `.vae`, not a {type(diffusers_vae).__name__}.")
    original: Any = getattr(diffusers_vae, "_orig_mod", diffusers_vae)  # inside `torch.compile(vae)`
    model = load_vae(original, device="meta", plan=plan)
    diffusers_class = getattr(original, "_diffusers_class", type(original))
    with torch.device("meta"):
        stock = diffusers_class.from_config(model.source_config)
    layout = checks.layout_of(stock)
    checks.check_call_path(stock)
    checks.check_unmodified(original, layout)
    names = match_weights(model, own_weights(original), diffusers_class.__name__)

    accelerated = _new_accelerated(diffusers_class)
    state = {
        name: _rebound(name, value, original, accelerated) for name, value in original.__getstate__().items()
    }
    # Set past nn.Module, which would register the model and so list and save every weight twice.
    vars(accelerated).update(state, _model=model, _weight_names=names, _stock_layout=layout, _reported=set())
    accelerated._report_idle_additions()
    _check_gpu(model, _execution_device(original))
    return accelerated


class _Accelerated(nn.Module):
    """Overrides what diffusers' `encode` and `decode` call for a batch, or for each slice of it."""

    _diffusers_class: type
    _model: VideoAutoencoder
    _weight_names: dict[str, str]
    _stock_layout: checks.Layout
    _reported: set[str]

    # Ours can checkpoint where diffusers' layers cannot, as in Wan.
    _supports_gradient_checkpointing = True
    gradient_checkpointing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_accelerated, (self._diffusers_class,), self.__getstate__()

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise checks.hook_refusal("group_offloading")

    def enable_layerwise_casting(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise checks.hook_refusal("layerwise_casting")

    def _encode(self, x: Tensor) -> Tensor:
        video = _as_video(x)
        # Pipelines count on diffusers' number of latents, which rounds down where ours rounds up.
        spare_frames = (video.shape[2] - 1) % self._model.time_factor
        return _like(self._call("encoder", video[:, :, : video.shape[2] - spare_frames]), x)

    def _decode(self, z: Tensor, return_dict: bool = True) -> Any:
        from diffusers.models.autoencoders.vae import DecoderOutput

        sample = _like(self._call("decoder", _as_video(z)), z)
        return DecoderOutput(sample=sample) if return_dict else (sample,)

    def _call(self, network: str, x: Tensor) -> Tensor:
        """Compiled sampling sees one operator, since `fullgraph=True` forbids leaving the graph."""
        if torch.compiler.is_compiling() and not (
            torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
        ):
            return _operator(x, id(self), network)
        return self._run(network, x)

    @eager
    def _run(self, network: str, x: Tensor) -> Tensor:
        """Scripts enable tiling to fit in memory, so tiles are used only where no exact way fits."""
        model = self._model
        model.checkpoint_activations = bool(self.is_gradient_checkpointing)

        def call() -> Tensor:
            return model.decode(x) if network == "decoder" else model.encode(x, unregularized=True)[0]

        with shared_refusal(model.grid, x.device):
            checks.check_unmodified(self, self._stock_layout)
        self._report_idle_additions()
        with self._lent_weights():
            try:
                return call()
            except OverBudgetError:
                with shared_refusal(model.grid, x.device):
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
        parameters = own_weights(self)
        for ours, theirs in self._weight_names.items():
            if theirs not in parameters:
                raise UserError(f"The VAE has lost {theirs}. Merge any LoRA into it before `accelerate`.")
            if self._model.get_parameter(ours) is not parameters[theirs]:
                owner, _, name = ours.rpartition(".")
                self._model.get_submodule(owner).register_parameter(name, parameters[theirs])

    def _report_idle_additions(self) -> None:
        if new := [addition for addition in checks.idle_additions(self) if addition not in self._reported]:
            self._reported.update(new)
            logger.warning(
                "An accelerated VAE never calls diffusers' layers, so this has no effect: %s%s.",
                *("; ".join(new[:3]), "; ..." * (len(new) > 3)),
            )


@torch.library.custom_op("halo_vae::run", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _operator(x: Tensor, vae: int, network: str) -> Tensor:
    return _instances[vae]._run(network, x).to(x).contiguous()


@_operator.register_fake
def _(x: Tensor, vae: int, network: str) -> Tensor:
    layers: Network = getattr(_instances[vae]._model, network)
    before, after = layers.in_scale, layers.out_scale
    frames = 1 + (x.shape[2] - 1) // before.time * after.time
    sides = ((side + before.space - 1) // before.space * after.space for side in x.shape[3:])
    return x.new_empty((x.shape[0], layers.out_channels, frames, *sides))


@functools.cache
def _accelerated_class(diffusers_class: type) -> Any:
    # Under diffusers' own name, which a saved pipeline records, so that it loads without this package.
    members = {"__module__": diffusers_class.__module__, "_diffusers_class": diffusers_class}
    return type(diffusers_class.__name__, (_Accelerated, diffusers_class), members)


def _new_accelerated(diffusers_class: type) -> Any:
    """An instance with no state yet. Pickles name this function, since they cannot name the class."""
    accelerated = object.__new__(_accelerated_class(diffusers_class))
    _instances[id(accelerated)] = accelerated
    return accelerated


def _rebound(name: str, value: Any, original: nn.Module, accelerated: nn.Module) -> Any:
    """An attribute for `accelerated`. A method set on `original` would go on running its networks."""
    if isinstance(value, MethodType) and value.__self__ is original:
        return MethodType(value.__func__, accelerated)
    if isinstance(value, functools.partial) and value.args == (original,):  # an offload hook's `forward`
        rebound = functools.partial(value.func, accelerated)
        return functools.update_wrapper(rebound, MethodType(type(accelerated).forward, accelerated))
    if name not in ("forward", "encode", "decode", "_encode", "_decode"):
        return value
    if inspect.ismethod(method := getattr(value, "_torchdynamo_orig_callable", None)):
        return _rebound(name, method, original, accelerated)  # nothing of it is left to compile
    raise UserError(f"The VAE's `{name}` has been replaced. Replace it after `accelerate`, on the result.")


def _execution_device(vae: Any) -> torch.device:
    """Where the VAE runs, which under offloading is not where its weights rest."""
    devices = (
        getattr(getattr(module, "_hf_hook", None), "execution_device", None) for module in vae.modules()
    )
    return torch.device(next((device for device in devices if device is not None), vae.device))


def _check_gpu(model: VideoAutoencoder, device: torch.device) -> None:
    """`pipe.to("cuda")` means GPU 0 until a rank has chosen its own. Say so before the denoising."""
    if device.type != "cuda" or world_size() == 1:
        return
    model.grid.connect(device)
    if device.index not in (None, torch.cuda.current_device()):
        logger.warning(
            "The VAE is on %s, but this rank's GPU is cuda:%d, so ranks may be sharing one. "
            "Use `pipe.to(sgm.parallel.start_distributed())`.",
            *(device, torch.cuda.current_device()),
        )


def _bring_weights(module: nn.Module, stack: ExitStack) -> None:
    """Stand in for the offload hook on a layer's `forward`, which is never called."""
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        # Hugging Face's package of that name, which set the hook.
        from accelerate.utils import align_module_device  # type: ignore[import, unused-ignore]

        stack.enter_context(align_module_device(module))


def _as_video(x: Tensor) -> Tensor:
    return x.unsqueeze(2) if x.ndim == 4 else x


def _like(video: Tensor, given: Tensor) -> Tensor:
    # Contiguous, as scripts call `.view` on what diffusers returns.
    return (video.squeeze(2) if given.ndim == 4 else video).contiguous()

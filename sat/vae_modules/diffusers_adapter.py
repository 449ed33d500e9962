"""`pipe.vae = accelerate(pipe.vae)`: a diffusers VAE whose networks run on our layers.

The result is still an instance of its diffusers class, and that class still owns the weights. So its config,
`.to()`, slicing, outputs, saving and offload hooks are diffusers' own, and only the two methods that run
the networks are replaced.
"""

import functools
import inspect
import logging
import re
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import MethodType
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

from sgm.errors import UserError
from sgm.inference.conditions import takes_timestep
from sgm.inference.schedule import OverBudgetError
from sgm.layers import Network
from sgm.parallel import Plan
from sgm.parallel.agreement import shared_refusal
from sgm.parallel.boxes import ceil_div
from sgm.parallel.distributed import world_size
from sgm.parallel.eager import eager
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.loading import load_vae
from vae_modules.weights.matching import is_compiled_wrapper, match_weights, own_modules, own_weights

logger = logging.getLogger(__name__)

DiffusersVae = TypeVar("DiffusersVae", bound=nn.Module)

Layout = dict[str, dict[str, Any]]
"""The class and the settings of each module, by its name."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Attributes that say how to run, and not what to compute.
_RUN_SETTING = re.compile(
    r"_|tile_|use_framewise_|(training|gradient_checkpointing|fused_projections|use_slicing|use_tiling)$"
)

# A custom operator cannot take a module as an argument, so it looks its VAE up by `id`.
_instances: weakref.WeakValueDictionary[int, "_Accelerated"] = weakref.WeakValueDictionary()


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
        >>> pipe.vae = accelerate(pipe.vae, plan=Plan(memory="6GiB"))
        >>> video = pipe(prompt).frames[0]
    """
    if not isinstance(diffusers_vae, nn.Module):
        raise UserError(f"accelerate takes a pipeline's `.vae`, not a {type(diffusers_vae).__name__}.")
    original: Any = getattr(diffusers_vae, "_orig_mod", diffusers_vae)  # inside `torch.compile(vae)`
    model = load_vae(original, device="meta", plan=plan)
    diffusers_class = getattr(original, "_diffusers_class", type(original))
    with torch.device("meta"):
        stock = diffusers_class.from_config(model.source_config)
    layout = _layout_of(stock)
    arguments = _decode_arguments(stock)
    _check_call_path(stock, "return_dict" in arguments)
    _check_unmodified(original, layout)
    names = match_weights(model, own_weights(original), diffusers_class.__name__)

    accelerated = _new_accelerated(diffusers_class)
    state = {
        name: _rebound(name, value, original, accelerated) for name, value in original.__getstate__().items()
    }
    # Bypass nn.Module.__setattr__, which would register `_model` and so save every weight twice.
    vars(accelerated).update(state, _model=model, _weight_names=names, _stock_layout=layout, _reported=set())
    vars(accelerated).update(_decode_arguments=arguments)
    accelerated._warn_of_ineffective_additions()
    _check_gpu(model, _execution_device(original))
    return accelerated


class _Accelerated(nn.Module):
    """A mixin that overrides `_encode` and `_decode`, through which diffusers runs its networks."""

    _diffusers_class: type
    _model: VideoAutoencoder
    _weight_names: dict[str, str]
    _stock_layout: Layout
    _reported: set[str]
    _decode_arguments: Sequence[str] = ("return_dict",)

    # Our layers support it in every family. diffusers' Wan does not.
    _supports_gradient_checkpointing = True
    gradient_checkpointing = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _new_accelerated, (self._diffusers_class,), self.__getstate__()

    def enable_group_offload(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _hook_error("group_offloading")

    def enable_layerwise_casting(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _hook_error("layerwise_casting")

    def _encode(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        # LTX-2's may be asked to be causal, which it always is.
        video = _as_video(x)
        # Pipelines count on diffusers' number of latents, which rounds down where ours rounds up.
        spare_frames = (video.shape[2] - 1) % self._model.time_factor
        return _with_ndim_of(self._call("encoder", video[:, :, : video.shape[2] - spare_frames]), x)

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

    def _call(self, network: str, x: Tensor, timestep: Tensor | None = None) -> Tensor:
        """Run a network. Under `torch.compile` it is one operator, as `fullgraph=True` allows no break."""
        if torch.compiler.is_compiling() and not (
            torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type)
        ):
            return _run_operator(x, id(self), network, timestep)
        return self._run(network, x, timestep)

    @eager
    def _run(self, network: str, x: Tensor, timestep: Tensor | None) -> Tensor:
        """Run a network exactly. If that cannot fit in memory and tiling is enabled, run it in tiles."""
        model = self._model
        model.checkpoint_activations = bool(self.is_gradient_checkpointing)

        def call() -> Tensor:
            if network == "encoder":
                return model.encode(x, unregularized=True)[0]
            return model.decode(x, timestep=timestep if takes_timestep(model.decoder) else None)

        with shared_refusal(model.grid, x.device):
            _check_unmodified(self, self._stock_layout)
        self._warn_of_ineffective_additions()
        with self._shared_weights():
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
    def _shared_weights(self) -> Iterator[None]:
        """Point our model at the VAE's current parameters, since loading and offloading replace them."""
        try:
            with ExitStack() as stack:
                for module in self.modules():
                    _load_offloaded_weights(module, stack)
                self._tie_parameters()
                yield
        finally:
            self._tie_parameters()

    def _tie_parameters(self) -> None:
        parameters = own_weights(self)
        for ours, theirs in self._weight_names.items():
            if theirs not in parameters:
                raise UserError(f"The VAE has lost {theirs}. Merge any LoRA into it before `accelerate`.")
            owner, _, name = ours.rpartition(".")
            if getattr(layer := self._model.get_submodule(owner), name) is not parameters[theirs]:
                setattr(layer, name, parameters[theirs])

    def _warn_of_ineffective_additions(self) -> None:
        if new := [addition for addition in _ineffective_additions(self) if addition not in self._reported]:
            self._reported.update(new)
            logger.warning(
                "An accelerated VAE never calls diffusers' layers, so this has no effect: %s%s.",
                *("; ".join(new[:3]), "; ..." * (len(new) > 3)),
            )


@torch.library.custom_op("halo_vae::run", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _run_operator(x: Tensor, vae: int, network: str, timestep: Tensor | None) -> Tensor:
    return _instances[vae]._run(network, x, timestep).to(x).contiguous()


@_run_operator.register_fake
def _(x: Tensor, vae: int, network: str, timestep: Tensor | None) -> Tensor:
    layers: Network = getattr(_instances[vae]._model, network)
    before, after = layers.in_scale, layers.out_scale
    frames = 1 + (x.shape[2] - 1) // before.time * after.time
    sides = (ceil_div(side, before.space) * after.space for side in x.shape[3:])
    return x.new_empty((x.shape[0], layers.out_channels, frames, *sides))


@functools.cache
def _accelerated_class(diffusers_class: type) -> Any:
    # A saved pipeline records the class's name. Keep diffusers', so that it loads without this package.
    members = {"__module__": diffusers_class.__module__, "_diffusers_class": diffusers_class}
    return type(diffusers_class.__name__, (_Accelerated, diffusers_class), members)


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
    if inspect.ismethod(method := getattr(value, "_torchdynamo_orig_callable", None)):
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
            *(device, torch.cuda.current_device()),
        )


def _load_offloaded_weights(module: nn.Module, stack: ExitStack) -> None:
    """Do the work of a layer's offload hook, which never fires since its `forward` is not called."""
    if getattr(getattr(module, "_hf_hook", None), "offload", False):
        # Hugging Face's package of that name, which set the hook.
        from accelerate.utils import align_module_device  # type: ignore[import, unused-ignore]

        stack.enter_context(align_module_device(module))


def _as_video(x: Tensor) -> Tensor:
    return x.unsqueeze(2) if x.ndim == 4 else x


def _with_ndim_of(video: Tensor, given: Tensor) -> Tensor:
    # Contiguous, as scripts call `.view` on what diffusers returns.
    return (video.squeeze(2) if given.ndim == 4 else video).contiguous()


# Our networks read only the VAE's config and weights. What follows finds the changes that they would miss.


def _layout_of(vae: Any) -> Layout:
    return {name: _settings(module) for name, module in own_modules(vae)}


def _check_unmodified(vae: Any, stock: Layout) -> None:
    """Refuse a VAE that no longer computes what its config says. `stock` is an unmodified layout."""
    for name, module in own_modules(vae):
        if hooks := getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
            raise _hook_error(", ".join(hooks))
        if change := _change(module, stock.get(name), is_root=not name):
            raise UserError(
                f"{_label(name)} {change}, which an accelerated VAE would ignore: it reads only the "
                "config and the weights. Undo the change (merge a LoRA), or leave this VAE unaccelerated."
            )


def _hook_error(feature: str) -> UserError:
    return UserError(
        f"An accelerated VAE cannot run under diffusers' {feature}. Leave the VAE out of it (a pipeline's "
        '`enable_group_offload` takes `exclude_modules="vae"`), or use `enable_model_cpu_offload`.'
    )


def _ineffective_additions(vae: Any) -> Iterator[str]:
    """Describe the hooks, wrappers and compilation on diffusers' layers, which we never call."""
    for name, module in list(vae.named_modules())[1:]:
        label = _label(name)
        if is_compiled_wrapper(module) or module._compiled_call_impl is not None:
            yield f"`torch.compile` of {label}"
        elif "_hf_hook" not in vars(module) and not all(map(inspect.ismethod, _own_methods(module).values())):
            yield f"the wrapper round a method of {label}"
        if any(getattr(module, hooks) for hooks in _HOOKS):
            yield f"the hook on {label}"
        if (processor := vars(module).get("processor")) and not processor.__module__.startswith("diffusers."):
            yield f"the attention processor of {label}"


def _decode_arguments(stock: Any) -> list[str]:
    """The names of `_decode`'s arguments after the latent. Refuses any that we would ignore."""
    names = list(inspect.signature(getattr(stock, "_decode", lambda z: z)).parameters)[1:]
    if unknown := set(names) - {"return_dict", "temb", "causal"}:
        raise UserError(
            f"{type(stock).__name__}._decode takes `{unknown.pop()}`, which `accelerate` would ignore."
        )
    return names


def _check_call_path(stock: Any, wraps_sample: bool) -> None:
    """Refuse a diffusers version whose `encode` and `decode` do more than call `_encode` and `_decode`.

    `stock` is a throwaway model: this replaces its methods.
    """
    import diffusers
    from diffusers.models.autoencoders.vae import DecoderOutput

    dims = next(stock.encoder.parameters()).ndim  # 4 for images, 5 for videos
    given, made = torch.zeros(2, 1, *[2] * (dims - 1), device="cpu")
    decoded = DecoderOutput(sample=made) if wraps_sample else made

    def stand_in(name: str, result: Any) -> None:
        signature = inspect.signature(getattr(stock, name))  # binding refuses arguments that it lacks
        setattr(stock, name, lambda *a, **kw: result if signature.bind(*a, **kw).args[0] is given else None)

    refusal = UserError(
        f"In diffusers {diffusers.__version__}, {type(stock).__name__} does not run its networks through "
        "`_encode` and `_decode` alone, which `accelerate` replaces. Use diffusers 0.43, or `load_vae`."
    )
    try:
        stand_in("_encode", made)
        stand_in("_decode", decoded)
        results = stock.encode(given).latent_dist.parameters, stock.decode(given).sample
    except Exception as error:  # whatever another version does with these stand-ins
        raise refusal from error
    if any(result is not made for result in results):
        raise refusal


def _settings(module: nn.Module) -> dict[str, Any]:
    plain = {
        name: value
        for name, value in vars(module).items()
        if isinstance(value, str | int | float | tuple) and not _RUN_SETTING.match(name)
    }
    return {"class": type(module).__name__, **plain}


def _change(module: nn.Module, stock: dict[str, Any] | None, is_root: bool) -> str | None:
    if stock is None:
        return "has been added"
    settings = {**vars(module), "class": type(module).__name__}
    for name, value in stock.items():
        if settings.get(name) != value:
            return f"has the {name} {settings.get(name)!r} in place of {value!r}"
    # The VAE's own methods are called, so a script may replace those.
    for name, method in {} if is_root else _own_methods(module).items():
        if getattr(inspect.unwrap(method), "__func__", None) is not getattr(type(module), name):
            return f"has a `{name}` of its own"
    return None


def _own_methods(module: nn.Module) -> dict[str, Any]:
    """Return the methods that are set on the instance and override those of its class."""
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and inspect.isfunction(getattr(type(module), name, None))
    }


def _label(name: str) -> str:
    return f"vae.{name}" if name else "The VAE"

"""Changes to a diffusers VAE that our networks would miss, since they read only its config and weights."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sgm.errors import UserError
from vae_modules.weights.modules import is_compiled_wrapper, own_modules

Layout = dict[str, dict[str, Any]]
"""The class and the settings of each module, by its name."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Attributes that say how to run, and not what to compute.
_RUN_SETTING = re.compile(
    r"_|tile_|(training|gradient_checkpointing|fused_projections|use_slicing|use_tiling)$"
)


def layout_of(vae: Any) -> Layout:
    return {name: _settings(module) for name, module in own_modules(vae)}


def check_unmodified(vae: Any, stock: Layout) -> None:
    """Refuse a VAE that no longer computes what its config says. `stock` is the layout of one that does."""
    for name, module in own_modules(vae):
        if hooks := getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
            raise hook_refusal(", ".join(hooks))
        if change := _change(module, stock.get(name), is_root=not name):
            raise UserError(
                f"{_label(name)} {change}, which an accelerated VAE would ignore: it reads only the "
                "config and the weights. Undo the change (merge a LoRA), or leave this VAE unaccelerated."
            )


def hook_refusal(feature: str) -> UserError:
    return UserError(
        f"An accelerated VAE cannot run under diffusers' {feature}. Leave the VAE out of it (a pipeline's "
        '`enable_group_offload` takes `exclude_modules="vae"`), or use `enable_model_cpu_offload`.'
    )


def idle_additions(vae: Any) -> Iterator[str]:
    """What has been added to the VAE's layers and takes effect only if they are called."""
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


def check_call_path(stock: Any) -> None:
    """Refuse a diffusers whose `encode` and `decode` do more than hand a tensor to `_encode` and `_decode`.

    `stock` is a model that may be spoilt.
    """
    import diffusers
    from diffusers.models.autoencoders.vae import DecoderOutput

    dims = next(stock.encoder.parameters()).ndim  # 4 for images, 5 for videos
    given, made = torch.zeros(2, 1, *[2] * (dims - 1), device="cpu")
    stock._encode = lambda x: made if x is given else None
    stock._decode = lambda z, return_dict=True: DecoderOutput(sample=made if z is given else None)
    refusal = UserError(
        f"In diffusers {diffusers.__version__}, {type(stock).__name__} does not run its networks through "
        "`_encode` and `_decode` alone, which `accelerate` replaces. Use diffusers 0.43, or `load_vae`."
    )
    try:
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
    """Those set on the instance, over its class's."""
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and inspect.isfunction(getattr(type(module), name, None))
    }


def _label(name: str) -> str:
    return f"vae.{name}" if name else "The VAE"

"""Our networks read only a diffusers VAE's config and weights. This finds what they would miss."""

import functools
import inspect
import re
from typing import Any

import torch
from torch import nn

from sgm.errors import UserError
from vae_modules.weights.matching import is_compiled_wrapper, own_modules

ModuleSettings = dict[str, dict[str, Any]]
"""The class and the settings of each module, by its name."""

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Attributes that say how to run, and not what to compute.
_RUN_SETTING = re.compile(
    r"_|tile_|use_framewise_|(training|gradient_checkpointing|fused_projections|use_slicing|use_tiling)$"
)
# diffusers' attention processors that differ only in speed and memory.
_PLAIN_PROCESSOR = re.compile(
    r"diffusers\..*\.(Fused|Sliced|XFormers|XLAFlash|MiniMaxH3Video)?AttnProcessor(2_0|NPU)?"
)
# The hooks of Hugging Face's `accelerate` that only move tensors.
_DEVICE_HOOKS = ("AlignDevicesHook", "CpuOffload")


def module_settings(vae: Any) -> ModuleSettings:
    return {name: _settings(module) for name, module in own_modules(vae)}


def check_unmodified(vae: Any, stock: ModuleSettings) -> None:
    """Refuse a VAE that does not compute what its config says. `stock` is of an unmodified one."""
    for name, module in own_modules(vae):
        if hooks := getattr(getattr(module, "_diffusers_hook", None), "hooks", None):
            raise hook_error(", ".join(hooks))
        if change := _change(module, stock.get(name)):
            raise _ignored(name, change)
    # The VAE's own methods are called, so a script may wrap those.
    for name, module in list(vae.named_modules())[1:]:
        if addition := _addition(module):
            raise _ignored(name, addition)


def _ignored(name: str, change: str) -> UserError:
    return UserError(
        f"{f'vae.{name}' if name else 'The VAE'} {change}, which an accelerated VAE would ignore: it reads "
        "only the config and the weights. Undo the change (merge a LoRA), or leave this VAE unaccelerated."
    )


def hook_error(feature: str) -> UserError:
    return UserError(
        f"An accelerated VAE cannot run under diffusers' {feature}. Leave the VAE out of it (a pipeline's "
        '`enable_group_offload` takes `exclude_modules="vae"`), or use `enable_model_cpu_offload`.'
    )


def decode_arguments(stock: Any) -> list[str]:
    """The names of `_decode`'s arguments after the latent. Refuses any that we would ignore."""
    names = list(inspect.signature(getattr(stock, "_decode", lambda z: z)).parameters)[1:]
    if unknown := set(names) - {"return_dict", "temb", "causal"}:
        raise UserError(
            f"{type(stock).__name__}._decode takes `{unknown.pop()}`, which `accelerate` would ignore."
        )
    return names


def check_call_path(stock: Any, wraps_sample: bool) -> None:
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


def _change(module: nn.Module, stock: dict[str, Any] | None) -> str | None:
    if stock is None:
        return "has been added"
    settings = {**vars(module), "class": type(module).__name__}
    for name, value in stock.items():
        if settings.get(name) != value:
            return f"has the {name} {settings.get(name)!r} in place of {value!r}"
    return None


def _addition(module: nn.Module) -> str | None:
    """Describe what would run with one of diffusers' layers, which we never call."""
    if any(getattr(module, hooks) for hooks in _HOOKS):
        return "has a hook"
    if is_compiled_wrapper(module):
        return None
    if isinstance(module, nn.Dropout) and module.p and module.training:
        return "drops values, since it is not in `.eval()` mode"
    if processor := getattr(module, "processor", None):
        kind = type(processor)
        if not _PLAIN_PROCESSOR.fullmatch(f"{kind.__module__}.{kind.__name__}"):
            return f"has the attention processor {kind.__name__}"
    methods = _own_methods(module)
    if hook := vars(module).get("_hf_hook"):
        if any(type(each).__name__ not in _DEVICE_HOOKS for each in getattr(hook, "hooks", [hook])):
            return "has a hook"
        if isinstance(methods.get("forward"), functools.partial):  # the hook's
            methods["forward"] = module._old_forward
    for name, method in methods.items():
        if getattr(uncompiled(method), "__func__", None) is not getattr(type(module), name):
            return f"has a `{name}` of its own"
    return None


def uncompiled(method: Any) -> Any:
    """Return the method inside `torch.compile`, which changes no result, or else `method` itself."""
    return getattr(method, "_torchdynamo_orig_callable", method)


def _own_methods(module: nn.Module) -> dict[str, Any]:
    """Return the methods that are set on the instance and override those of its class."""
    return {
        name: value
        for name, value in vars(module).items()
        if callable(value) and inspect.isfunction(getattr(type(module), name, None))
    }

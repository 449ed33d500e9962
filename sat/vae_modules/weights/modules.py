"""A diffusers model in memory, without what `torch.compile` and `fuse_qkv_projections` add to it."""

from collections.abc import Iterator

from torch import nn


def own_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module, under the name that it had when the model was built."""
    copies = set()
    for name, module in model.named_modules():
        if vars(module).get("fused_projections"):
            copies.add(module.to_qkv)  # of to_q, to_k and to_v, which stay
        if module not in copies and not is_compiled_wrapper(module):
            yield name.replace("._orig_mod", ""), module


def own_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The parameters themselves, under their saved names."""
    return {
        key: parameter
        for name, module in own_modules(model)
        for key, parameter in module.named_parameters(name, recurse=False)
    }


def is_compiled_wrapper(module: nn.Module) -> bool:
    return "_orig_mod" in module._modules

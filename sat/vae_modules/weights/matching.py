"""Match a model's weights with saved ones, by name and shape."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import nn

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from vae_modules.weights.family import Naming
from vae_modules.weights.registry import family_of_model

# SAT's files also hold the discriminator and the perceptual network that trained them.
_TRAINING_ONLY = "loss."
_NAMES_SHOWN = 5


def match_weights(
    vae: Autoencoder, tensors: Mapping[str, torch.Tensor], origin: str, ignore_keys: Iterable[str] = ()
) -> dict[str, str]:
    """Find each of the model's weights in `tensors`, under whichever of its family's namings fits best.

    Args:
        vae: The model. It may be on the meta device.
        tensors: The saved weights.
        origin: The name of their source, for error messages.
        ignore_keys: Prefixes of weights to skip, in our naming or in the source's.

    Returns:
        The key in `tensors` for each key of `vae.state_dict()` that is not skipped.

    Raises:
        UserError: If a weight is missing, unexpected, quantised or of another shape.
    """
    state = vae.state_dict()
    family = family_of_model(vae)
    candidates = [{key: key for key in state}]
    candidates += [name_weights(vae, naming) for naming in (family.namings() if family else ())]
    names = max(candidates, key=lambda names: sum(name in tensors for name in names.values()))

    prefixes = [ignore_keys] if isinstance(ignore_keys, str) else ignore_keys
    ignored = (_TRAINING_ONLY, *prefixes)
    known = set(names.values())
    others = (*ignored, *family.other_tensors) if family else ignored
    names = {
        ours: theirs
        for ours, theirs in names.items()
        if not (ours.startswith(ignored) or theirs.startswith(ignored))
    }
    present = [(theirs, tensors[theirs], state[ours]) for ours, theirs in names.items() if theirs in tensors]
    faults = {
        "missing": [theirs for theirs in names.values() if theirs not in tensors],
        "unexpected": [name for name in tensors if name not in known and not name.startswith(others)],
        "of another shape": [
            f"{name} is {list(found.shape)}, not {list(wanted.shape)}"
            for name, found, wanted in present
            if not _fits(found.shape, wanted.shape)
        ],
        "quantised": [
            f"{name} is {found.dtype}"
            for name, found, wanted in present
            if wanted.is_floating_point() and not found.is_floating_point()
        ],
    }
    if lines := [_summarise(fault, items) for fault, items in faults.items() if items]:
        fix = "Check that the config and the weights are of the same model."
        raise UserError("\n".join([f"The weights of {origin} do not fit the model.", *lines, fix]))
    return names


def name_weights(vae: Autoencoder, naming: Naming) -> dict[str, str]:
    """Return the name under `naming` for each key of `vae.state_dict()`."""
    networks = {"encoder": vae.encoder, "decoder": vae.decoder}
    return {
        key: naming(key, network.params)
        if (network := networks.get(key.partition(".")[0])) is not None
        else key
        for key in vae.state_dict()
    }


def own_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, without what `torch.compile` and `fuse_qkv_projections` have added."""
    copies = set()
    for name, module in model.named_modules():
        if vars(module).get("fused_projections"):
            copies.add(module.to_qkv)  # a copy of to_q, to_k and to_v, which remain
        if module not in copies and not is_compiled_wrapper(module):
            yield name.replace("._orig_mod", ""), module


def own_weights(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters and saved buffers of `own_modules`, uncopied, under their names in a file."""
    return {
        key: tensor
        for name, module in own_modules(model)
        for key, tensor in (
            *module.named_parameters(name, recurse=False),
            *module.named_buffers(name, recurse=False),
        )
        if key.rpartition(".")[2] not in module._non_persistent_buffers_set
    }


def is_compiled_wrapper(module: nn.Module) -> bool:
    """Return whether `module` is the wrapper that `torch.compile` makes."""
    return "_orig_mod" in module._modules


def _fits(found: torch.Size, wanted: torch.Size) -> bool:
    """A file may hold a linear layer as a convolution, and a 2-D convolution as a 3-D one of one frame."""
    is_one_frame = len(wanted) == 4 and found == (*wanted[:2], 1, *wanted[2:])
    return is_one_frame or found in (wanted, (*wanted, 1, 1), (*wanted, 1, 1, 1))


def _summarise(fault: str, items: list[str]) -> str:
    more = "; ..." if len(items) > _NAMES_SHOWN else ""
    return f"  {len(items)} {fault}: {'; '.join(items[:_NAMES_SHOWN])}{more}"

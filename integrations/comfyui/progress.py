"""ComfyUI's progress bar and its interrupt, at each convolution or transformer block."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from comfy import model_management, utils
from torch import nn

from sgm.layers import Chain, Conv, Network, Stage
from sgm.volumes.boxes import ceil_div
from vae_modules.minimax import TransformerBlock

_STEPS = 100


@contextmanager
def reporting_progress(network: Network, latent_shape: Sequence[int]) -> Iterator[None]:
    """Within it, `network` moves the bar, and stops when the user cancels.

    Results are too rare for that: a picture gives one, and so may a video that runs in stripes. The hooks
    also keep chunks from being recorded as CUDA graphs, whose memory ComfyUI could not free.

    Args:
        latent_shape: `[B, C, t, h, w]` of all that the network will take or give.
    """
    clips, _, latents, rows, columns = latent_shape
    timeline = network.timeline
    if tiles := network.tiles:  # whose overlaps more than double the work
        rows, columns = (sum(map(len, tiles.spans(*side))) for side in enumerate((rows, columns)))
        if tiles.looks_ahead:
            latents = max(1, ceil_div(latents - tiles.tail, tiles.clip)) * tiles.reach
    layers = _counted_layers(network)
    shares_done: dict[nn.Module, float] = defaultdict(float)
    bar = utils.ProgressBar(_STEPS)

    def report(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        model_management.throw_exception_if_processing_interrupted()
        x, region = arguments[:2]
        frames, height, width = region.box.shape
        length = timeline._replace(factor=region.scale.time).frames(latents)
        whole = clips * length * rows * columns * region.scale.space**2
        # Stripes and a plan's tiles overlap, so their shares add up to more than 1.
        shares_done[layer] = min(1.0, shares_done[layer] + x.shape[0] * frames * height * width / whole)
        step = round((_STEPS - 1) * sum(shares_done.values()) / len(layers))
        if step > bar.current:
            bar.update_absolute(step)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(report))
        yield
    bar.update_absolute(_STEPS)


def _counted_layers(module: nn.Module) -> list[nn.Module]:
    """Its convolutions and transformer blocks."""
    # An upsampler stands for its own convolutions, since it may use their weights without a call.
    is_upsampler = isinstance(module, Stage) and not isinstance(module, Chain) and max(module.zoom) > 1
    if is_upsampler or isinstance(module, Conv | TransformerBlock):
        return [module]
    return [layer for child in module.children() for layer in _counted_layers(child)]

"""The object that ComfyUI's nodes take as a VAE."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from comfy import model_management, model_patcher
from torch import Tensor, nn

from sgm.data.latents.comfy import ComfyLatents, centre
from sgm.errors import UserError
from sgm.inference.schedule import OverBudgetError
from sgm.io.tensor_files import Tensors
from sgm.layers import Network
from sgm.parallel.windows import CLIP
from vae_modules import Plan

from .origins import Origin
from .progress import reporting_progress

logger = logging.getLogger(__name__)

_FRAMES_AT_ONCE = 16  # that go to the GPU together
_DEFAULT_TILE = 512  # pixels, as in ComfyUI's tiled nodes
_GIB = 2**30


class NoRoomError(UserError):
    """A call does not fit in `memory_gib`, or in what the device has free."""


class HaloVAE(nn.Module):
    """Holds the model for ComfyUI, which assigns to the `device` of what it manages, and logs this name."""

    def __init__(self, vae: nn.Module) -> None:
        super().__init__()
        self.vae = vae


class _WholePatcher(model_patcher.ModelPatcher):
    def partially_unload(self, *_: Any, **__: Any) -> int:
        """Free nothing, so that ComfyUI unloads all of it. Our layers cannot run from the host."""
        return 0


class ExactVAE:
    """What ComfyUI's nodes call on a VAE. Pictures are [frames, H, W, 3] in [0, 1].

    Latents are as `ComfyLatents` defines them.
    """

    def __init__(self, origin: Origin, memory_gib: float, dtype: torch.dtype, device: torch.device) -> None:
        self.origin = origin
        self.vae = vae = origin.load(dtype)
        self._budget = int(memory_gib * _GIB)
        self._latents = ComfyLatents.of(vae)
        self._noise = origin.latent_noise(vae)
        self._is_video = vae.time_factor > 1
        # ComfyUI's nodes read these.
        self.latent_channels = vae.latent_channels * self._latents.patch**2
        self.latent_dim = 3 if self._is_video else 2
        self.output_channels = vae.decoder.out_channels
        self.downscale_ratio = vae.space_factor * self._latents.patch
        self.upscale_ratio = vae.upscale * self.downscale_ratio
        self.downscale_index_formula = (vae.time_factor, self.downscale_ratio, self.downscale_ratio)
        self.upscale_index_formula = (vae.time_factor, self.upscale_ratio, self.upscale_ratio)
        self.vae_dtype = dtype
        self.device = device
        self.output_device = model_management.intermediate_device()
        self.patcher = _WholePatcher(HaloVAE(vae), device, model_management.vae_offload_device())

    def decode(self, samples: Tensor, *_: Any, **__: Any) -> Tensor:
        """[B, C, t, h, w] to [B, T, H, W, 3], or for an image VAE [B, C, h, w] to [B, H, W, 3]."""
        return self._decode(samples, tile=None)

    def encode(self, pixels: Tensor) -> Tensor:
        """[frames, H, W, 3] to the posterior's mean: [1, C, t, h, w], or for an image VAE [frames, C, h, w].

        As in ComfyUI, the centre is cropped to a whole number of latents, and spare last frames are dropped.
        """
        return self._encode(pixels, tile=None)

    def decode_tiled(self, samples: Tensor, tile_x: int | None = None, *_: Any, **__: Any) -> Tensor:
        """`decode`, or if that does not fit, tiles of `tile_x` latents a side."""
        tile = tile_x * self.upscale_ratio if tile_x else _DEFAULT_TILE
        return self._exact_or_tiled(self._decode, samples, tile)

    def encode_tiled(self, pixels: Tensor, tile_x: int | None = None, *_: Any, **__: Any) -> Tensor:
        """`encode`, or if that does not fit, tiles of `tile_x` pixels a side."""
        return self._exact_or_tiled(self._encode, pixels, tile_x or _DEFAULT_TILE)

    def videos_in(self, samples: Tensor) -> list[Tensor]:
        """The latents of each video in a batch. An image VAE's batch is the frames of one."""
        self._check_latents(samples)
        return list(samples.split(1)) if self._is_video else [samples]

    def decode_into(self, samples: Tensor, write: Callable[[Tensor], None]) -> None:
        """Decode, and hand `write` the frames as they come: [3, T_i, H, W] in [-1, 1], on the device."""
        z = self._own_latents(samples)
        with self._running(self.vae.decoder, z.shape, tile=None):
            for clip in z.split(1):
                for frames in self._frames_of(clip):
                    write(frames[0])

    def get_sd(self) -> Tensors:
        return self.origin.tensors_to_save()

    @property
    def first_stage_model(self) -> nn.Module:
        """ComfyUI's own network, in which nodes look up such things as LTX's latent statistics."""
        return self.origin.stock.first_stage_model

    def throw_exception_if_invalid(self) -> None:
        """It has no invalid state: weights that do not fit are refused on loading."""

    def spacial_compression_decode(self) -> int:
        return self.upscale_ratio

    def spacial_compression_encode(self) -> int:
        return self.downscale_ratio

    def temporal_compression_decode(self) -> int | None:
        return self.vae.time_factor if self._is_video else None

    def _exact_or_tiled(self, run: Callable[[Tensor, int | None], Tensor], x: Tensor, tile: int) -> Tensor:
        try:
            return run(x, None)
        except NoRoomError:
            if self.vae.decoder.tiles:
                raise
            logger.warning(
                "The exact result does not fit in memory_gib, so tiles of %d pixels are used.", tile
            )
        return run(x, tile)  # outside the handler, whose traceback holds the tensors

    def _decode(self, samples: Tensor, tile: int | None) -> Tensor:
        z = self._own_latents(samples)
        length = self.vae.timeline.frames(z.shape[2])
        height, width = (side * self.vae.decoder.out_scale.space for side in z.shape[3:])
        # Filled in place, since joining the pieces would hold the video twice.
        videos = torch.empty(len(z), length, height, width, self.output_channels, device=self.output_device)
        with self._running(self.vae.decoder, z.shape, tile):
            for clip, video in zip(z.split(1), videos, strict=True):
                done = 0
                for frames in self._frames_of(clip):
                    video[done : done + frames.shape[2]] = frames[0].movedim(0, -1)
                    done += frames.shape[2]
        videos.add_(1).div_(2).clamp_(0, 1)
        return videos if self._is_video else videos[:, 0]

    def _encode(self, pixels: Tensor, tile: int | None) -> Tensor:
        x = self._own_videos(pixels)
        length = self.vae.timeline.latents(x.shape[2])
        rows, columns = (side // self.vae.space_factor for side in x.shape[3:])
        with self._running(self.vae.encoder, (len(x), self.vae.latent_channels, length, rows, columns), tile):
            z = torch.cat([self._latent_of(clip) for clip in x.split(1)])
        z = self._latents.apply(z)
        return z if self._is_video else z[:, :, 0]

    def _frames_of(self, clip: Tensor) -> Iterable[Tensor]:
        if _streams(self.vae.decoder, clip):
            return self.vae.decode_stream(clip.split(1, dim=2))
        return [self.vae.decode(clip)]

    def _latent_of(self, clip: Tensor) -> Tensor:
        if _streams(self.vae.encoder, clip):
            chunks = map(self._as_input, clip.split(_FRAMES_AT_ONCE, dim=2))
            parts = self.vae.encode_stream(chunks, sample=False)
        else:
            parts = iter([self.vae.encode(self._as_input(clip), sample=False)])
        return torch.cat([part.to(self.output_device, torch.float32) for part in parts], dim=2)

    def _as_input(self, frames: Tensor) -> Tensor:
        """In [-1, 1], and opaque if the model takes alpha and they have none."""
        missing = self.vae.encoder.in_channels - frames.shape[1]
        return F.pad(2 * frames - 1, (0, 0, 0, 0, 0, 0, 0, missing), value=1.0)

    def _own_videos(self, pixels: Tensor) -> Tensor:
        """ComfyUI's pictures as [B, C, T, H, W] of a whole number of latents, uncopied."""
        height, width = pixels.shape[-3:-1]
        if min(height, width) < (least := self.downscale_ratio):
            raise UserError(
                f"The picture is {width}x{height}, and this VAE needs at least {least}x{least}. Scale it up."
            )
        x = pixels[..., : self.vae.encoder.in_channels].movedim(-1, 1)
        if x.ndim == 4:
            x = x.transpose(0, 1)[None] if self._is_video else x[:, :, None]
        x = x[:, :, : self.vae.timeline.kept(x.shape[2])]
        return x[..., centre(height, least), centre(width, least)]

    def _own_latents(self, samples: Tensor) -> Tensor:
        """ComfyUI's latents as the decoder takes them: [B, C, t, h, w]."""
        self._check_latents(samples)
        z = (samples[:, :, None] if samples.ndim == 4 else samples).float()
        if self._noise:
            z = (1 - self._noise) * z + self._noise * torch.randn_like(z)
        return self._latents.remove(z)

    def _check_latents(self, samples: Tensor) -> None:
        fix = "Connect the VAE of the model that made it."
        if samples.ndim not in (4, 5) or samples.shape[1] != self.latent_channels or not samples.numel():
            raise UserError(
                f"The latent's shape is {list(samples.shape)}, and this VAE takes pictures or videos of "
                f"{self.latent_channels} latent channels. {fix}"
            )
        if samples.ndim == 5 and samples.shape[2] > 1 and not self._is_video:
            raise UserError(f"The latent has {samples.shape[2]} frames, and this VAE is for images. {fix}")

    @contextmanager
    def _running(self, network: Network, latent_shape: tuple[int, ...], tile: int | None) -> Iterator[None]:
        """Have ComfyUI make room and load the weights, which stay until it unloads them."""
        model_management.load_models_gpu([self.patcher], memory_required=self._budget, force_full_load=True)
        self.vae.plan = Plan(memory=self._budget, tiles=tile)
        with (
            _in_terms_of_the_nodes(network, tile),
            reporting_progress(network, latent_shape),
            torch.no_grad(),
        ):
            yield


def _streams(network: Network, clip: Tensor) -> bool:
    """A picture would keep history for nothing, and a norm over the whole clip needs all of it at once."""
    return clip.shape[2] > 1 and network.window != CLIP


@contextmanager
def _in_terms_of_the_nodes(network: Network, tile: int | None) -> Iterator[None]:
    """The library's advice on memory names the keys of a plan, which no node has."""
    otherwise = "lower tile_size" if tile else "use ComfyUI's tiled Encode or Decode node, which approximates"
    if network.tiles:
        otherwise = "use a smaller size"
    try:
        yield
    except OverBudgetError as error:
        least = math.ceil(100 * error.least / _GIB) / 100
        raise NoRoomError(f"This needs more memory. Raise memory_gib to {least:g}, or {otherwise}.") from None
    except torch.OutOfMemoryError:
        raise NoRoomError(f"The device ran out of memory. Close other programs, or {otherwise}.") from None
    except UserError as error:
        if "plan.offload" not in str(error):
            raise
        raise NoRoomError(f"Host memory has no room to spill to. Raise memory_gib, or {otherwise}.") from None

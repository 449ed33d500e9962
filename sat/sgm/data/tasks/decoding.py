"""Decoding latent files, other tools' tensors, or noise to video files."""

from dataclasses import replace
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import torch

from sgm.data.latents.comfy import ComfyLatents
from sgm.data.latents.file import LATENTS_PER_READ, LatentReader, Recipe, VideoSpec
from sgm.data.latents.recipes import (
    encoder_fingerprint,
    has_same_regularizer,
    is_same_encoder,
    require_quantiser,
)
from sgm.data.sources.inputs import InputFile, list_latents
from sgm.data.tasks.outputs import Outputs, reserve_file, reserve_videos
from sgm.data.tasks.sharing import FileResults, frame_bar, map_files
from sgm.data.video.frames import Rate, check_frame_size, parse_rate
from sgm.data.video.writer import VideoWriter
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.replica import Chunks, Replica
from sgm.io.files import PathLike
from sgm.io.transfers import upload
from sgm.parallel.world import run_once
from sgm.volumes.boxes import ceil_div

DEFAULT_FPS = 24


class DecodedVideo(NamedTuple):
    """A video that was written."""

    path: Path
    video: VideoSpec


def decode_latents(
    vae: Autoencoder,
    source: PathLike,
    output: PathLike | Outputs,
    *,
    axes: str | None = None,
    scaled: bool | None = None,
    fps: Rate | None = None,
    lossless: bool = False,
    overwrite: bool = False,
    fingerprint: list[str] | None = None,
    timestep: float | None = None,
    progress: bool = False,
) -> FileResults[DecodedVideo]:
    """Decode latent files to videos. Every rank must call it.

    The files of `encode_videos` describe themselves, and come back with their source's size and timing.
    `axes` and `scaled` are for bare tensors: a file of ours that contradicts them is refused. musubi-tuner's
    and ComfyUI's files need neither, nor do integer tokens, `[t, h, w]` or `[1, t, h, w]`.

    Args:
        source: A .safetensors, .latent or .pt file, or a folder of them.
        output: A video file for one latent; otherwise a folder.
        axes: A bare tensor's axis order, such as "BTCHW", if its shape does not tell.
        scaled: Whether it has the model's latent scale applied.
        fps: The rate at which the frames play. The default is the source's timing if known, else 24.
        lossless: Store the 8-bit RGB values exactly.
        overwrite: Replace videos that exist.
        fingerprint: The encoder's, if it was taken before the model was cast to half precision.
        timestep: For a decoder that takes one, in place of its own.

    Returns:
        On every rank, each latent's video or the reason why it failed.

    Example:
        >>> decode_latents(vae, "latents", "videos").failed
        {}
    """

    def decode(replica: Replica, file: InputFile) -> DecodedVideo:
        latent = open_latent(vae, file.path, axes)
        stored = latent.chunks(LATENTS_PER_READ)  # first, since it verifies the description too
        _check_flags(latent, axes, scaled)
        if latent.info is not None:
            _check_recipe(vae, encoder, latent.path, latent.info.recipe)
        if latent.holds_tokens:
            latents = _from_tokens(vae, stored, latent.path)
        elif latent.info is None:
            latents = _unscale(vae, stored, _scale_of_other_tool(vae, latent, scaled))
        else:
            recipe = latent.info.recipe
            latents = (_regularize if recipe.kind == "moments" else _unscale)(
                vae, stored, recipe.applied_scale
            )
        with outputs.lock_video(file) as path:
            return _write(replica, file, latents, decoded_spec(vae, latent, fps), path, lossless, progress)

    with reserve_videos(lambda: list_latents(source), output, lossless, overwrite) as outputs:
        encoder = fingerprint or run_once(lambda: encoder_fingerprint(vae))
        return map_files(vae, list(outputs.paths), decode, progress, timestep)


def generate_video(
    vae: Autoencoder,
    output: PathLike | Outputs,
    shape: tuple[int, int, int],
    *,
    fps: Rate | None = None,
    seed: int = 0,
    timestep: float | None = None,
    lossless: bool = False,
    overwrite: bool = False,
    progress: bool = False,
) -> DecodedVideo:
    """Decode latents that are standard normal once scaled. Every rank must call it.

    `shape` is the video's frames, height and width. The other arguments are those of `decode_latents`.
    """
    vae.latent_scale.require_known("Decoding noise")
    video = VideoSpec(*shape, str(parse_rate(fps or DEFAULT_FPS)))

    def noise() -> Chunks:
        generator = torch.Generator().manual_seed(seed)  # on the CPU, so that every device draws the same
        size = [ceil_div(side, vae.space_factor) for side in (video.height, video.width)]
        for _ in range(1 + ceil_div(video.frames - 1, vae.time_factor)):
            yield vae.latent_scale.remove(torch.randn(1, vae.latent_channels, 1, *size, generator=generator))

    def generate(replica: Replica, file: InputFile) -> DecodedVideo:
        return _write(replica, file, noise(), video, outputs.root, lossless, progress)

    with reserve_file(output, overwrite) as outputs:
        file = InputFile(outputs.root, outputs.root.name, outputs.root, alone=True)
        return map_files(vae, [file], generate, timestep=timestep).done[file]


def open_latent(vae: Autoencoder, path: PathLike, axes: str | None = None) -> LatentReader:
    """A reader of a latent that this model is to decode."""
    return LatentReader(path, vae.latent_channels, axes, vae.other_tools.comfy_patch)


def decoded_spec(vae: Autoencoder, latent: LatentReader, fps: Rate | None = None) -> VideoSpec:
    """The video that a latent decodes to. `fps` replaces any timing that it records."""
    if latent.info is not None:
        video = latent.info.video
        return video if fps is None else replace(video, fps=str(parse_rate(fps)), timestamps=None)
    _, _, length, height, width = latent.shape
    frames, rate = (length - 1) * vae.time_factor + 1, parse_rate(fps or DEFAULT_FPS)
    return VideoSpec(frames, height * vae.space_factor, width * vae.space_factor, str(rate))


def _write(
    replica: Replica,
    file: InputFile,
    latents: Chunks,
    video: VideoSpec,
    path: Path,
    lossless: bool,
    progress: bool,
) -> DecodedVideo:
    """Decode `latents` to `path`, cropping away the padding that the encoder added to `video`."""
    check_frame_size(video.height, video.width, file.path)
    remaining, pixel_aspect = video.frames, Fraction(video.pixel_aspect)
    with (
        VideoWriter(path, video.fps, video.timestamps, pixel_aspect, lossless=lossless) as writer,
        frame_bar(file, video.frames, progress) as bar,
        replica.decode(latents) as chunks,
    ):
        for (chunk,) in chunks:
            if count := min(remaining, chunk.shape[1]):
                writer.write(chunk[:, :count, : video.height, : video.width])
                bar.update(count)
                remaining -= count
    return DecodedVideo(path, video)


def _unscale(vae: Autoencoder, stored: Chunks, scale: LatentScale) -> Chunks:
    return (scale.remove(chunk.double()).to(vae.dtype) for chunk in stored)


def _regularize(vae: Autoencoder, stored: Chunks, scale: LatentScale) -> Chunks:
    """Moments to the noiseless latent. The scale comes off first, since a quantiser's levels are unscaled."""
    for index, chunk in enumerate(stored):
        moments = (chunk if scale == LatentScale() else scale.remove_from_moments(chunk.double())).to(
            vae.dtype
        )
        yield vae.regularize(upload(moments, vae.device), index * LATENTS_PER_READ)


def _from_tokens(vae: Autoencoder, stored: Chunks, path: Path) -> Chunks:
    require_quantiser(vae, f"{path}, which holds integers,")
    for chunk in stored:
        try:
            yield vae.regularizer.from_tokens(chunk[:, 0]).to(vae.dtype)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None


def _check_flags(latent: LatentReader, axes: str | None, scaled: bool | None) -> None:
    if axes is not None and axes.upper() != latent.axes:
        raise UserError(f"{latent.path} has the axes {latent.axes}, not {axes}. Leave out --axes.")
    if latent.info is None and not latent.holds_tokens:
        return
    is_scaled = latent.info is not None and latent.info.recipe.scaled
    if scaled not in (None, is_scaled):
        raise UserError(
            f"{latent.path} is {'' if is_scaled else 'not '}scaled, as the file itself shows. "
            f"Leave out --{'' if scaled else 'no-'}scaled."
        )


def _check_recipe(vae: Autoencoder, fingerprint: list[str], path: Path, recipe: Recipe) -> None:
    if not is_same_encoder(recipe.fingerprint, fingerprint):
        raise UserError(
            f"{path} was encoded by another model: its encoder's fingerprint is not that of the loaded one. "
            "Load the model that made it (with the same --ema or --no-ema) or a decoder-only fine-tune of "
            "that model, or encode the video again."
        )
    if recipe.kind == "tokens" and not has_same_regularizer(vae, recipe):
        raise UserError(
            f"{path} holds the tokens of another quantiser, {recipe.options.get('regularizer')}. "
            "Load the model that made them, or encode the video again."
        )


def _scale_of_other_tool(vae: Autoencoder, latent: LatentReader, scaled: bool | None) -> LatentScale:
    if scaled is None and (convention := latent.convention):
        if convention.is_comfy:
            return ComfyLatents.of(vae).scale or LatentScale()
        if isinstance(convention.scale, LatentScale):
            return convention.scale
        scaled = convention.scale
    if scaled is None and vae.latent_scale != LatentScale():
        raise UserError(
            f"{latent.path} is a bare tensor and does not say whether the model's latent scale is applied. "
            "Pass --scaled if it comes from a diffusion model, or --no-scaled if straight from the encoder."
        )
    if not scaled:
        return LatentScale()
    vae.latent_scale.require_known(f"{latent.path} is scaled, so decoding it")
    return vae.latent_scale

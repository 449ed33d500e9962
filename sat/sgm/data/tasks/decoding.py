"""Decoding latent files, other tools' tensors, or noise to video files."""

from contextlib import ExitStack
from dataclasses import KW_ONLY, asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import pydantic
import torch

from sgm.data.latents.comfy import ComfyLatents
from sgm.data.latents.file import LATENTS_PER_READ, LatentReader, Recipe, VideoSpec
from sgm.data.latents.recipes import (
    encoder_fingerprint,
    has_same_regularizer,
    is_same_encoder,
    require_quantiser,
)
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.bars import frame_bar
from sgm.data.tasks.job import Job
from sgm.data.tasks.listing import list_latents
from sgm.data.tasks.outputs import VideoOutput, output_path
from sgm.data.tasks.results import FileResults
from sgm.data.tasks.videos import VideoJob
from sgm.data.video.colours import LINEAR_SRGB, TAGGED_CONVERSIONS, frames_to_srgb
from sgm.data.video.formats import Request, choose_encoding
from sgm.data.video.frames import ColorTags, Rate, check_frame_size, keeps_color, parse_rate
from sgm.data.video.sequences import is_sequence
from sgm.data.video.writer import VideoWriter
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.replica import Chunks
from sgm.io.archives import on_disk
from sgm.io.files import PathLike
from sgm.io.transfers import upload
from sgm.parallel.world import run_once
from sgm.volumes.boxes import ceil_div

_UNTIMED_LATENT_FPS = 24  # for noise, and for a tensor that records no timing
_VIDEO_SPEC = pydantic.TypeAdapter(VideoSpec)


class DecodedVideo(NamedTuple):
    """A video that was written."""

    path: Path
    video: VideoSpec


def decode_latents(
    vae: Autoencoder,
    source: PathLike,
    output: PathLike,
    *,
    axes: str | None = None,
    scaled: bool | None = None,
    fps: Rate | None = None,
    lossless: bool = False,
    bit_depth: int | None = None,
    codec: str | None = None,
    color: str | None = None,
    overwrite: bool = False,
    fingerprint: list[str] | None = None,
    timestep: float | None = None,
    progress: bool = False,
) -> FileResults[DecodedVideo]:
    """Decode latent files to videos. Every rank must call it.

    The files of `encode_videos` describe themselves, and come back with their source's size and timing.
    `axes` and `scaled` are for bare tensors: a file of ours that contradicts them is refused. musubi-tuner's
    and ComfyUI's files need neither, nor do integer tokens, `[t, h, w]` or `[1, t, h, w]`.

    If the same call was killed before its end, the videos that it had written are kept.

    Args:
        source: A .safetensors, .latent or .pt file, or a folder of them.
        output: A video file for one latent; otherwise a folder. Either may be a pattern: out/%05d.png.
        axes: A bare tensor's axis order, such as "BTCHW", if its shape does not tell.
        scaled: Whether it has the model's latent scale applied.
        fps: The rate at which the frames play. The default is the source's timing if known, else 24.
        lossless, bit_depth, codec: As for `VideoWriter`.
        color: By default a latent's values come back as they were read, with their tags. "sdr" converts
            those that were kept. With "keep", a bare tensor's values go into OpenEXR as linear light.
        overwrite: Replace videos that exist.
        fingerprint: The encoder's, if it was taken before the model was cast to half precision.
        timestep: For a decoder that takes one, in place of its own.

    Returns:
        On every rank, each latent's video or the reason why it failed.

    Example:
        >>> _ = encode_videos(vae, "clips", "latents")
        >>> [each.path.name for each in decode_latents(vae, "latents", "videos").done.values()]
        ['a.mp4', 'b.mp4']
    """
    job = DecodeJob(
        source,
        output,
        axes=axes,
        scaled=scaled,
        fps=fps,
        lossless=lossless,
        bit_depth=bit_depth,
        codec=codec,
        color=color,
        overwrite=overwrite,
        timestep=timestep,
        progress=progress,
    )
    with job.prepare():
        return job.run(vae, fingerprint)


def generate_video(
    vae: Autoencoder,
    output: PathLike,
    shape: tuple[int, int, int],
    *,
    fps: Rate | None = None,
    seed: int = 0,
    timestep: float | None = None,
    lossless: bool = False,
    bit_depth: int | None = None,
    codec: str | None = None,
    color: str | None = None,
    overwrite: bool = False,
    progress: bool = False,
) -> DecodedVideo:
    """Decode latents that are standard normal once scaled. Every rank must call it.

    `shape` is the video's frames, height and width. The other arguments are those of `decode_latents`.
    """
    job = GenerateJob(
        output,
        shape,
        fps=fps,
        seed=seed,
        lossless=lossless,
        bit_depth=bit_depth,
        codec=codec,
        color=color,
        overwrite=overwrite,
        timestep=timestep,
        progress=progress,
    )
    with job.prepare():
        (video,) = job.run(vae).done.values()
    return video


@dataclass(eq=False, kw_only=True)
class DecodeJob(VideoJob[DecodedVideo]):
    """The job of `decode_latents`, with the same arguments."""

    axes: str | None = None
    scaled: bool | None = None
    fps: Rate | None = None
    color: str | None = None

    def run(self, vae: Autoencoder, fingerprint: list[str] | None = None) -> FileResults[DecodedVideo]:
        self._fingerprint = fingerprint or run_once(lambda: encoder_fingerprint(vae))
        return super().run(vae)

    def _list(self) -> list[InputFile]:
        return list_latents(self.source)

    def _settings(self) -> object:
        return [self.axes, self.scaled, self.fps, self.color, *self._format_settings()]

    def _write(self, file: InputFile, writing: ExitStack) -> tuple[VideoWriter, DecodedVideo]:
        latent = open_latent(self.vae, file.path, self.axes)
        latents = self._unscaled(latent)
        video = decoded_spec(self.vae, latent, self.fps)
        tags = self._color_tags(latent, self._paths[file])
        result = DecodedVideo(self._paths[file], replace(video, color_tags=tags))
        writer = writing.enter_context(
            _open_writer(file, result, self._writer_options(file, video.bit_depth))
        )
        _decode(self, file, latents, video, writer, convert_from=None if tags else video.color_tags)
        return writer, result

    def _color_tags(self, latent: LatentReader, output: Path) -> ColorTags | None:
        """Those of the video to write."""
        if latent.info is None:
            return _tags_of_untagged(output, self.color)
        if self.color is not None and not keeps_color(self.color):
            return None
        if self.color and TAGGED_CONVERSIONS.intersection(latent.info.conversions or ()):
            raise UserError(
                f"The video of {latent.path} was converted to SDR when it was encoded. Encode it again with "
                f"{option('color', 'keep')}, or leave that out here."
            )
        return latent.info.video.color_tags

    def _unscaled(self, latent: LatentReader) -> Chunks:
        """The decoder's input, whatever the file holds."""
        vae = self.vae
        stored = latent.chunks(LATENTS_PER_READ)  # first, since it verifies the description too
        _refuse_contradiction(latent, self.axes, self.scaled)
        if latent.info is not None:
            _check_recipe(vae, self._fingerprint, latent.path, latent.info.recipe)
        if latent.holds_tokens:
            return _from_tokens(vae, stored, latent.path)
        if latent.info is None:
            return _unscale(vae, stored, _scale_of_other_tool(vae, latent, self.scaled))
        if latent.info.recipe.kind == "moments":
            return _regularize(vae, stored, latent.info.recipe.applied_scale)
        return _unscale(vae, stored, latent.info.recipe.applied_scale)

    def _pack(self, result: DecodedVideo) -> dict[str, Any]:
        return asdict(result.video)

    def _unpack(self, file: InputFile, packed: dict[str, Any]) -> DecodedVideo:
        return DecodedVideo(self._paths[file], _VIDEO_SPEC.validate_python(packed))


@dataclass(eq=False)
class GenerateJob(Job[DecodedVideo]):
    """The job of `generate_video`, with the same arguments."""

    output: PathLike
    shape: tuple[int, int, int]
    _: KW_ONLY
    fps: Rate | None = None
    seed: int = 0
    lossless: bool = False
    bit_depth: int | None = None
    codec: str | None = None
    color: str | None = None

    def _prepare(self) -> None:
        path = output_path(self.output)
        fps = parse_rate(self.fps or _UNTIMED_LATENT_FPS)
        self._video = VideoSpec(*self.shape, fps=str(fps), color_tags=_tags_of_untagged(path, self.color))
        choose_encoding(path, Request(self.lossless, self.bit_depth, self.codec))
        run_once(lambda: self._reservation.claim_video(VideoOutput(path, is_sequence(path))))
        self.files = [InputFile(path, path.name, root=path, alone=True)]

    def _process(self, file: InputFile) -> DecodedVideo:
        self.vae.latent_scale.require_known("Decoding noise")
        result = DecodedVideo(on_disk(file.path), self._video)
        options = {"lossless": self.lossless, "bit_depth": self.bit_depth, "codec": self.codec}
        with _open_writer(file, result, options) as writer:
            _decode(self, file, self._noise(), result.video, writer)
        return result

    def _noise(self) -> Chunks:
        vae = self.vae
        generator = torch.Generator().manual_seed(self.seed)  # on the CPU, so that all devices draw the same
        space = vae.decoder.out_scale.space
        size = [ceil_div(side, space) for side in (self._video.height, self._video.width)]
        for _ in range(vae.timeline.latents(self._video.frames)):
            yield vae.latent_scale.remove(torch.randn(1, vae.latent_channels, 1, *size, generator=generator))


def open_latent(vae: Autoencoder, path: PathLike, axes: str | None = None) -> LatentReader:
    """A reader of a latent that this model is to decode."""
    return LatentReader(path, vae.latent_channels, axes, vae.other_tools.comfy_patch)


def decoded_spec(vae: Autoencoder, latent: LatentReader, fps: Rate | None = None) -> VideoSpec:
    """The video that a latent decodes to. `fps` replaces any timing that it records."""
    if latent.info is not None:
        seen = latent.info.video
        video = replace(seen, height=vae.upscale * seen.height, width=vae.upscale * seen.width)
        return video if fps is None else replace(video, fps=str(parse_rate(fps)), timestamps=None)
    _, _, length, height, width = latent.shape
    return VideoSpec(
        frames=vae.timeline.frames(length),
        height=height * vae.decoder.out_scale.space,
        width=width * vae.decoder.out_scale.space,
        fps=str(parse_rate(fps or _UNTIMED_LATENT_FPS)),
    )


def _tags_of_untagged(output: Path, color: str | None) -> ColorTags | None:
    """Values that are kept go into the file as they are, and in OpenEXR that makes them linear."""
    is_kept = color is not None and keeps_color(color)
    return LINEAR_SRGB if is_kept and output.suffix.lower() == ".exr" else None


def _open_writer(file: InputFile, result: DecodedVideo, options: dict[str, Any]) -> VideoWriter:
    path, video = result
    check_frame_size(video.height, video.width, file.path)
    aspect = Fraction(video.pixel_aspect)
    return VideoWriter(path, video.fps, video.timestamps, aspect, color_tags=video.color_tags, **options)


def _decode(
    job: Job,
    file: InputFile,
    latents: Chunks,
    video: VideoSpec,
    writer: VideoWriter,
    convert_from: ColorTags | None = None,
) -> None:
    """Write the frames of `latents`, without the padding that the encoder added to `video`."""
    remaining = video.frames
    with frame_bar(file, video.frames, job.progress) as bar, job.replica.decode(latents) as chunks:
        for (chunk,) in chunks:
            if count := min(remaining, chunk.shape[1]):
                frames = chunk[:, :count, : video.height, : video.width]
                writer.write(frames_to_srgb(frames, convert_from) if convert_from else frames)
                bar.update(count)
                remaining -= count


def _unscale(vae: Autoencoder, stored: Chunks, scale: LatentScale) -> Chunks:
    return (scale.remove(chunk.double()).to(vae.dtype) for chunk in stored)


def _regularize(vae: Autoencoder, stored: Chunks, scale: LatentScale) -> Chunks:
    """Moments to the noiseless latent. The scale comes off first, since a quantiser's levels are unscaled."""
    for index, chunk in enumerate(stored):
        moments = chunk if scale == LatentScale() else scale.remove_from_moments(chunk.double())
        yield vae.regularize(upload(moments.to(vae.dtype), vae.device), index * LATENTS_PER_READ)


def _from_tokens(vae: Autoencoder, stored: Chunks, path: Path) -> Chunks:
    require_quantiser(vae, f"{path}, which holds integers,")
    for chunk in stored:
        try:
            yield vae.regularizer.from_tokens(chunk[:, 0]).to(vae.dtype)
        except UserError as error:
            raise UserError(f"{path}: {error}") from None


def _refuse_contradiction(latent: LatentReader, axes: str | None, scaled: bool | None) -> None:
    if axes is not None and axes.upper() != latent.axes:
        raise UserError(f"{latent.path} has the axes {latent.axes}, not {axes}. Leave out {option('axes')}.")
    if latent.info is None and not latent.holds_tokens:
        return
    is_scaled = latent.info is not None and latent.info.recipe.scaled
    if scaled not in (None, is_scaled):
        raise UserError(
            f"{latent.path} is {'' if is_scaled else 'not '}scaled, as the file itself shows. "
            f"Leave out {option('scaled', scaled)}."
        )


def _check_recipe(vae: Autoencoder, fingerprint: list[str], path: Path, recipe: Recipe) -> None:
    if not is_same_encoder(recipe.fingerprint, fingerprint):
        raise UserError(
            f"{path} was encoded by another model: its encoder's fingerprint is not that of the loaded one. "
            f"Load the model that made it (with the same {option('ema', True)} or {option('ema', False)}) "
            "or a decoder-only fine-tune of that model, or encode the video again."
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
            f"Pass {option('scaled', True)} if it comes from a diffusion model, or {option('scaled', False)} "
            "if straight from the encoder."
        )
    if not scaled:
        return LatentScale()
    vae.latent_scale.require_known(f"{latent.path} is scaled, so decoding it")
    return vae.latent_scale

"""How latent files are named and laid out: for this package, for musubi-tuner and for ComfyUI."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import ClassVar, NamedTuple

import torch

from sgm.data.latents.comfy import ComfyLatents
from sgm.data.video.discovery import IMAGE_SUFFIXES, suffix_of
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import MUSUBI_ARCHITECTURES
from sgm.io.tensor_streams import TensorHeader
from sgm.parallel.timeline import Timeline
from sgm.volumes.boxes import Shape


class Convention(NamedTuple):
    """What another tool's file leaves unsaid, since that tool always does the same."""

    tensor: str  # the latent's name
    axes: Mapping[int, str]  # their order, for each count of axes
    scale: bool | LatentScale | None  # whether the model's scale is applied, or which other; None if unknown
    is_comfy: bool = False  # whether `ComfyLatents` describes it


class ClipName(NamedTuple):
    """What the name of a clip's file says."""

    base: str
    first_frame: int
    architecture: str = ""  # where the latents of several may share a folder


@dataclass(frozen=True)
class LatentFormat:
    """This package's own files. The other formats change what their tools require.

    A video's files share a base name, to which each adds what tells it from the others.

    Attributes:
        suffix: The end of a file's name.
        stores: The kinds of tensor that a file may hold. The first is the default.
        names_shape: Whether a file's name depends on the video's content.
        scaled: Whether a latent scale is applied, or None if the user chooses. `for_model` sets the rest.
        scale: That scale, where it is not the model's whole one.
        patch: The side of the patches that are folded into the channels.
        trim_to, crop_to: A video is cut down to what other tools keep on this timeline, and to a multiple
            of so many pixels. Other tools would take padding for part of the picture.
        architecture: The model's short name in the tool, if the latents of several may share a folder.
    """

    name: ClassVar[str] = "halo"
    suffix: ClassVar[str] = ".safetensors"
    stores: ClassVar[tuple[str, ...]] = ("moments", "sample", "tokens")
    names_shape: ClassVar[bool] = False

    scaled: bool | None = None
    scale: LatentScale | None = None
    patch: int = 1
    trim_to: Timeline = field(default_factory=Timeline)
    crop_to: int = 1
    architecture: str = ""

    def for_model(self, vae: Autoencoder) -> "LatentFormat":
        """This format as it holds that model's latents, or `UserError` if the tool has no use for them."""
        return self

    def check_input(self, video_name: str) -> None:
        """Raise `UserError` if the tool would not find this video's latents."""

    def takes(self, frames: int, height: int, width: int) -> bool:
        """Whether a clip of this shape is stored without being cut down."""
        is_whole = self.trim_to.kept(frames) == frames
        return is_whole and height % self.crop_to == width % self.crop_to == 0

    def base_name(self, video_name: str, span_suffix: str) -> str:
        """The start of the names of a video's files."""
        return video_name + span_suffix

    def file_name(self, base: str, video_name: str, first_frame: int | None, shape: Shape) -> str:
        """The name for a clip of `[T, H, W]`. `first_frame` is None unless videos are cut up."""
        return f"{base}{'' if first_frame is None else f'.{first_frame:05}'}{self.suffix}"

    def parse_name(self, file_name: str) -> ClipName | None:
        """Undo `file_name` for a clip, or return None if this is not such a name."""
        base, _, number = file_name.removesuffix(self.suffix).rpartition(".")
        is_clip = file_name.endswith(self.suffix) and len(number) >= 5 and number.isdecimal()
        return ClipName(base, int(number)) if is_clip else None

    def axes(self, kind: str, vae: Autoencoder) -> str:
        """The order of the stored tensor's axes."""
        return "BTHW" if kind == "tokens" else "BCTHW"

    def header(self, kind: str, latent: Sequence[int], dtype: torch.dtype, video: Shape) -> TensorHeader:
        """The tensor's name, and whatever else the file must hold."""
        return TensorHeader(kind)

    def recognise(
        self, file_name: str, tensors: Collection[str], metadata: Mapping[str, str]
    ) -> Convention | None:
        """How to read a file with this name, tensors and metadata, if the tool itself wrote it."""
        return None


class ComfyUIFormat(LatentFormat):
    """The files of ComfyUI's SaveLatent and LoadLatent nodes."""

    name = "comfyui"
    suffix = ".latent"
    stores = ("mean", "sample")

    _TENSOR = "latent_tensor"
    _MARKER = "latent_format_version_0"
    _OLD_SCALE = LatentScale(0.18215)  # of files without the marker, whatever the model

    def for_model(self, vae: Autoencoder) -> LatentFormat:
        latents = ComfyLatents.of(vae)
        return ComfyUIFormat(
            scaled=latents.scale is not None,
            scale=latents.scale,
            patch=latents.patch,
            trim_to=vae.timeline,
            crop_to=vae.space_factor * latents.patch,
        )

    def axes(self, kind: str, vae: Autoencoder) -> str:
        return "TCHW" if vae.time_factor == 1 else "BCTHW"  # to an image model, frames are a batch

    def header(self, kind: str, latent: Sequence[int], dtype: torch.dtype, video: Shape) -> TensorHeader:
        return TensorHeader(self._TENSOR, empty_tensors=(self._MARKER,))

    def recognise(
        self, file_name: str, tensors: Collection[str], metadata: Mapping[str, str]
    ) -> Convention | None:
        if self._TENSOR not in tensors or (self._MARKER not in tensors and "prompt" not in metadata):
            return None
        axes = {4: "TCHW", 5: "BCTHW"}
        if self._MARKER in tensors:
            return Convention(self._TENSOR, axes, scale=False, is_comfy=True)
        return Convention(self._TENSOR, axes, self._OLD_SCALE)


class MusubiFormat(LatentFormat):
    """musubi-tuner's latent cache.

    Its trainer lists one folder. From a file's name it reads the clip's length, its size, and the name of
    its text embedding, which is that of the video without folders or suffix.
    """

    name = "musubi"
    stores = ("mean", "sample")
    names_shape = True

    _NAME = re.compile(r"(.*?)(?:_(\d{5,})-\d{3,})?_\d{4,}x\d{4,}_([^_.]+)\.safetensors")
    _TENSOR = re.compile(r"latents_\d+x\d+x\d+_\w+")

    def for_model(self, vae: Autoencoder) -> LatentFormat:
        architecture = vae.other_tools.musubi
        if architecture is None:
            names = ", ".join(each.full_name for each in MUSUBI_ARCHITECTURES.values())
            raise UserError(
                f"{option('format', self.name)} writes musubi-tuner's cache for its architectures {names}, "
                f"and this model's encoder is a {type(vae.encoder).__name__}. Load the VAE of one of those, "
                "or choose another format."
            )
        return MusubiFormat(
            scaled=architecture.scaled, trim_to=vae.timeline, architecture=architecture.short_name
        )

    def check_input(self, video_name: str) -> None:
        if self._stills_only and suffix_of(video_name) not in IMAGE_SUFFIXES:
            raise self._not_a_still(video_name)

    def base_name(self, video_name: str, span_suffix: str) -> str:
        if span_suffix:
            raise UserError(
                f"musubi-tuner has one caption for a whole video, and would not find the span {video_name}"
                f"{span_suffix}. Cut the spans into files of their own, or use {option('clip_frames')} "
                "without spans."
            )
        return PurePosixPath(video_name).stem

    def file_name(self, base: str, video_name: str, first_frame: int | None, shape: Shape) -> str:
        frames, height, width = shape
        is_still = frames == 1 and not first_frame and suffix_of(video_name) in IMAGE_SUFFIXES
        if self._stills_only and not is_still:  # an animation has an image's suffix
            raise self._not_a_still(video_name)
        place = "" if is_still else f"_{first_frame or 0:05}-{frames:03}"
        return f"{base}{place}_{width:04}x{height:04}_{self.architecture}{self.suffix}"

    def parse_name(self, file_name: str) -> ClipName | None:
        match = self._NAME.fullmatch(file_name)
        if match is None or match[3] not in MUSUBI_ARCHITECTURES:
            return None
        return ClipName(match[1], int(match[2] or 0), match[3])

    def axes(self, kind: str, vae: Autoencoder) -> str:
        return "CTHW"

    def header(self, kind: str, latent: Sequence[int], dtype: torch.dtype, video: Shape) -> TensorHeader:
        frames, height, width = video
        metadata = {
            "frame_count": str(frames),
            "height": str(height),
            "width": str(width),
            "architecture": MUSUBI_ARCHITECTURES[self.architecture].full_name,
            "format_version": "1.0.1",
        }
        name = "latents_{}x{}x{}_{}".format(*latent, str(dtype).removeprefix("torch."))
        return TensorHeader(name, metadata)

    def recognise(
        self, file_name: str, tensors: Collection[str], metadata: Mapping[str, str]
    ) -> Convention | None:
        names = list(filter(self._TENSOR.fullmatch, tensors))
        if len(names) != 1:
            return None
        known = {each.full_name: each.scaled for each in MUSUBI_ARCHITECTURES.values()}
        if "architecture" in metadata:
            is_scaled = known.get(metadata["architecture"])
        else:
            named = MUSUBI_ARCHITECTURES.get(file_name.removesuffix(self.suffix).rpartition("_")[2])
            is_scaled = named is None or named.scaled
        return Convention(names[0], {4: "CTHW"}, scale=is_scaled)

    @property
    def _stills_only(self) -> bool:
        return MUSUBI_ARCHITECTURES[self.architecture].stills_only

    def _not_a_still(self, video_name: str) -> UserError:
        return UserError(
            f"musubi-tuner trains {MUSUBI_ARCHITECTURES[self.architecture].full_name} on stills, and "
            f"{video_name} is a video. Leave it out, pass {option('frame_folders', False)} if it is a folder "
            "of pictures, or load a video model's VAE."
        )


FORMATS = {each.name: each for each in (LatentFormat(), MusubiFormat(), ComfyUIFormat())}

TEXT_CACHE = re.compile(r".*_[a-z0-9]+_te\.safetensors")
"""The names of the text embeddings that musubi-tuner keeps among its latents."""


def latent_format(name: str) -> LatentFormat:
    """The format of this name, or `UserError`."""
    if name not in FORMATS:
        raise UserError(f"format is {name!r}. Choose one of: {', '.join(FORMATS)}.")
    return FORMATS[name]

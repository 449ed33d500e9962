"""How latent files are named and laid out: for this package, for musubi-tuner and for ComfyUI."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from sgm.data.video.discovery import IMAGE_SUFFIXES, MEDIA_SUFFIXES, suffix_of
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.inference.replica import StreamingVAE
from sgm.io.tensor_streams import TensorHeader

Shape = tuple[int, int, int]  # frames, height, width


class Convention(NamedTuple):
    """What another tool's file leaves unsaid, since that tool always does the same."""

    tensor: str  # the latent's name
    axes: Mapping[int, str]  # their order, for each count of axes
    scale: bool | LatentScale | None  # whether the model's scale is applied, or which other; None if unknown


class LatentFormat:
    """This package's own files. The other formats change what their tools require.

    A video's files share a base name, to which each adds what tells it from the others.

    Attributes:
        suffix: The end of a file's name.
        stores: The kinds of tensor that a file may hold. The first is the default.
        scaled: Whether the latent scale is applied, or None if the user chooses.
        names_shape: Whether a file's name depends on the video's content.
    """

    name = "halo"
    suffix = ".safetensors"
    stores: tuple[str, ...] = ("moments", "sample", "tokens")
    scaled: bool | None = None
    names_shape = False

    def check_model(self, vae: StreamingVAE) -> None:
        """Raise `UserError` if the tool has no use for this model's latents."""

    def base_name(self, video_name: str) -> str:
        """The start of the names of a video's files."""
        return video_name

    def file_name(self, base: str, video_name: str, first_frame: int | None, shape: Shape) -> str:
        """The name for a clip of this padded shape. `first_frame` is None unless videos are cut up."""
        return f"{base}{'' if first_frame is None else f'.{first_frame:05}'}{self.suffix}"

    def base_of(self, file_name: str) -> str | None:
        """Undo `file_name` for a clip, or return None if this is not such a name."""
        base, _, number = file_name.removesuffix(self.suffix).rpartition(".")
        return base if file_name.endswith(self.suffix) and len(number) >= 5 and number.isdigit() else None

    def axes(self, kind: str, vae: StreamingVAE) -> str:
        """The order of the stored tensor's axes."""
        return "BTHW" if kind == "tokens" else "BCTHW"

    def header(self, kind: str, latent: Sequence[int], dtype: torch.dtype, video: Shape) -> TensorHeader:
        """The tensor's name, and whatever else the file must hold."""
        return TensorHeader(kind)

    def recognise(self, tensors: Collection[str], metadata: Mapping[str, str]) -> Convention | None:
        """How to read a file with these tensors and metadata, if the tool itself wrote it."""
        return None


class ComfyUIFormat(LatentFormat):
    """The files of ComfyUI's SaveLatent and LoadLatent nodes."""

    name = "comfyui"
    suffix = ".latent"
    stores = ("mean", "sample")
    scaled = False

    _TENSOR, _MARKER = "latent_tensor", "latent_format_version_0"
    _OLD_SCALE = LatentScale(0.18215)  # of files without the marker, whatever the model

    def axes(self, kind: str, vae: StreamingVAE) -> str:
        return "TCHW" if vae.time_factor == 1 else "BCTHW"  # to an image model, frames are a batch

    def header(self, kind: str, latent: Sequence[int], dtype: torch.dtype, video: Shape) -> TensorHeader:
        return TensorHeader(self._TENSOR, empty_tensors=(self._MARKER,))

    def recognise(self, tensors: Collection[str], metadata: Mapping[str, str]) -> Convention | None:
        if self._TENSOR not in tensors or (self._MARKER not in tensors and "prompt" not in metadata):
            return None
        scale = False if self._MARKER in tensors else self._OLD_SCALE
        return Convention(self._TENSOR, {4: "TCHW", 5: "BCTHW"}, scale)


class MusubiFormat(LatentFormat):
    """musubi-tuner's latent cache for Wan. It reads a clip's length and size from the file's name."""

    name = "musubi"
    stores = ("mean", "sample")
    scaled = True
    names_shape = True

    _ARCHITECTURE, _ENCODERS = "wan", "vae_modules.wan"
    _NAME = re.compile(rf"(.*?)(?:_\d{{5,}}-\d{{3,}})?_\d{{4,}}x\d{{4,}}_{_ARCHITECTURE}\.safetensors")
    _TENSOR = re.compile(r"latents_\d+x\d+x\d+_\w+")

    def check_model(self, vae: StreamingVAE) -> None:
        if type(vae.encoder).__module__ != self._ENCODERS:
            raise UserError(
                f"--format musubi writes musubi-tuner's cache for Wan, and this model's encoder is a "
                f"{type(vae.encoder).__name__}. Load a Wan VAE, or choose another format."
            )

    def base_name(self, video_name: str) -> str:
        # The trainer finds a clip's text embedding by the video's name without its suffix.
        return video_name.rpartition(".")[0] if suffix_of(video_name) in MEDIA_SUFFIXES else video_name

    def file_name(self, base: str, video_name: str, first_frame: int | None, shape: Shape) -> str:
        frames, height, width = shape
        is_still = frames == 1 and suffix_of(video_name) in IMAGE_SUFFIXES
        place = "" if is_still else f"_{first_frame or 0:05}-{frames:03}"
        return f"{base}{place}_{width:04}x{height:04}_{self._ARCHITECTURE}{self.suffix}"

    def base_of(self, file_name: str) -> str | None:
        return match[1] if (match := self._NAME.fullmatch(file_name)) else None

    def axes(self, kind: str, vae: StreamingVAE) -> str:
        return "CTHW"

    def header(self, kind: str, latent: Sequence[int], dtype: torch.dtype, video: Shape) -> TensorHeader:
        metadata = dict(zip(("frame_count", "height", "width"), map(str, video), strict=True))
        metadata |= {"architecture": self._ARCHITECTURE, "format_version": "1.0.1"}
        name = "latents_{}x{}x{}_{}".format(*latent, str(dtype).removeprefix("torch."))
        return TensorHeader(name, metadata)

    def recognise(self, tensors: Collection[str], metadata: Mapping[str, str]) -> Convention | None:
        names = list(filter(self._TENSOR.fullmatch, tensors))
        is_wan = metadata.get("architecture", self._ARCHITECTURE) == self._ARCHITECTURE
        return Convention(names[0], {4: "CTHW"}, is_wan or None) if len(names) == 1 else None


FORMATS = {each.name: each for each in (LatentFormat(), MusubiFormat(), ComfyUIFormat())}

TEXT_CACHE = re.compile(r".*_[a-z0-9]+_te\.safetensors")
"""The names of the text embeddings that musubi-tuner keeps among its latents."""


def latent_format(name: str) -> LatentFormat:
    """The format of this name, or `UserError`."""
    if name not in FORMATS:
        raise UserError(f"format is {name!r}. Choose one of: {', '.join(FORMATS)}.")
    return FORMATS[name]

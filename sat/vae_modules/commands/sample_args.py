"""The `args` section of `sample_video.py`. Each field is also a flag, and its help is written here."""

import re
import sys
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from sgm.errors import UserError, as_keyword

TASKS = ("reconstruct", "encode", "decode", "generate", "evaluate", "export")
DEFAULT_FRAMES = 17
DEFAULT_SIDE = 256

_READ_VIDEO = ("reconstruct", "encode", "evaluate")
_WRITE_VIDEO = ("reconstruct", "decode", "generate")
_READ_FILES = (*_READ_VIDEO, "decode")
# The tasks that ignore a flag, although whoever gives it expects another result. Elsewhere it is only idle.
_MISLEADS = {
    "size": ("decode",),
    "frames": ("decode",),
    "side_by_side": ("decode", "generate"),
    "bit_depth": ("encode", "export"),
    "codec": ("encode", "evaluate"),
    "buckets": ("reconstruct", "evaluate", "generate"),
    "clip_frames": ("reconstruct", "evaluate", "generate"),
    "clip_stride": ("reconstruct", "evaluate", "generate"),
    "format": ("reconstruct", "export"),
    "store": ("reconstruct", "evaluate"),
    "scaled": ("generate",),
    "axes": ("encode",),
    "reconstructions": TASKS,
    "strict": TASKS,
    "latents": TASKS,
    "i3d": TASKS,
    "frechet": TASKS,
    "frechet_weights": TASKS,
}
_LIMITS = {"frames": sys.maxsize, "fps": 10**5, "read_timeout": int(threading.TIMEOUT_MAX), "workers": 256}
_SIZE = r"[1-9]\d{0,8}x[1-9]\d{0,8}"
# The library's arguments that have another name here.
_RENAMED = {"config": "base", "source": "input", "max_frames": "frames", "timeout": "read_timeout"}
_TASK_OF_FUNCTION = {"encode_videos": "encode", "decode_latents": "decode"}


def _option(
    default: Any, help: str, group: str | None = None, tasks: Sequence[str] = TASKS, **argparse_options: Any
) -> Any:
    return field(default=default, metadata={"help": help, "group": group, "tasks": tasks, **argparse_options})


@dataclass(frozen=True)
class SampleArgs:
    """Each field carries its flag's help, its group in `--help`, and the tasks that use it."""

    task: str = _option("reconstruct", "one of the tasks above", choices=TASKS, metavar="TASK")
    load: str | tuple[str, ...] | None = _option(
        None,
        "a run's folder, a diffusers folder, a Hugging Face id, or a weight file such as 3d-vae.pt; "
        "evaluate takes it several times, for a row each",
        metavar="MODEL",
        repeats=True,
    )
    input: str | None = _option(
        None,
        "a video, image or latent file, or a folder of them; for videos also a list file, a manifest (.csv, "
        ".tsv, .json, .jsonl, .parquet) or WebDataset shards ('shard-{000..099}.tar')",
        tasks=_READ_FILES,
        metavar="PATH",
    )
    path_column: str | None = _option(
        None, "the manifest's column that holds the paths", tasks=_READ_VIDEO, metavar="NAME"
    )
    caption_column: str | None = _option(
        None,
        "the manifest's column, or the key in a shard's .json files, that holds the captions",
        tasks=_READ_VIDEO,
        metavar="NAME",
    )
    output: str | None = _option(
        None,
        "a file, whose suffix picks the format; numbered frames, as in frames/%%05d.png; a folder when "
        "the input holds many",
        metavar="PATH",
    )
    overwrite: bool = _option(False, "replace outputs that exist (never an input or the model)")
    dry_run: bool = _option(
        False, "print the plan and its estimated peak memory for --input, or --size and --frames; run nothing"
    )
    gradients: bool = _option(
        False, "with --dry-run: describe a call on the whole clip and its backward pass"
    )
    seed: int = _option(
        0,
        "fixes the noise of generate and of sampled latents",
        tasks=("encode", "generate"),
        type=int,
        metavar="N",
    )
    max_failure_share: float = _option(
        0.0,
        "files that fail are listed, and the rest are done; above this share, the exit status is 1",
        tasks=_READ_FILES,
        type=float,
        metavar="SHARE",
    )
    read_timeout: float = _option(
        120.0,
        "a video that gives no frames for this long fails",
        tasks=_READ_VIDEO,
        type=float,
        metavar="SECONDS",
    )

    dtype: str = _option(
        "float32", "the type to compute in", "model", choices=("float32", "bfloat16", "float16", "float64")
    )
    device: str = _option(
        "auto",
        "auto is CUDA where there is one",
        "model",
        (*_READ_FILES, "generate"),
        choices=("auto", "cpu", "cuda"),
    )
    ema: bool = _option(True, "use a run's averaged weights; --no-ema takes the raw ones", "model")
    timestep: float | None = _option(
        None,
        "for a decoder that takes one, as LTX-Video's does (default: the model's own, 0.05 as published)",
        "model",
        (*_WRITE_VIDEO, "evaluate"),
        type=float,
        metavar="T",
    )
    variant: str | None = _option(None, "a diffusers weight variant, such as fp16", "model", metavar="NAME")
    revision: str | None = _option(
        None, "a Hugging Face model's branch, tag or commit", "model", metavar="NAME"
    )
    subfolder: str | None = _option(
        None, "the folder within MODEL that holds the VAE", "model", metavar="NAME"
    )

    size: int | str | None = _option(
        None,
        "resize the input to this short side (256), or resize and crop it to HEIGHTxWIDTH (480x720); "
        f"for generate, the size to make (default: {DEFAULT_SIDE})",
        "video",
        (*_READ_VIDEO, "generate"),
    )
    frames: int | None = _option(
        None,
        f"read at most N frames of each video; for generate, how many to make (default: {DEFAULT_FRAMES})",
        "video",
        (*_READ_VIDEO, "generate"),
        type=int,
        metavar="N",
    )
    fps: float | None = _option(
        None,
        "resample the input to this rate (16, or 30000/1001); for generate and decode, the rate to "
        "write (default: a latent's own, or 24)",
        "video",
        (*_READ_VIDEO, *_WRITE_VIDEO),
    )
    frame_folders: bool = _option(
        True,
        "read a folder of numbered images as one video; --no-frame-folders keeps them stills",
        "video",
        _READ_VIDEO,
    )
    side_by_side: bool = _option(
        False, "write the input to the left of its reconstruction", "video", ("reconstruct",)
    )
    lossless: bool = _option(
        False, "store the RGB values exactly, at the output's depth", "video", _WRITE_VIDEO
    )
    bit_depth: int | None = _option(
        None,
        "the output's bits a channel: 8, 10 or 16, or 32 for .exr (default: the source's, as far as the "
        "format holds it, but 8 for SDR in .mp4 and .webm)",
        "video",
        _WRITE_VIDEO,
        type=int,
        metavar="BITS",
    )
    codec: str | None = _option(
        None,
        "the output's codec, where its suffix allows several; prores needs .mov",
        "video",
        _WRITE_VIDEO,
        choices=("h264", "hevc", "prores", "vp9", "ffv1"),
    )
    color: str | None = _option(
        None,
        "keep passes HDR, wide-gamut and linear values through, with their tags, and sdr converts them "
        "(default: sdr; for decode, as the latent was encoded)",
        "video",
        (*_READ_VIDEO, *_WRITE_VIDEO),
        choices=("sdr", "keep"),
    )

    buckets: str | tuple[str, ...] | None = _option(
        None,
        "encode: resize and crop each video to the HEIGHTxWIDTH nearest in aspect (480x832,832x480), and "
        "trim it to a length that the model takes",
        "latents",
        ("encode",),
        metavar="SIZES",
    )
    clip_frames: int | None = _option(
        None,
        "encode: write a latent for every whole clip of N frames, trimmed to a length that the model takes",
        "latents",
        ("encode",),
        type=int,
        metavar="N",
    )
    clip_stride: int | None = _option(
        None,
        "encode: frames from the start of one clip to the next (default: their length)",
        "latents",
        ("encode",),
        type=int,
        metavar="N",
    )
    format: str = _option(
        "halo",
        "encode: the files' layout: ours, musubi-tuner's cache for Wan or Qwen-Image, or ComfyUI's .latent",
        "latents",
        ("encode",),
        choices=("halo", "musubi", "comfyui"),
    )
    store: str | None = _option(
        None,
        "what encode writes: the posterior's mean and log-variance (the default), one seeded sample of it, "
        "or a quantiser's integer tokens; in other tools' formats, the mean (the default) or a sample",
        "latents",
        ("encode",),
        choices=("moments", "sample", "mean", "tokens"),
    )
    scaled: bool | None = _option(
        None,
        "encode: apply the model's latent scale, as diffusion models expect (default: as --format requires); "
        "decode: whether a bare tensor has it applied",
        "latents",
        ("encode", "decode"),
    )
    captions: bool = _option(True, "encode: put the videos' captions in the manifest", "latents", ("encode",))
    workers: int = _option(
        4, "encode: videos that each replica decodes at once", "latents", ("encode",), type=int, metavar="N"
    )
    verify: bool = _option(
        False, "encode: also check the data of latents that look up to date", "latents", ("encode",)
    )
    axes: str | None = _option(
        None, "decode: the axis order of a bare tensor, such as BCTHW or BTCHW", "latents", ("decode",)
    )

    reconstructions: str | tuple[str, ...] | None = _option(
        None,
        "a folder of ready-made reconstructions, named like the inputs, for one row; may be repeated",
        "evaluate",
        ("evaluate",),
        metavar="FOLDER",
        repeats=True,
    )
    strict: bool = _option(
        False, "leave out, and list, the clips that are shorter than --frames", "evaluate", ("evaluate",)
    )
    latents: bool = _option(
        False,
        "add the latent's spectrum, effective rank, local correlation, equivariance error and loss of PSNR "
        "under noise, and plot them beside --output",
        "evaluate",
        ("evaluate",),
    )
    strips: bool = _option(
        True,
        "write a strip of frames and error maps for each row, beside --output",
        "evaluate",
        ("evaluate",),
    )
    i3d: str | None = _option(
        None, "add rFVD, from StyleGAN-V's i3d_torchscript.pt", "evaluate", ("evaluate",), metavar="FILE"
    )
    frechet: str = _option(
        "none",
        "add a Frechet distance between frames, like rFID but on this backbone",
        "evaluate",
        ("evaluate",),
        choices=("none", "resnet18"),
    )
    frechet_weights: str | None = _option(
        None,
        "a folder or Hugging Face id with that backbone's weights",
        "evaluate",
        ("evaluate",),
        metavar="SOURCE",
    )
    perceptual: str = _option(
        "vgg",
        "the perceptual distance's backbone; vgg is LPIPS",
        "evaluate",
        ("evaluate",),
        choices=("vgg", "resnet18", "none"),
    )
    perceptual_weights: str | None = _option(
        None,
        "a folder or Hugging Face id with that backbone's weights",
        "evaluate",
        ("evaluate",),
        metavar="SOURCE",
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            choices = option.metadata.get("choices")
            if choices and value not in (*choices, option.default):
                raise UserError(f"args.{option.name} is {value!r}. Choose one of: {', '.join(choices)}.")
        for name, limit in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not 0 < value <= limit:
                raise UserError(f"{self.flag(name)} must be a positive number up to {limit:,}, not {value}.")
        if self.timestep is not None and not 0 <= self.timestep <= 1:
            raise UserError(f"--timestep must be from 0 to 1, not {self.timestep}.")
        if not 0 <= self.seed < 2**63:
            raise UserError(f"--seed must be from 0 to 2**63 - 1, not {self.seed}.")
        if not 0 <= self.max_failure_share <= 1:
            raise UserError(f"--max-failure-share must be from 0 to 1, not {self.max_failure_share}.")
        if self.size is not None and not re.fullmatch(r"[1-9]\d{0,8}(x[1-9]\d{0,8})?", str(self.size)):
            raise UserError(f"--size is {self.size!r}. Give a short side (256) or HEIGHTxWIDTH (480x720).")
        if self.buckets is not None and not re.fullmatch(rf"{_SIZE}(,{_SIZE})*", self._bucket_text):
            raise UserError(f"--buckets is {self.buckets!r}. Give sizes as HEIGHTxWIDTH (480x832,832x480).")
        if self.task == "evaluate" and self.strict and not self.frames:
            raise UserError(
                "--strict leaves out the clips that are shorter than --frames. Give --frames too."
            )
        if self.task != "evaluate" and len(models := self.all_of("load")) > 1:
            raise UserError(f"--task {self.task} takes one --load, not {' and '.join(models)}. Keep one.")
        if self.task == "encode" and self.buckets and self.size:
            raise UserError("--size and --buckets both set the size of the frames. Give only one of them.")

    @property
    def bucket_sizes(self) -> list[tuple[int, int]]:
        """`buckets` as the video reader takes them, or none if the task makes no use of them."""
        sizes = re.findall(r"(\d+)x(\d+)", self._bucket_text) if self.task == "encode" else []
        return [(int(height), int(width)) for height, width in sizes]

    @property
    def _bucket_text(self) -> str:
        text = self.buckets if isinstance(self.buckets, str) else ",".join(self.buckets or ())
        return ",".join(part.strip() for part in text.lower().split(","))

    @property
    def frame_size(self) -> int | tuple[int, int] | None:
        """`size` as the video reader takes it."""
        if self.size is None:
            return None
        height, _, width = str(self.size).partition("x")
        return (int(height), int(width)) if width else int(height)

    @property
    def stated_shape(self) -> tuple[int, int, int]:
        """Frames, height and width, for when there is no input to tell them."""
        size = self.frame_size or DEFAULT_SIDE
        height, width = (size, size) if isinstance(size, int) else size
        return self.frames or DEFAULT_FRAMES, height, width

    def all_of(self, name: str) -> list[str]:
        """The values of a flag that may be repeated, once each."""
        value = getattr(self, name)
        return list(dict.fromkeys(filter(None, [value] if isinstance(value, str) else value or ())))

    def require(self, name: str) -> str:
        """The value of a flag that the task cannot do without."""
        if not (value := getattr(self, name)):
            raise UserError(f"--task {self.task} needs --{name}. See --help.")
        return value

    def flag(self, name: str) -> str:
        """A field as the command line spells its present value."""
        return as_flag(name, False if getattr(self, name) is False else None)

    def unused_flags(self) -> list[str]:
        """The flags that are set but have no effect, given the task and the other flags."""
        return [self.flag(name) for name in self._unused()]

    def refuse_misleading(self, typed: Collection[str]) -> None:
        """Refuse a flag that asks for a result which the task does not give.

        Args:
            typed: The fields that the command line sets. A config file may serve several tasks.
        """
        for name in self._unused():
            if name in typed and self.task in _MISLEADS.get(name, ()):
                tasks = next(option for option in fields(self) if option.name == name).metadata["tasks"]
                use = "--frechet resnet18" if self.task in tasks else f"--task {' or '.join(tasks)}"
                raise UserError(
                    f"--task {self.task} would ignore {self.flag(name)}, which goes with {use}. Leave it out."
                )

    def _unused(self) -> list[str]:
        uses = {option.name: self.task in option.metadata["tasks"] for option in fields(self)}
        uses["seed"] &= self.task != "encode" or self.store == "sample"
        uses["scaled"] |= self.task == "generate" and bool(self.scaled)  # its noise always is
        uses["verify"] &= not self.overwrite
        uses["overwrite"] &= self.task != "evaluate" or bool(self.output)
        uses["perceptual_weights"] &= self.perceptual != "none"
        uses["frechet_weights"] &= self.frechet != "none"
        uses["strips"] &= bool(self.output)
        uses["gradients"] &= self.dry_run
        if self.dry_run and not self.input:
            uses["size"] = uses["frames"] = True
        given = (option.name for option in fields(self) if getattr(self, option.name) != option.default)
        return [name for name in given if not uses[name]]


def as_flag(name: str, value: object = None) -> str:
    """The library's argument `name` as this command takes it. One that it has no flag for stays Python's.

    Example:
        >>> as_flag("source"), as_flag("scaled", False), as_flag("store", "tokens")
        ('--input', '--no-scaled', '--store tokens')
    """
    if name in _TASK_OF_FUNCTION:
        return f"--task {_TASK_OF_FUNCTION[name]}"
    key = _RENAMED.get(name, name)
    if key not in {"base", *(option.name for option in fields(SampleArgs))}:
        return as_keyword(name, value)
    flag = key.replace("_", "-")
    if value is False:
        return f"--no-{flag}"
    return f"--{flag}" if value is None or value is True else f"--{flag} {value}"

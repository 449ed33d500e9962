"""The `args` section of `sample_video.py`. Each field is also a flag, and its help is written here.

This module imports no PyTorch, so that `--help` answers at once.
"""

import re
from dataclasses import dataclass, field, fields
from typing import Any

from sgm.errors import UserError

TASKS = ("reconstruct", "encode", "decode", "generate", "evaluate", "export")

_MODEL, _VIDEO, _LATENTS, _EVALUATE = "model", "video", "latents", "evaluate"


def _option(default: Any, help: str, group: str | None = None, **argparse_options: Any) -> Any:
    return field(default=default, metadata={"group": group, "help": help, **argparse_options})


@dataclass(frozen=True)
class SampleArgs:
    task: str = _option("reconstruct", "what to do; see the list below", choices=TASKS, metavar="TASK")
    load: str | None = _option(
        None,
        "a run's folder, a diffusers folder, a Hugging Face id, or a weight file such as 3d-vae.pt",
        metavar="MODEL",
    )
    input: str | None = _option(
        None, "a video, image or latent file, a folder of them, or a list file of videos", metavar="PATH"
    )
    output: str | None = _option(None, "a file; a folder when the input holds many", metavar="PATH")
    overwrite: bool = _option(False, "replace outputs that exist (never an input)")
    dry_run: bool = _option(
        False, "print the plan and its estimated peak memory for --input, or --size and --frames; run nothing"
    )
    seed: int = _option(0, "fixes the noise of generate and of sampled latents", type=int, metavar="N")

    dtype: str = _option(
        "float32", "the type to compute in", _MODEL, choices=("float32", "bfloat16", "float16", "float64")
    )
    device: str = _option("auto", "auto is CUDA where there is one", _MODEL, choices=("auto", "cpu", "cuda"))
    ema: bool = _option(True, "use a run's averaged weights; --no-ema takes the raw ones", _MODEL)
    variant: str | None = _option(None, "a diffusers weight variant, such as fp16", _MODEL, metavar="NAME")

    size: int | str | None = _option(
        None,
        "resize the input to this short side (256), or resize and crop it to HEIGHTxWIDTH (480x720); "
        "for generate, the size to make (default: 256x256)",
        _VIDEO,
    )
    frames: int | None = _option(
        None,
        "read at most this many frames of each video; for generate, how many to make (default: 17)",
        _VIDEO,
        type=int,
        metavar="N",
    )
    fps: float | None = _option(
        None,
        "resample the input to this rate; for generate and bare latents, the rate to write (default: 24)",
        _VIDEO,
        type=float,
    )
    side_by_side: bool = _option(False, "write the input to the left of its reconstruction", _VIDEO)
    lossless: bool = _option(False, "write video without compression loss (.mkv in a folder)", _VIDEO)

    store: str = _option(
        "moments",
        "what encode writes: the posterior's mean and log-variance, or one seeded sample of it",
        _LATENTS,
        choices=("moments", "sample"),
    )
    scaled: bool | None = _option(
        None,
        "encode: apply the model's latent scale, as diffusion models expect (default: no); "
        "decode: whether a bare latent tensor has it applied",
        _LATENTS,
    )
    axes: str | None = _option(
        None, "decode: the axis order of a bare latent tensor, such as BCTHW or BTCHW", _LATENTS
    )

    perceptual: str = _option(
        "vgg",
        "the perceptual distance's backbone; vgg is LPIPS",
        _EVALUATE,
        choices=("vgg", "resnet18", "none"),
    )
    perceptual_weights: str | None = _option(
        None, "a folder or Hugging Face id with that backbone's weights", _EVALUATE, metavar="SOURCE"
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, choices = getattr(self, option.name), option.metadata.get("choices")
            if choices and value not in choices:
                raise UserError(f"args.{option.name} is {value!r}. Choose one of: {', '.join(choices)}.")
        for name, value in (("frames", self.frames), ("fps", self.fps)):
            if value is not None and not 0 < value < float("inf"):
                raise UserError(f"--{name} must be a positive number, not {value}.")
        if self.size is not None and not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)?", str(self.size)):
            raise UserError(f"--size is {self.size!r}. Give a short side (256) or HEIGHTxWIDTH (480x720).")

    @property
    def frame_size(self) -> int | tuple[int, int] | None:
        """`size` as the video reader takes it."""
        if self.size is None:
            return None
        height, _, width = str(self.size).partition("x")
        return (int(height), int(width)) if width else int(height)

"""From `--input` and `--output` to the files to read and write."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from sgm.data import find_videos
from sgm.data.discovery import is_frame_folder, is_still
from sgm.data.encoders import check_format
from sgm.data.latent_tensors import TORCH_SUFFIXES
from sgm.errors import UserError
from sgm.files import check_output
from vae_modules.commands.sample_args import SampleArgs

logger = logging.getLogger(__name__)

LATENT_SUFFIX = ".safetensors"

_LATENT_SUFFIXES = (LATENT_SUFFIX, *TORCH_SUFFIXES)


@dataclass(frozen=True)
class Job:
    source: Path
    name: str  # its path within the input, so that a/x.mp4 and b/x.mp4 stay apart
    alone: bool  # --input names this very file, not a folder or a list


def find_video_jobs(args: SampleArgs) -> list[Job]:
    given = Path(args.require("input")).expanduser()
    if given.suffix.lower() in _LATENT_SUFFIXES and given.is_file():
        raise UserError(f"{given} is a latent, and --task {args.task} reads videos. Pass --task decode.")
    videos = find_videos(given, args.frame_folders)
    if folder := next(filter(is_frame_folder, videos), None):
        logger.info("Numbered images, as in %s, are one video. --no-frame-folders keeps them stills.", folder)
    return _jobs(given, videos)


def find_latent_jobs(args: SampleArgs) -> list[Job]:
    given = Path(args.require("input")).expanduser()
    if not given.exists():
        raise UserError(f"{given} does not exist. Name a latent file, or a folder of them.")
    if not given.is_dir():
        return _jobs(given, [given])
    files = [
        file
        for file in sorted(given.rglob("*"))
        if file.suffix.lower() in _LATENT_SUFFIXES
        and not any(part.startswith(".") for part in file.relative_to(given).parts)
    ]
    if not files:
        raise UserError(f"{given} holds no latents. Looked for {' '.join(_LATENT_SUFFIXES)}.")
    return _jobs(given, files)


def name_outputs(jobs: Sequence[Job], args: SampleArgs, rename: Callable[[str], str]) -> dict[Job, Path]:
    """Where each result goes: at `--output` itself, or under it by `rename` of the job's name."""
    written = args.require("output")
    output = Path(written).expanduser()
    is_folder = output.is_dir() or written.endswith(os.sep) or (jobs[0].source.is_dir() and not output.suffix)
    if jobs[0].alone and not is_folder:
        return {jobs[0]: output}
    looks_like_file = output.suffix.lower() in (".mp4", ".mov", ".mkv", ".webm", LATENT_SUFFIX)
    if not output.is_dir() and (output.exists() or looks_like_file):
        raise UserError(f"{args.input} may hold many files, so --output must be a folder, not {output}.")
    owners: dict[Path, Job] = {}
    for job in jobs:
        path = output / rename(job.name)
        if (other := owners.setdefault(path, job)) is not job:
            raise UserError(f"{other.source} and {job.source} would both be written to {path}. Rename one.")
    return {job: path for path, job in owners.items()}


def name_video_outputs(jobs: Sequence[Job], args: SampleArgs) -> dict[Job, Path]:
    """As `name_outputs`, and refuse before any work a video that could not or may not be written."""
    outputs = name_outputs(jobs, args, _video_name)
    sources = {os.path.realpath(job.source): job.source for job in jobs}
    given = Path(args.require("input")).expanduser().resolve()
    for job, path in outputs.items():
        check_format(path, args.lossless, pixel_aspect=Fraction(1))
        target = os.path.realpath(path)
        # Nothing tells an earlier run's videos from the user's own. Decoding reads no videos.
        if args.task != "decode" and target not in sources and given in Path(target).parents:
            raise UserError(
                f"The output {path} is inside the input folder {args.input}, where it would count as an "
                "input. Choose an --output outside that folder."
            )
        check_output(path, overwrite=args.overwrite, inputs=[sources.get(target, job.source)])
    return outputs


def _video_name(name: str) -> str:
    """x.mp4 stays; x.mov becomes x.mov.mp4, since an x.mp4 may lie beside it. A still becomes a PNG."""
    if name.lower().endswith(_LATENT_SUFFIXES):
        name = name.rpartition(".")[0]
    suffix = ".png" if is_still(Path(name)) else ".mp4"
    return name if name.lower().endswith(suffix) else name + suffix


def _jobs(given: Path, files: list[Path]) -> list[Job]:
    if files == [given]:
        return [Job(given, _absolute(given).name, alone=True)]
    base = _absolute(given if given.is_dir() else given.parent)
    paths = {file: _absolute(file) for file in files}
    root = Path(os.path.commonpath([base, *paths.values()]))
    return [
        Job(file, path.name if path == root else path.relative_to(root).as_posix(), alone=False)
        for file, path in paths.items()
    ]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links out of the folder)

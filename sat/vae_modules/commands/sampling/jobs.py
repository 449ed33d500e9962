"""From `--input` and `--output` to the files to read and write."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from sgm.data import find_videos
from sgm.data.latent_tensors import TORCH_SUFFIXES
from sgm.data.latents import LatentReader
from sgm.data.video.discovery import is_frame_folder, is_still
from sgm.data.video.images import is_animation
from sgm.data.video.writer import check_format
from sgm.errors import UserError
from sgm.io.files import is_folder, lock_output, real_path, user_path
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.outputs import check_overwrite, lock, output_path, refuse_inputs

logger = logging.getLogger(__name__)

LATENT_SUFFIX = ".safetensors"

_LATENT_SUFFIXES = (LATENT_SUFFIX, *TORCH_SUFFIXES)


@dataclass(frozen=True)
class Job:
    source: Path
    name: str  # its path within the input, so that a/x.mp4 and b/x.mp4 stay apart
    alone: bool  # --input names this very file, not a folder or a list


def find_video_jobs(args: SampleArgs) -> list[Job]:
    given = user_path(args.require("input"))
    if given.suffix.lower() in _LATENT_SUFFIXES and not is_folder(given):
        raise UserError(f"{given} is a latent, and --task {args.task} reads videos. Pass --task decode.")
    videos = find_videos(args.require("input"), args.frame_folders)
    if folder := next(filter(is_frame_folder, videos), None):
        logger.info("Numbered images, as in %s, are one video. --no-frame-folders keeps them stills.", folder)
    return _jobs(given, videos)


def find_latent_jobs(args: SampleArgs) -> list[Job]:
    given = user_path(args.require("input"))
    if not os.path.lexists(given):
        raise UserError(f"{given} does not exist. Name a latent file, or a folder of them.")
    if not is_folder(given):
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


def name_outputs(jobs: Sequence[Job], args: SampleArgs, rename: Callable[[Job], str]) -> dict[Job, Path]:
    """Where each result goes: at `--output` itself, or under it at the name that `rename` gives."""
    output = output_path(args)
    means_folder = args.require("output").endswith(("/", os.sep)) or (
        is_folder(jobs[0].source) and not output.suffix
    )
    if jobs[0].alone and not (is_folder(output) or means_folder):
        return {jobs[0]: output}
    looks_like_file = output.suffix.lower() in (".mp4", ".mov", ".mkv", ".webm", LATENT_SUFFIX)
    if not is_folder(output) and (os.path.lexists(output) or looks_like_file):
        raise UserError(f"{args.input} may hold many files, so --output must be a folder, not {output}.")
    owners: dict[Path, Job] = {}
    for job in jobs:
        path = output / rename(job)
        if (other := owners.setdefault(path, job)) is not job:
            raise UserError(f"{other.source} and {job.source} would both be written to {path}. Rename one.")
    return {job: path for path, job in owners.items()}


def name_video_outputs(jobs: Sequence[Job], context: Context) -> dict[Job, Path]:
    """As `name_outputs`, and refuse before any work a video that could not or may not be written."""
    args = context.args
    outputs = name_outputs(jobs, args, _video_name)
    refuse_inputs(context, outputs.values(), [job.source for job in jobs])
    given = real_path(user_path(args.require("input")))
    for path in outputs.values():
        check_format(path, args.lossless, pixel_aspect=Fraction(1))
        # Nothing tells an earlier run's videos from the user's own. Decoding reads no videos.
        if args.task != "decode" and given in real_path(path).parents:
            raise UserError(
                f"The output {path} is inside the input folder {args.input}, where it would count as an "
                "input. Choose an --output outside that folder."
            )
    # This stops a second copy of the job at once. Locks on all the outputs would run out of descriptors.
    lock(context, outputs[jobs[0]])
    for path in outputs.values():
        check_overwrite(path, args)
    return outputs


@contextmanager
def claim_video(outputs: dict[Job, Path], job: Job, args: SampleArgs) -> Iterator[Path]:
    """Keep other jobs off one of `name_video_outputs` while it is written. They may share its folder."""
    is_locked = job == next(iter(outputs))
    with nullcontext() if is_locked else lock_output(outputs[job]):
        check_overwrite(outputs[job], args)  # another job may have written it meanwhile
        yield outputs[job]


def _video_name(job: Job) -> str:
    """x.mp4 stays; x.mov becomes x.mov.mp4, since an x.mp4 may lie beside it. A still becomes a PNG."""
    name = job.name.rpartition(".")[0] if job.name.lower().endswith(_LATENT_SUFFIXES) else job.name
    suffix = ".png" if is_still(Path(name)) and not _moves(job.source) else ".mp4"
    return name if name.lower().endswith(suffix) else name + suffix


def _moves(source: Path) -> bool:
    """Whether an image, or the one that a latent was made from, is an animation."""
    if source.suffix.lower() not in _LATENT_SUFFIXES:
        return is_animation(source)
    with suppress(UserError):  # whoever decodes it says why
        info = LatentReader(source).info
        return info is not None and info.video.frames > 1
    return False


def _jobs(given: Path, files: list[Path]) -> list[Job]:
    if files == [given]:
        return [Job(given, _absolute(given).name, alone=True)]
    base = _absolute(given if is_folder(given) else given.parent)
    paths = {file: _absolute(file) for file in files}
    root = Path(os.path.commonpath([base, *paths.values()]))
    return [
        Job(file, path.name if path == root else path.relative_to(root).as_posix(), alone=False)
        for file, path in paths.items()
    ]


def _absolute(path: Path) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100 (resolve() would follow links out of the folder)

"""What a task may write: never an input or the model, nothing unasked, and not what another job writes."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from sgm.data.latents import is_own_latent
from sgm.data.video.discovery import MEDIA_SUFFIXES, is_frame_folder, numbered_frames
from sgm.errors import UserError
from sgm.io.files import Inputs, lock_output, real_path, refuse_existing, user_path
from sgm.training.checkpoint import BEST, LATEST, RUN_MARKER, is_run
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.reports import is_own_report


def output_path(args: SampleArgs) -> Path:
    """`--output`. A path such as `new/../old` leads nowhere yet, and to `old` once we have made `new`."""
    path = user_path(args.require("output"))
    return real_path(path) if ".." in path.parts and not os.path.lexists(path) else path


def check_overwrite(path: Path, args: SampleArgs) -> None:
    if not args.overwrite:
        refuse_existing(path)


def refuse_inputs(context: Context, outputs: Collection[Path], sources: Collection[Path] = ()) -> None:
    """Raise if an output would replace one of `sources`, or anything else that the command line names."""
    inputs = Inputs([*sources, *_frames_at_risk(sources, outputs), *_named_files(context)])
    for path in outputs:
        if source := inputs.replaced_by(path):
            raise UserError(f"The output {path} would replace the input {source}. Choose another output.")


def lock(context: Context, output: Path) -> None:
    """Keep other jobs off `output` until this one ends."""
    context.resources.enter_context(lock_output(output))


def claim(context: Context, output: Path, sources: Collection[Path] = ()) -> None:
    """All the checks, for a task with one output."""
    refuse_inputs(context, [output], sources)
    lock(context, output)
    check_overwrite(output, context.args)


def _frames_at_risk(sources: Iterable[Path], outputs: Iterable[Path]) -> Iterator[Path]:
    """Only those beside an output, since a data set may have millions."""
    folders = {real_path(folder) for folder in {output.parent for output in outputs}}
    for source in filter(is_frame_folder, sources):
        if real_path(source) in folders:
            yield from (source / name for name in numbered_frames(source))


def _named_files(context: Context) -> Iterator[Path]:
    args = context.args
    yield from map(user_path, filter(None, [args.input, *context.config_files]))
    within = args.subfolder and f"{context.model_source}/{args.subfolder}"
    for model in filter(None, [args.load, context.checkpoint_path, within, args.perceptual_weights]):
        yield from _model_files(model)


def _model_files(source: str) -> Iterator[Path]:
    """The files of a model, of the rest of its run or pipeline too. Results kept among them are left out."""
    path = real_path(user_path(source))
    yield path
    try:
        if is_run(path):
            run = path if (path / RUN_MARKER).is_file() else path.parent
            yield from (run / name for name in (RUN_MARKER, LATEST, BEST))
            folders = {record.parent for record in run.glob("*/checkpoint.json")}
        else:
            roots = [path] if path.exists() else _cached_snapshots(source)
            folders = {*roots, *(root / "vae" for root in roots)}
            folders |= {config.parent for root in roots for config in root.glob("*/*config.json")}
        files = [file for folder in folders for file in folder.glob("*") if file.is_file()]
    except OSError as error:
        raise UserError(f"Cannot read {source}: {error.strerror}. Check the path.") from error
    for file in files:
        if not (file.suffix.lower() in MEDIA_SUFFIXES or is_own_latent(file) or is_own_report(file)):
            yield file


def _cached_snapshots(hub_id: str) -> list[Path]:
    from huggingface_hub.constants import HF_HUB_CACHE  # slow to import, and a local model never needs it

    return list(Path(HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}").glob("snapshots/*"))

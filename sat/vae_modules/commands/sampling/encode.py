"""`--task encode`: videos to latent files, leaving those that are up to date."""

import json
import logging
import os
import re
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import asdict
from enum import Enum, auto
from pathlib import Path
from typing import Any

from torch import nn

from sgm.data.latents import (
    Footage,
    LatentInfo,
    LatentReader,
    Origin,
    Recipe,
    is_own_latent,
    path_from,
    write_latent,
)
from sgm.errors import UserError
from sgm.io.files import real_path, user_path
from sgm.io.tensor_files import check_safetensors_path
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.context import Context, weights_checksum
from vae_modules.commands.sampling.fingerprint import load_with_fingerprint
from vae_modules.commands.sampling.frames import LATENTS_AT_A_TIME, describe, encoding
from vae_modules.commands.sampling.jobs import LATENT_SUFFIX, Job, find_video_jobs, name_outputs
from vae_modules.commands.sampling.outputs import check_overwrite, lock, output_path, refuse_inputs
from vae_modules.commands.sampling.reading import InputVideo
from vae_modules.commands.sampling.reports import is_own_report, read_report, write_report
from vae_modules.commands.sampling.sharing import Outcomes, run_jobs
from vae_modules.commands.sampling.team import Team
from vae_modules.regularizers import DiagonalGaussianRegularizer

logger = logging.getLogger(__name__)

_MANIFEST, _MANIFEST_FORMAT = "manifest.json", "halo-vae-latents"


class _State(Enum):
    ENCODED = auto()
    INTACT = auto()
    UNCHECKED = auto()


def run(context: Context) -> None:
    args = context.args
    outputs = context.world.once(lambda: _name_latents(context))
    vae, fingerprint = load_with_fingerprint(context)
    if args.scaled and not context.knows_scale(vae):
        raise UserError(
            f"--scaled has nothing to apply: {context.model_source} records no latent scale. "
            "Give the one that its diffusion model expects, as model.scale_factor=..."
        )
    recipe = _recipe(vae, fingerprint, args)
    jobs = list(outputs)
    current = context.world.once(lambda: {job for job in jobs if _is_done(job, outputs[job], recipe, args)})

    def update(team: Team, job: Job) -> _State:
        if job in current and (state := _verify(outputs[job])):
            return state
        _encode(team, job, outputs[job], recipe, args)
        return _State.ENCODED

    def report(outcomes: Outcomes[_State]) -> None:
        counts = Counter(outcomes.done.values())
        encoded = counts[_State.ENCODED]
        if unchecked := counts[_State.UNCHECKED]:
            logger.warning(
                "%d latents are from a version that wrote no checksum, so they were checked only for NaN and "
                "infinity. --overwrite encodes all anew.",
                unchecked,
            )
        if jobs[0].alone:
            path = outputs[jobs[0]]
            info = LatentReader(path).info
            assert info is not None
            print(f"Wrote {path}: {describe(info.video)}" if encoded else f"{path} is up to date.")
            return
        whole = Outcomes({job: None for job in jobs if job not in outcomes.failed}, outcomes.failed)
        latents = [_manifest_entry(job, outputs[job]) for job in whole.done]
        content = {"recipe": asdict(recipe), "latents": latents, "failed": whole.failures}
        write_report(_manifest_path(args), _MANIFEST_FORMAT, {"input": _input_path(args), **content})
        print(f"Encoded {encoded}, {len(whole.done) - encoded} up to date, {len(outcomes.failed)} failed.")
        print(f"Wrote {_manifest_path(args)}")
        whole.check(args.max_failure_share)

    run_jobs(context, vae, [job for job in jobs if args.verify or job not in current], update, report)


def _verify(path: Path) -> _State | None:
    """None if the latent is damaged."""
    try:
        latent = LatentReader(path)
        for _ in latent.chunks(LATENTS_AT_A_TIME):
            pass
    except UserError:
        logger.warning("%s is damaged, and is encoded again.", path)
        return None
    return _State.INTACT if latent.has_checksum else _State.UNCHECKED


def _encode(team: Team, job: Job, output: Path, recipe: Recipe, args: SampleArgs) -> None:
    origin = Origin.of(job.source, job.name, output)  # first, so that a change meanwhile leaves it stale
    # Each file has noise of its own, whichever replica takes it.
    seed = zlib.crc32(f"{args.seed}/{job.name}".encode(errors="replace"))
    seeds = [seed] if args.store == "sample" else None
    with InputVideo(job, args) as reader, encoding(team, job, reader, seeds) as latents:
        if recipe.scaled:
            scale = team.vae.latent_scale
            apply = scale.apply if recipe.kind == "sample" else scale.apply_to_moments
            latents = (apply(chunk.double()).to(chunk.dtype) for chunk in latents)
        write_latent(
            output, latents, lambda: LatentInfo(origin, recipe, Footage.of(reader.info, reader.timestamps))
        )


def _recipe(vae: VideoAutoencoder, fingerprint: list[str], args: SampleArgs) -> Recipe:
    options: dict[str, Any] = {
        "size": args.frame_size,
        "fps": args.fps,
        "frames": args.frames,
        "dtype": args.dtype,
        "seed": args.seed if args.store == "sample" else None,
        "tiles": vae.plan.tiles if vae.plan else None,
    }
    regularizer = vae.regularizer
    if args.store == "sample" and not (
        type(regularizer) is DiagonalGaussianRegularizer and regularizer.sample
    ):
        checksum = weights_checksum(regularizer) if isinstance(regularizer, nn.Module) else None
        options["regularizer"] = {**vae.regularizer_config, "checksum": checksum}
    # Through JSON, so that it compares equal to a recipe read from a file.
    scale, options = json.loads(json.dumps([asdict(vae.latent_scale), options]))
    return Recipe(args.store, fingerprint, vae.norm_window, scale, bool(args.scaled), options)


def _latent_name(job: Job) -> str:
    """Bytes that are not UTF-8 are spelled as in a URL, since safetensors opens no path that has them."""
    name = os.fsencode(job.name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name) + LATENT_SUFFIX


def _name_latents(context: Context) -> dict[Job, Path]:
    """Where each latent goes. Only our own files, made from the same source, may be replaced unasked."""
    args = context.args
    check_safetensors_path(output_path(args))
    outputs = name_outputs(find_video_jobs(args), args, _latent_name)
    manifests = [] if next(iter(outputs)).alone else [_manifest_path(args)]
    refuse_inputs(context, [*outputs.values(), *manifests], [job.source for job in outputs])
    lock(context, [*manifests, *outputs.values()][0])  # a folder's jobs all write its manifest
    origins = {job: info.source for job, path in outputs.items() if (info := _stored_info(path))}
    ours = {job for job, origin in origins.items() if _is_same_source(origin, job, outputs[job])}
    for job, path in outputs.items():
        if path.suffix != LATENT_SUFFIX:
            raise UserError(f"A latent is a safetensors file. End the name {path} in {LATENT_SUFFIX}.")
        origin = origins.get(job)
        if origin and job not in ours and not args.overwrite:
            earlier = path.parent / (origin.path or origin.name)
            # A file that has both moved and changed is known by the rest of its data set.
            if origin.name != job.name or os.path.lexists(earlier) or not ours:
                raise _another_source(path, earlier)
        if origin is None and not is_own_latent(path):
            check_overwrite(path, args)
    for manifest in manifests:
        listed = read_report(manifest, _MANIFEST_FORMAT)
        if listed and listed.get("latents") and not args.overwrite:
            shares_a_latent = {job.name for job in ours} & {entry["source"] for entry in listed["latents"]}
            if not shares_a_latent and listed.get("input") != _input_path(args):
                raise _another_source(manifest, manifest.parent / listed.get("input", ""))
        if listed is None and not is_own_report(manifest, _MANIFEST_FORMAT):
            check_overwrite(manifest, args)
    return outputs


def _is_same_source(origin: Origin, job: Job, latent: Path) -> bool:
    """Whether the job's file is where the latent's source was, or is that file, moved."""
    in_place = origin.name == job.name and origin.path in (None, path_from(latent, job.source))
    return in_place or _is_unchanged(origin, job, latent)


def _is_unchanged(origin: Origin, job: Job, latent: Path) -> bool:
    with suppress(UserError):  # encoding it says why it cannot be read
        return origin == Origin.of(job.source, job.name, latent)
    return False


def _another_source(path: Path, source: Path) -> UserError:
    return UserError(
        f"{path} was made from another source, {real_path(source)}. "
        "Choose another output, or pass --overwrite to replace it."
    )


def _is_done(job: Job, output: Path, recipe: Recipe, args: SampleArgs) -> bool:
    if args.overwrite or (info := _stored_info(output)) is None:
        return False
    return info.recipe == recipe and _is_unchanged(info.source, job, output)


def _stored_info(path: Path) -> LatentInfo | None:
    with suppress(UserError):
        return LatentReader(path).info
    return None


def _manifest_path(args: SampleArgs) -> Path:
    return output_path(args) / _MANIFEST


def _input_path(args: SampleArgs) -> str:
    return path_from(_manifest_path(args), user_path(args.require("input")))


def _manifest_entry(job: Job, path: Path) -> dict[str, Any]:
    latent = LatentReader(path)
    assert latent.info is not None
    video = {key: getattr(latent.info.video, key) for key in ("frames", "height", "width", "fps")}
    return {"source": job.name, "latent": _latent_name(job), "shape": latent.shape, **video}

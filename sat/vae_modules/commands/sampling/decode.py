"""`--task decode`: latent files, ours or bare tensors, to videos."""

import logging
from collections.abc import Iterator

from torch import Tensor

from sgm.data.latents import Footage, LatentReader
from sgm.data.video.frames import parse_rate
from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.io.transfers import upload
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import DEFAULT_FPS, SampleArgs
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.fingerprint import load_with_fingerprint, same_encoder
from vae_modules.commands.sampling.frames import LATENTS_AT_A_TIME, decode_to_file, describe
from vae_modules.commands.sampling.jobs import Job, claim_video, find_latent_jobs, name_video_outputs
from vae_modules.commands.sampling.sharing import Outcomes, run_jobs
from vae_modules.commands.sampling.team import Team

logger = logging.getLogger(__name__)


def run(context: Context) -> None:
    args = context.args
    outputs = context.world.once(lambda: name_video_outputs(find_latent_jobs(args), context))
    vae, fingerprint = load_with_fingerprint(context)
    unused = [args.flag(name) for name in ("fps", "axes", "scaled") if getattr(args, name) is not None]

    def decode(team: Team, job: Job) -> Footage:
        latent = LatentReader(job.source, vae.latent_channels, args.axes)
        if latent.info is not None and unused:
            logger.warning("%s describes itself, so it makes no use of %s.", job.source, ", ".join(unused))
            unused.clear()  # once is enough
        stored = latent.chunks(LATENTS_AT_A_TIME)  # first, since the checksum covers the description too
        _check_model(latent, vae, fingerprint, context)
        scale, video = _applied_scale(latent, vae, context), footage(latent, vae, args)
        if latent.info is not None and latent.info.recipe.kind == "moments":
            latents = _regularized(stored, scale, vae)
        else:
            latents = (scale.remove(chunk.double()).to(vae.dtype) for chunk in stored)
        with claim_video(outputs, job, args) as output:
            decode_to_file(team, job, latents, video, output, args.lossless)
        return video

    def report(outcomes: Outcomes[Footage]) -> None:
        for job, video in outcomes.done.items():
            print(f"Wrote {outputs[job]}: {describe(video)}")
        outcomes.check(args.max_failure_share)

    run_jobs(context, vae, list(outputs), decode, report)


def footage(latent: LatentReader, vae: VideoAutoencoder, args: SampleArgs) -> Footage:
    """The video that a latent decodes to."""
    if latent.info is not None:
        return latent.info.video
    _, _, length, height, width = latent.shape
    frames, rate = (length - 1) * vae.time_factor + 1, parse_rate(args.fps or DEFAULT_FPS)
    return Footage(frames, height * vae.space_factor, width * vae.space_factor, str(rate))


def _regularized(stored: Iterator[Tensor], scale: LatentScale, vae: VideoAutoencoder) -> Iterator[Tensor]:
    """The scale comes off first, since a quantiser's levels are those of the encoder's own values."""
    for index, chunk in enumerate(stored):
        moments = scale.remove_from_moments(chunk.double()).to(vae.dtype)
        yield vae.regularize(upload(moments, vae.device), index * LATENTS_AT_A_TIME)


def _check_model(
    latent: LatentReader, vae: VideoAutoencoder, fingerprint: list[str], context: Context
) -> None:
    if latent.info is None:
        return
    recipe = latent.info.recipe
    if not same_encoder(recipe.fingerprint, fingerprint):
        raise UserError(
            f"{latent.path} was encoded by another model: its encoder's fingerprint is not that of "
            f"{context.model_source}. Load the model that made it (with the same --ema or --no-ema) or a "
            "decoder-only fine-tune of that model, or encode the video again."
        )
    if recipe.norm_window != vae.norm_window:
        logger.warning(
            "%s was encoded with norm_window %s, and the model has %s. The picture may suffer.",
            *(latent.path, recipe.norm_window, vae.norm_window),
        )


def _applied_scale(latent: LatentReader, vae: VideoAutoencoder, context: Context) -> LatentScale:
    """The scale that is in the stored values."""
    if latent.info is not None:
        recipe = latent.info.recipe
        return LatentScale(**recipe.scale) if recipe.scaled else LatentScale()
    scaled = context.args.scaled
    if scaled is None and vae.latent_scale != LatentScale():
        raise UserError(
            f"{latent.path} is a bare tensor and does not say whether the model's latent scale is applied. "
            "Pass --scaled if it comes from a diffusion model, or --no-scaled if straight from the encoder."
        )
    if scaled is not False and not context.knows_scale(vae):
        logger.warning(
            "The model records no latent scale, so %s is decoded as it is. If it comes from a diffusion "
            "model, pass --scaled and that model's model.scale_factor=...; if not, pass --no-scaled.",
            latent.path,
        )
    return vae.latent_scale if scaled else LatentScale()

"""`--dry-run`: the plan and its estimated peak. It needs neither the weights nor the plan's ranks."""

import logging
import os
from collections.abc import Iterator
from typing import Literal

import torch

from sgm.data.latents import LatentReader
from sgm.data.video.frames import check_frame_size
from sgm.errors import UserError
from sgm.parallel import Plan
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.decode import footage
from vae_modules.commands.sampling.frames import FRAMES_AT_A_TIME
from vae_modules.commands.sampling.jobs import Job, find_latent_jobs, find_video_jobs
from vae_modules.commands.sampling.reading import InputVideo

logger = logging.getLogger(__name__)

Shape = tuple[int, int, int]  # frames, height, width

_RUNS_AS: dict[str, Literal["encode", "decode", "reconstruct"]] = {
    "reconstruct": "reconstruct",
    "evaluate": "reconstruct",
    "encode": "encode",
    "decode": "decode",
    "generate": "decode",
}


def run(context: Context) -> None:
    args = context.args
    if args.task == "export":
        raise UserError("--task export runs no video, so it has no plan to show. Leave out --dry-run.")
    vae = context.load_as(context.dtype, "meta", Plan())
    if args.input and args.task != "generate":
        shapes = dict(_input_shapes(vae, args))
        if not shapes:
            raise UserError(f"No file in {args.input} can be read. See the warnings above.")
        largest = max(shapes, key=lambda job: (shapes[job][1] * shapes[job][2], shapes[job][0]))
        shape = shapes[largest]
        if not largest.alone:
            logger.info("For %s, which has the largest frames of the %d files:", largest.name, len(shapes))
    elif args.size is not None:
        shape = args.stated_shape
        check_frame_size(*shape[1:], "--size")
    else:
        raise UserError("--dry-run needs --input, or a size such as --size 1080x1920 --frames 241.")
    on_cuda = args.device == "cuda" or (args.device == "auto" and torch.cuda.is_available())
    device = torch.device("cuda" if on_cuda else "cpu")
    description = vae.describe_plan(_RUNS_AS[args.task], *shape, device=device, plan=context.plan)
    if os.environ.get("RANK", "0") == "0":
        frames, height, width = shape
        print(f"To {args.task} {frames} frames, {height} high, {width} wide, in {args.dtype} on {device}:")
        print(description)


def _input_shapes(vae: VideoAutoencoder, args: SampleArgs) -> Iterator[tuple[Job, Shape]]:
    decodes = args.task == "decode"
    for job in find_latent_jobs(args) if decodes else find_video_jobs(args):
        try:
            yield job, _latent_shape(job, vae, args) if decodes else _video_shape(job, args)
        except UserError as error:
            if job.alone:
                raise
            logger.warning("Skipped %s: %s", job.name, error)


def _latent_shape(job: Job, vae: VideoAutoencoder, args: SampleArgs) -> Shape:
    video = footage(LatentReader(job.source, vae.latent_channels, args.axes), vae, args)
    return video.frames, video.height, video.width


def _video_shape(job: Job, args: SampleArgs) -> Shape:
    with InputVideo(job, args) as reader:
        frames = reader.info.frames or sum(chunk.shape[1] for chunk in reader.chunks(FRAMES_AT_A_TIME))
        return frames, reader.info.height, reader.info.width

"""`--task generate`: decode seeded noise from the prior."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from sgm.data.latents import Footage
from sgm.data.video.frames import parse_rate
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import DEFAULT_FPS
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.frames import decode_to_file, describe
from vae_modules.commands.sampling.jobs import Job
from vae_modules.commands.sampling.outputs import claim, output_path
from vae_modules.commands.sampling.sharing import run_jobs
from vae_modules.commands.sampling.team import Team


def run(context: Context) -> None:
    args = context.args
    output = output_path(args)
    context.world.once(lambda: claim(context, output))
    video = Footage(*args.stated_shape, str(parse_rate(args.fps or DEFAULT_FPS)))

    def generate(team: Team, job: Job) -> None:
        decode_to_file(team, job, _prior(team.vae, video, args.seed), video, output, args.lossless)

    jobs = [Job(output, output.name, alone=True)]
    run_jobs(
        context, context.load_model(), jobs, generate, lambda _: print(f"Wrote {output}: {describe(video)}")
    )


def _prior(vae: VideoAutoencoder, video: Footage, seed: int) -> Iterator[Tensor]:
    """Latent frames that are standard normal once scaled, drawn on the CPU so that every device agrees."""
    generator = torch.Generator().manual_seed(seed)
    height, width = (math.ceil(side / vae.space_factor) for side in (video.height, video.width))
    for _ in range(1 + math.ceil((video.frames - 1) / vae.time_factor)):
        noise = torch.randn(1, vae.latent_channels, 1, height, width, generator=generator)
        yield vae.latent_scale.remove(noise)

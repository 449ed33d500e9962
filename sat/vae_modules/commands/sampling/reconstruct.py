"""`--task reconstruct`: videos through the model, by the noiseless latent, and back to files."""

from pathlib import Path

import torch

from sgm.data import VideoWriter
from sgm.metrics import ClipMeter, mean_scores
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.frames import round_trip
from vae_modules.commands.sampling.jobs import Job, claim_video, find_video_jobs, name_video_outputs
from vae_modules.commands.sampling.reading import InputVideo
from vae_modules.commands.sampling.sharing import Outcomes, run_jobs
from vae_modules.commands.sampling.team import Team


def run(context: Context) -> None:
    args = context.args
    outputs: dict[Job, Path] = context.world.once(lambda: name_video_outputs(find_video_jobs(args), context))

    def reconstruct(team: Team, job: Job) -> dict[str, float]:
        meter = ClipMeter(psnr_only=True)
        with claim_video(outputs, job, args) as output, InputVideo(job, args) as reader:
            info = reader.info
            sound = job.source if info.has_audio else None
            with (
                VideoWriter(
                    output, info.fps, reader.timestamps, info.pixel_aspect, sound, args.lossless
                ) as writer,
                round_trip(team, job, reader) as pairs,
            ):
                for original, result in pairs:
                    writer.write(torch.cat([original, result], dim=-1) if args.side_by_side else result)
                    meter.update(original, result)
        return meter.result()

    def report(outcomes: Outcomes[dict[str, float]]) -> None:
        for job, scores in outcomes.done.items():
            print(f"Wrote {outputs[job]}: PSNR {scores['psnr']:.2f} dB")
        if len(outcomes.done) > 1:
            print(f"Mean PSNR of {len(outcomes.done)}: {mean_scores(outcomes.done.values())['psnr']:.2f} dB")
        outcomes.check(args.max_failure_share)

    run_jobs(context, context.load_model(), list(outputs), reconstruct, report)

"""`--task evaluate`: how well the model reconstructs a set of videos, as a table and as JSON."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sgm.errors import UserError
from sgm.io.files import is_folder
from sgm.metrics import ClipMeter, LatentMeter, mean_scores
from sgm.metrics.perceptual import PerceptualDistance
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.commands.sampling.context import Context
from vae_modules.commands.sampling.frames import round_trip
from vae_modules.commands.sampling.jobs import Job, find_video_jobs
from vae_modules.commands.sampling.outputs import claim, output_path
from vae_modules.commands.sampling.reading import InputVideo
from vae_modules.commands.sampling.reports import write_report
from vae_modules.commands.sampling.sharing import Outcomes, run_jobs
from vae_modules.commands.sampling.team import Team

_REPORT_FORMAT = "halo-vae-evaluation"
_COLUMNS = {
    "psnr": ("PSNR", 2),
    "ssim": ("SSIM", 4),
    "perceptual": ("Perceptual", 4),
    "flicker": ("Flicker", 4),
}


@dataclass(frozen=True)
class _Clip:
    frames: int
    scores: dict[str, float]
    latents: LatentMeter


def run(context: Context) -> None:
    args = context.args
    jobs, output = context.world.once(lambda: _find_files(context))
    vae = context.load_model()
    perceptual = _load_perceptual(args)
    if perceptual is not None and vae.grid.rank == 0:
        perceptual.to(context.device)

    def measure(team: Team, job: Job) -> _Clip:
        meter, latents = ClipMeter(perceptual), LatentMeter()
        with InputVideo(job, args) as reader, round_trip(team, job, reader, latents.update) as pairs:
            for original, result in pairs:
                if not result.isfinite().all():
                    raise UserError(
                        f"The reconstruction of {job.source} holds non-finite values (NaN or infinity). "
                        "Check the weights; if float16 overflowed, use bfloat16 or float32."
                    )
                meter.update(original, result)
        return _Clip(meter.frames, meter.result(), latents)

    def report(outcomes: Outcomes[_Clip]) -> None:
        if outcomes.done:
            summary = _summarise(outcomes, context)
            print(_tables(summary))
            if output is not None:
                write_report(output, _REPORT_FORMAT, summary)
                print(f"Wrote {output}")
        outcomes.check(args.max_failure_share)

    run_jobs(context, vae, jobs, measure, report)


def _find_files(context: Context) -> tuple[list[Job], Path | None]:
    args = context.args
    jobs = find_video_jobs(args)
    if not args.output:
        return jobs, None
    output = output_path(args)
    if is_folder(output) or not output.suffix:
        output /= "evaluation.json"
    claim(context, output, [job.source for job in jobs])
    return jobs, output


def _load_perceptual(args: SampleArgs) -> PerceptualDistance | None:
    if args.perceptual == "none":
        return None
    try:
        return PerceptualDistance(args.perceptual, args.perceptual_weights)
    except UserError as error:
        other = "vgg" if args.perceptual == "resnet18" else "resnet18"
        raise UserError(
            f"{error}\nName the weights with --perceptual-weights, choose another backbone with "
            f"--perceptual {other}, or leave the distance out with --perceptual none."
        ) from error


def _summarise(outcomes: Outcomes[_Clip], context: Context) -> dict[str, Any]:
    latents = LatentMeter()
    for clip in outcomes.done.values():
        latents.merge(clip.latents)
    options = ("dtype", "ema", "size", "fps", "frames", "perceptual")
    return {
        "model": context.model_source,
        "options": {name: getattr(context.args, name) for name in options},
        "count": len(outcomes.done),
        "mean": mean_scores(clip.scores for clip in outcomes.done.values()),
        "latents": {"mean": latents.mean.tolist(), "std": latents.std.tolist()},
        "clips": [
            {"source": job.name, "frames": clip.frames, **clip.scores} for job, clip in outcomes.done.items()
        ],
        "failed": outcomes.failures,
    }


def _tables(summary: dict[str, Any]) -> str:
    columns = {key: form for key, form in _COLUMNS.items() if key in summary["mean"]}
    scores = [["Clip", "Frames", *(title for title, _ in columns.values())]]
    for clip in [
        *summary["clips"],
        {"source": f"Mean of {summary['count']}", "frames": "", **summary["mean"]},
    ]:
        cells = (f"{clip[key]:.{digits}f}" if key in clip else "-" for key, (_, digits) in columns.items())
        scores.append([clip["source"], str(clip["frames"]), *cells])
    latents = [["Latent channel", "Mean", "Deviation"]]
    for channel, (mean, std) in enumerate(zip(*summary["latents"].values(), strict=True)):
        latents.append([str(channel), f"{mean:.4f}", f"{std:.4f}"])
    return f"{_align(scores)}\n\n{_align(latents)}"


def _align(rows: list[list[str]]) -> str:
    first, *rest = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, rest)]) for name, *cells in rows)

"""Fine-tune Stable Diffusion's released decoder briefly at several settings, and score each against it.

python -m benchmarks.finetuning runs/finetuning --trials 1e-5:1 3e-5:0.5 --clips cup.mp4 Megamind.avi
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.footage import ROOT, central_square, training_clips
from benchmarks.released_weights import REPOSITORIES, fetch
from sgm.config import load_config
from sgm.data import read_video
from sgm.metrics.perceptual import PerceptualDistance
from sgm.metrics.reconstruction import ClipMeter, mean_scores
from sgm.metrics.scores import mean_intervals
from vae_modules import load_vae, train

SIDE = 128
# The recipe, cut down to what one core trains in a minute. Its adversarial loss would start later.
SMALL = [
    "data.params.num_frames=1",
    "data.params.size=[64,64]",
    f"data.params.short_sides=[{SIDE}]",
    "deepspeed.train_batch_size=2",
    "deepspeed.bf16.enabled=false",
    "deepspeed.train_micro_batch_size_per_gpu=2",
    "model.loss_config.params.adversarial_config=null",
    "args.checkpoint_activations=false",
    "args.num_workers=0",
    "args.warmup=0.1",
    "args.ema_decay=0",
    "args.eval_interval=0",
]


def two_frames(path: str) -> Tensor:
    """The central squares of the frames at 1 and 3 seconds, with the short side scaled to `SIDE`."""
    frames = torch.cat([read_video(path, size=SIDE, start=second, max_frames=1)[0] for second in (1, 3)], 1)
    return central_square(frames[None], SIDE)


def fine_tune(released: Path, run: Path, steps: int, rate: str, weight: str) -> None:
    settings = [
        f"args.load={released}",
        f"args.save={run}",
        f"args.train_data={training_clips()}",
        f"args.train_iters={steps}",
        f"deepspeed.optimizer.params.lr={float(rate)}",
        f"model.loss_config.params.perceptual_config.params.weight={float(weight)}",
    ]
    train(load_config([ROOT / "configs/recipes/finetune_decoder.yaml"], [*SMALL, *settings]))


@torch.no_grad()
def score(
    model: Path, clips: list[Tensor], latents: list[Tensor], lpips: PerceptualDistance
) -> list[dict[str, float]]:
    vae = load_vae(model)
    meters = [ClipMeter(lpips) for _ in clips]
    for meter, clip, latent in zip(meters, clips, latents, strict=True):
        meter.update(clip[0], vae.decode(latent)[0])
    return [{name: meter.result()[name] for name in ("psnr", "ssim", "perceptual")} for meter in meters]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("runs", type=Path, help="a folder for the runs; a finished run is only scored")
    parser.add_argument("--trials", nargs="+", required=True, help="each as RATE:PERCEPTUAL_WEIGHT")
    parser.add_argument("--clips", nargs="+", required=True, help="the videos to score")
    parser.add_argument("--steps", type=int, default=72)
    args = parser.parse_args()
    released = fetch("stable_diffusion")
    if released is None:
        raise SystemExit(f"{REPOSITORIES['stable_diffusion']} could not be downloaded.")

    lpips = PerceptualDistance()
    clips = [two_frames(path) for path in args.clips]
    encoder = load_vae(released).requires_grad_(False)
    latents = [encoder.encode(clip, sample=False) for clip in clips]  # the same for every trial
    before = score(released, clips, latents, lpips)
    print("released:", ", ".join(f"{name} {value:.4f}" for name, value in mean_scores(before).items()))
    for trial in args.trials:
        rate, weight = trial.split(":")
        run = args.runs / f"{rate}_{weight}_{args.steps}"
        start = time.process_time()
        fine_tune(released, run, args.steps, rate, weight)
        seconds = time.process_time() - start
        after = score(run, clips, latents, lpips)
        gains = [
            {name: new[name] - old[name] for name in old} for new, old in zip(after, before, strict=True)
        ]
        intervals = mean_intervals(gains)
        cells = [
            f"{name} {gain:+.4f}" + (f" ± {intervals[name]:.4f}" if intervals else "")
            for name, gain in mean_scores(gains).items()
        ]
        print(f"{trial}: {', '.join(cells)}; {seconds:.0f} s of CPU time", flush=True)


if __name__ == "__main__":
    main()

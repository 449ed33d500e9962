"""Fine-tune Stable Diffusion's VAE with each term of diffusable_latents.yaml alone, and with none.

python -m benchmarks.latent_terms runs/terms vtest.avi box.mp4
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.footage import ROOT, real_clip, training_clips
from benchmarks.released_weights import fetch
from sgm.config import load_config
from sgm.data import ReadOptions, list_videos, read_video
from sgm.inference.autoencoder import Autoencoder
from sgm.metrics import Comparison, evaluate_videos, mean_scores
from sgm.training.alignment import PatchFeatures
from vae_modules import load_vae, train

LOSS = "model.loss_config.params"
# Stronger than the recipe's, since the runs are short.
TERMS = {
    "alignment": ["weight=5", "params.cosine_margin=0", "params.similarity_margin=0"],
    "correlation": ["weight=0.3", "params.threshold=1"],
    "equivariance": ["weight=1", "params.factors=[2]"],
}
RUNS = ("control", *TERMS, "noise")
SIDE = 64
FRAMES = 3
# Only the layers next to the latent train, which makes a step much cheaper.
FROZEN = (
    "{match: [encoder.conv_in.*, encoder.down_blocks.*, decoder.up_*, decoder.conv_*out.*], frozen: true}"
)
FAST_PROJECTION = "{match: loss.*, lr: 0.01}"
SHORT_RUN = [
    "args.train_iters=60",
    "args.warmup=0.1",
    "args.ema_decay=0",
    "args.eval_iters=1",
    "args.num_workers=0",
    "args.checkpoint_activations=false",
    "args.log_interval=10",
    "data.params.num_frames=1",
    "data.params.image_share=0",
    f"data.params.size=[{SIDE},{SIDE}]",
    f"data.params.short_sides=[{SIDE},{2 * SIDE}]",
    "deepspeed.train_batch_size=1",
    "deepspeed.bf16.enabled=false",
    "deepspeed.zero_optimization.stage=0",
    "deepspeed.optimizer.params.lr=2e-4",
    f"{LOSS}.perceptual_config=null",
    f"{LOSS}.adversarial_config=null",
]


def train_with(term: str, run: Path, overrides: list[str]) -> None:
    """Every run sees the same pictures in the same order."""
    groups = [FROZEN, FAST_PROJECTION] if term == "alignment" else [FROZEN]
    settings = [
        f"args.load={fetch('stable_diffusion')}",
        f"args.train_data={training_clips()}",
        f"args.save={run}",
        f"args.param_groups=[{','.join(groups)}]",
        *SHORT_RUN,
        *(f"{LOSS}.terms.{name}=null" for name in TERMS if name != term),
        *(f"{LOSS}.terms.{term}.{setting}" for setting in TERMS.get(term, [])),
        *([] if term == "noise" else ["args.latent_noise=0"]),
        *overrides,
    ]
    began = time.process_time()
    train(load_config([ROOT / "configs/recipes/diffusable_latents.yaml"], settings))
    print(f"{term}: {time.process_time() - began:.0f} s of CPU time")


def likeness(latent: Tensor, features: Tensor) -> dict[str, float]:
    """How one frame's latent `[N, C]` resembles its features `[N, D]`."""
    rows, columns = torch.triu_indices(len(latent), len(latent), 1)
    units = (F.normalize(vectors, dim=1) for vectors in (latent, features))
    cosines = torch.stack([(each @ each.T)[rows, columns] for each in units])  # of all pairs of positions
    latent, features = (vectors - vectors.mean(0) for vectors in (latent, features))
    fitted = latent @ torch.linalg.lstsq(latent, features).solution
    return {
        "gap between the cosines": cosines.diff(dim=0).abs().mean().item(),
        "correlation of the cosines": cosines.corrcoef()[0, 1].item(),
        "variance that a linear fit explains": (fitted.square().sum() / features.square().sum()).item(),
    }


def against_dinov2(vae: Autoencoder, video: Tensor, dinov2: PatchFeatures) -> dict[str, float]:
    """The mean `likeness` over the frames of `[3, T, H, W]`."""
    images = video.transpose(0, 1)
    latents = vae.encode(images, sample=False)
    return mean_scores(map(likeness, latents.flatten(2).mT, dinov2(images, *latents.shape[2:])))


@torch.no_grad()
def score(folder: Path, runs: list[str], clips: list[str]) -> None:
    read = ReadOptions(size=(SIDE, SIDE), fps=1, max_frames=FRAMES)
    files = [file for clip in clips for file in list_videos(clip)]
    videos = [read_video(clip, size=(SIDE, SIDE), fps=1, max_frames=FRAMES)[0] for clip in clips]
    dinov2 = PatchFeatures()
    rows = {}
    for name in runs:
        vae = load_vae(folder / name)
        rows[name] = evaluate_videos(vae, files, read, latents=True)
        by_clip = [against_dinov2(vae, video, dinov2) for video in videos]
        for label, mean in mean_scores(by_clip).items():
            print(f"{name}, {label}: {mean:.3f}, by clip", *(f"{clip[label]:.3f}" for clip in by_clip))
    comparison = Comparison(rows)
    comparison.save(folder / "scores.json", plots=True)
    print(comparison.table())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.latent_terms", description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs; a finished one is only scored")
    parser.add_argument("others", nargs="*", help="more videos to score, beside carphone")
    args = parser.parse_args()
    for name in RUNS:
        train_with(name, args.folder / name, [])
    score(args.folder, list(RUNS), [real_clip("carphone_pristine"), *args.others])


if __name__ == "__main__":
    main()

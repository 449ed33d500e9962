"""Train configs/recipes/cpu_10min.yaml on two real clips, and score it on a third.

python -m benchmarks.quality runs/cpu_10min
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from benchmarks.footage import excerpt, psnr, real_clip, train, training_clips
from sgm.config import instantiate_from_config
from sgm.data import read_video
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder


def held_out(others: list[str]) -> dict[str, Tensor]:
    """Excerpts of footage that training never sees, by name."""
    return {Path(path).stem: excerpt(path) for path in (real_clip("carphone_pristine"), *others)}


def reconstruct(vae: VideoAutoencoder, x: Tensor) -> Tensor:
    return torch.cat(list(vae.reconstruct_stream([x])), dim=2).clamp(-1, 1)


def block_pca() -> Callable[[Tensor], Tensor]:
    """The best linear codec of the same latent size: 16 components of the training clips' 4x8x8 blocks."""

    def blocks(x: Tensor) -> Tensor:
        x = torch.cat([x[:, :, :1]] * 3 + [x], dim=2)  # frame 0 is a block of its own
        return x[0].unfold(1, 4, 4).unfold(2, 8, 8).unfold(3, 8, 8).permute(1, 2, 3, 0, 4, 5, 6).flatten(3)

    clips = (read_video(path, size=128)[0] for path in training_clips())
    samples = torch.cat([blocks(clip[None]).flatten(0, 2) for clip in clips])
    mean, basis = samples.mean(0), torch.linalg.eigh(samples.T.cov()).eigenvectors[:, -16:]

    def project(x: Tensor) -> Tensor:
        cells = ((blocks(x) - mean) @ basis @ basis.T + mean).unflatten(3, (3, 4, 8, 8))
        video = cells.permute(3, 0, 4, 1, 5, 2, 6).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        return video[None, :, 3:].clamp(-1, 1)

    return project


@torch.no_grad()
def score(run: Path, others: list[str]) -> None:
    trained = load_vae(run)
    torch.manual_seed(0)  # the recipe's seed
    codecs: dict[str, Callable[[Tensor], Tensor]] = {
        "step 0": partial(reconstruct, instantiate_from_config(trained.architecture)),
        "PCA": block_pca(),
        "trained": partial(reconstruct, trained),
    }

    videos = held_out(others)
    for name, x in videos.items():
        print(f"{name}:", ", ".join(f"{label} {psnr(x, codec(x)):.2f} dB" for label, codec in codecs.items()))

    x = videos["carphone_pristine"]
    rows = [torch.cat(video[0, :, ::4].unbind(1), dim=2) for video in (x, reconstruct(trained, x))]
    pixels = (torch.cat(rows, dim=1).permute(1, 2, 0) * 127.5 + 127.5).round().byte()
    Image.fromarray(pixels.numpy()).save(run / "carphone.png")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder; a finished run is only scored")
    parser.add_argument("others", nargs="*", help="more videos to score")
    args = parser.parse_args()
    train(args.run, ["cpu_10min"], ranks=2)
    score(args.run, args.others)


if __name__ == "__main__":
    main()

"""Train Stable Diffusion's released VAE as a video VAE on one core, and score it on moving clips.

python -m benchmarks.inflation runs/inflated carphone_pristine.mp4 vtest.avi box.mp4
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.footage import central_square, photographs, psnr, round_trip, train, training_clips
from benchmarks.released_weights import REPOSITORIES, fetch
from sgm.data import read_video
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.conversions.inflation import inflate

_PHOTOGRAPHS = ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
_FRAMES = 17
_SIDE = 128


def excerpts(path: str) -> dict[str, Tensor]:
    """Of the central square's consecutive excerpts, the one that moves most and the median one.

    Motion is the median of the squared changes from frame to frame, which ignores a cut.
    """
    square = central_square(read_video(path, size=_SIDE)[0][None], _SIDE)
    whole = [part for part in square.split(_FRAMES, dim=2) if part.shape[2] == _FRAMES]
    ranked = sorted(whole, key=lambda part: float(part.diff(dim=2).square().mean((0, 1, 3, 4)).median()))
    return {"most motion": ranked[-1], "median motion": ranked[len(ranked) // 2]}


def interpolated(vae: VideoAutoencoder, x: Tensor) -> Tensor:
    """Every fourth frame of one video as a still, and a linear blend of the pictures between."""
    stills = round_trip(vae, x[:, :, ::4].transpose(0, 2)).transpose(0, 2)
    return F.interpolate(stills, x.shape[2:], mode="trilinear", align_corners=True)


@torch.no_grad()
def score(run: Path, source: Path, clips: Sequence[str]) -> None:
    image = load_vae(source)
    trained = load_vae(run)
    codecs: dict[str, Callable[[Tensor], Tensor]] = {
        "step 0": partial(round_trip, inflate(image, 4)),
        "image VAE, interpolated": partial(interpolated, image),
        "trained, as stills, interpolated": partial(interpolated, trained),
        "trained": partial(round_trip, trained),
    }

    def show(name: str, values: Sequence[float]) -> None:
        scores = (f"{label} {value:.2f} dB" for label, value in zip(codecs, values, strict=True))
        print(f"{name}:", "; ".join(scores), flush=True)

    rows: dict[str, list[list[float]]] = {}
    for clip in clips:
        for kind, x in excerpts(clip).items():
            row = [psnr(x, codec(x)) for codec in codecs.values()]
            rows.setdefault(kind, []).append(row)
            show(f"{Path(clip).stem}, {kind}", row)
    for kind, table in rows.items():
        show(f"mean, {kind}", [mean(column) for column in zip(*table, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inflation", description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder; one that exists is only scored")
    parser.add_argument("clips", nargs="*", help="the videos to score")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="changes to the recipe")
    args = parser.parse_args()
    source = fetch("stable_diffusion") or parser.error(f"Cannot download {REPOSITORIES['stable_diffusion']}.")
    if not args.run.exists():
        data = [*training_clips(), *photographs(_PHOTOGRAPHS)]
        train(args.run, ["cpu_inflate"], f"args.load={source}", *args.set, data=data)
    score(args.run, source, args.clips)


if __name__ == "__main__":
    main()

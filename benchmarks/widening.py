"""Give Stable Diffusion's released VAE a decoder that upscales, or alpha, on one core, and score it.

python -m benchmarks.widening upscale runs/upscale carphone_pristine.mp4 vtest.avi box.mp4
python -m benchmarks.widening alpha runs/alpha carphone_pristine.mp4 vtest.avi box.mp4

`plain` is the control for `upscale`: the same training of the old decoder, whose picture is then enlarged.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.footage import central_square, psnr, round_trip, train, training_clips
from benchmarks.released_weights import REPOSITORIES, fetch
from sgm.data import read_video, write_video
from sgm.data.video.alpha import on_black_and_white
from sgm.data.video.zooming import shrink
from vae_modules import load_vae
from vae_modules.autoencoder import VideoAutoencoder

Scores = dict[str, float]

_ONE_CORE = [
    "args.num_workers=0",
    "args.checkpoint_activations=false",
    "args.eval_interval=0",
    "args.eval_iters=1",
    "args.save_interval=0",
    "args.ema_decay=0.95",
    "data.params.num_frames=1",
    "data.params.cache_bytes=2000000000",
    "data.params.shuffle_channels=true",
    "data.params.jitter=0.2",
    "deepspeed.train_batch_size=1",
    "deepspeed.bf16.enabled=false",
]
# The coarse levels hold most of the weights, and would take the optimizer longer than the pictures take.
_FINE_DECODER = (
    "args.param_groups=[{match: [decoder.conv_out.*], lr: 2.0e-3}, {match: [decoder.post_quant_conv.*, "
    "decoder.conv_in.*, decoder.mid_block.*, decoder.up_blocks.0.*, decoder.up_blocks.1.*], frozen: true}]"
)
_FINE_LEVELS = (
    "args.param_groups=[{match: [encoder.conv_in.*, decoder.conv_out.*], lr: 2.0e-3}, {match: ["
    "encoder.down_blocks.2.*, encoder.down_blocks.3.*, encoder.mid_block.*, decoder.mid_block.*, "
    "decoder.up_blocks.0.*, decoder.up_blocks.1.*], frozen: true}]"
)
_DECODER = [_FINE_DECODER, "args.train_iters=160"]
_SETTINGS = {
    "upscale": [*_DECODER, "data.params.size=256", "data.params.short_sides=[272]"],
    "plain": [
        *_DECODER,
        "data.params.size=128",
        "data.params.short_sides=[136]",
        "args.upscale=1",
        "args.decoder_only=true",
    ],
    "alpha": [_FINE_LEVELS, "data.params.size=96", "data.params.short_sides=[128]", "args.train_iters=120"],
}


def frames_of(path: str, side: int) -> Tensor:
    """Frames 10 and 40 at no more than `side` on the short side, cropped to the central square."""
    side = min(side, *read_video(path, max_frames=1)[0].shape[2:]) // 16 * 16
    return central_square(read_video(path, size=side, max_frames=41)[0][None, :, 10::30], side)


def with_matte(video: Tensor, seed: int) -> Tensor:
    """`[3, T, H, W]` under a drawn matte of soft, drifting islands. What is wholly hidden is black."""
    size = video.shape[1:]
    knots = [2 + length // step for length, step in zip(size, (4, 32, 32), strict=True)]
    field = torch.randn(1, *knots, generator=torch.Generator().manual_seed(seed))
    planes = F.interpolate(field, size[1:], mode="bicubic")
    alpha = (3 * F.interpolate(planes[None], size, mode="trilinear")[0] + 0.5).clamp(-1, 1)
    return torch.cat([video.where(alpha > -1, -1), alpha])


def matted_clips(folder: Path) -> list[str]:
    """Write the training clips with two mattes each. Return these and the opaque clips."""
    folder.mkdir(parents=True, exist_ok=True)
    clips = training_clips()
    for seed, clip in enumerate(2 * clips):
        if not (path := folder / f"{seed}.mkv").exists():
            video, fps = read_video(clip, size=128)
            write_video(path, with_matte(video[:, ::2], seed), fps, lossless=True)
    return [str(folder), *clips]


def widen(kind: str, run: Path, source: Path, overrides: Sequence[str]) -> None:
    is_alpha = kind == "alpha"
    clips = matted_clips(run.with_name("mattes")) if is_alpha else training_clips()
    settings = [f"args.load={source}", *_ONE_CORE, *_SETTINGS[kind], *overrides]
    train(run, ["alpha" if is_alpha else "upscale"], *settings, data=clips)


def score_enlarged(old: VideoAutoencoder, new: VideoAutoencoder, path: str) -> Scores:
    """Against the full-size frames. Both decoders get the same latent."""

    def enlarged(video: Tensor, mode: str) -> Tensor:
        return F.interpolate(video[0], scale_factor=2, mode=mode)[None].clamp(-1, 1)

    x = frames_of(path, 256)
    z = old.encode(shrink(x, 2), sample=False)
    before, after = (vae.decode(z).clamp(-1, 1) for vae in (old, new))
    return {
        "step 0": psnr(x, enlarged(before, "nearest")),
        "old decoder, bicubic": psnr(x, enlarged(before, "bicubic")),
        "trained": psnr(x, after if new.upscale > 1 else enlarged(after, "bicubic")),
    }


def score_alpha(old: VideoAutoencoder, new: VideoAutoencoder, path: str) -> Scores:
    """Step 0 is the old model's colours and an opaque alpha, as the tests show."""

    def opaque(video: Tensor) -> Tensor:
        return torch.cat([video[:, :3], torch.ones_like(video[:, :1])], dim=1)

    rgb = frames_of(path, 128)
    x = with_matte(rgb[0], seed=100)[None]
    before = opaque(round_trip(old, x[:, :3]))
    after = round_trip(new, x)
    solid = round_trip(new, opaque(rgb))
    return {
        "alpha at step 0": psnr(x[:, 3], before[:, 3]),
        "alpha": psnr(x[:, 3], after[:, 3]),
        "alpha if the encoder is not shown it": psnr(x[:, 3], round_trip(new, opaque(x))[:, 3]),
        "on black and white at step 0": psnr(on_black_and_white(x), on_black_and_white(before)),
        "on black and white": psnr(on_black_and_white(x), on_black_and_white(after)),
        "opaque colours at step 0": psnr(rgb, round_trip(old, rgb)),
        "opaque colours": psnr(rgb, solid[:, :3]),
        "opaque alpha": psnr(opaque(rgb)[:, 3], solid[:, 3]),
    }


@torch.no_grad()
def score(kind: str, run: Path, source: Path, clips: Sequence[str]) -> None:
    old, new = load_vae(source), load_vae(run)
    measure = score_alpha if kind == "alpha" else score_enlarged
    rows = {Path(clip).stem: measure(old, new, clip) for clip in clips}
    rows["mean"] = {label: mean(row[label] for row in rows.values()) for label in next(iter(rows.values()))}
    for name, row in rows.items():
        print(f"{name}:", "; ".join(f"{label} {value:.2f} dB" for label, value in row.items()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.widening", description=__doc__)
    parser.add_argument("kind", choices=list(_SETTINGS))
    parser.add_argument(
        "run", type=Path, help="the run's folder; one that exists is only scored, unless --set is given"
    )
    parser.add_argument("clips", nargs="+", help="the videos to score")
    parser.add_argument("--set", nargs="+", default=[], help="overrides for the training command")
    args = parser.parse_args()
    source = fetch("stable_diffusion") or parser.error(f"Cannot download {REPOSITORIES['stable_diffusion']}.")
    if args.set or not args.run.exists():
        widen(args.kind, args.run, source, args.set)
    score(args.kind, args.run, source, args.clips)


if __name__ == "__main__":
    main()

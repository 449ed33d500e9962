"""An autoregressive loop that shows its frames as they come, and rewinds.

python examples/live_session.py runs/demo clip.mp4 live.mp4

A random walk from the clip's first frame stands in for a world model, and a line of text for the screen.
The file gets the take that was kept.
"""

import argparse
import time

import torch

from sgm.data import read_video, write_video
from sgm.inference.sessions import Session
from sgm.parallel import start_distributed
from vae_modules import load_vae

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("input")
parser.add_argument("output")
parser.add_argument("--latents", type=int, default=4, help="in each of the three takes")
args = parser.parse_args()

torch.set_grad_enabled(False)
vae = load_vae(args.model, device=start_distributed())
clip, fps = read_video(args.input)


def predict(latent: torch.Tensor) -> torch.Tensor:
    return latent + 0.1 * latent.std() * torch.randn_like(latent)


def show(frames: torch.Tensor, since: float) -> None:
    print(f"{frames.shape[2]} frames after {1000 * (time.perf_counter() - since):.0f} ms")


def play(session: Session, latent: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
    """One take's frames, and its last latent."""
    take = []
    for _ in range(args.latents):
        start = time.perf_counter()
        latent = predict(latent)
        take.append(session.push(latent))
        show(take[-1], start)
    return take, latent


with vae.decode_session() as session:
    opening, latent = play(session, vae.encode(clip[None, :, :1], sample=False))
    bookmark = session.fork()
    play(session, latent)
print("Rewinding.")
ending, _ = play(bookmark, latent)
write_video(args.output, torch.cat([*opening, *ending, bookmark.close()], dim=2)[0], fps)

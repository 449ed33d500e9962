"""Optimise a latent against a pixel loss over a whole clip, within a memory budget.

python examples/optimise_latent.py runs/demo clip.mp4 closer.mp4 --memory 18GiB

The gradients are exact, and the device's memory does not grow with the clip's length. Any other loss of the
frames, such as a reward model's, goes in the same place.
"""

import argparse

import torch
import torch.nn.functional as F

from sgm.data import read_video, write_video
from sgm.parallel import start_distributed
from vae_modules import Plan, load_vae

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model")
parser.add_argument("input")
parser.add_argument("output")
parser.add_argument("--memory", default="18GiB", help="the decoder's budget, backward pass included")
parser.add_argument("--offload", help="a folder to spill to; on CUDA the default is host memory")
parser.add_argument("--steps", type=int, default=50)
args = parser.parse_args()

device = start_distributed()
dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
vae = load_vae(args.model, dtype, device, Plan(memory=args.memory, offload=args.offload))
vae.requires_grad_(False)

frames, fps = read_video(args.input)
target = frames[None].to(device)
_, _, length, height, width = target.shape
print(vae.describe_plan("decode", length, height, width, gradients=True))

latent = vae.encode(target, sample=False).float().requires_grad_()
optimizer = torch.optim.Adam([latent], lr=0.02)


def decoded() -> torch.Tensor:
    return vae.decode(latent)[:, :, :length, :height, :width].float()  # encode may have padded


for step in range(args.steps):
    optimizer.zero_grad()
    loss = F.mse_loss(decoded(), target)
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.6f}")

with torch.no_grad():
    write_video(args.output, decoded()[0], fps)

"""Split a network of your own into bands of rows.

torchrun --nproc_per_node 2 examples/own_network.py
"""

import torch
from torch import nn

from sgm.layers import DistriGroupNorm, PatchConv
from sgm.parallel import DePatchify, Grid, Patchify, start_distributed

device = start_distributed()
torch.manual_seed(0)  # the same weights and image on every rank
first = nn.Conv2d(3, 16, 3, padding=1)
norm = nn.GroupNorm(4, 16)
last = nn.Conv2d(16, 8, 3, stride=2)
whole = nn.Sequential(first, norm, nn.SiLU(), last).to(device, torch.float64)
image = torch.randn(1, 3, 45, 64, dtype=torch.float64).to(device)

# Wrap the layers that look beyond one pixel, and leave the rest as they are.
banded = nn.Sequential(
    Patchify(), PatchConv(first), DistriGroupNorm(norm), nn.SiLU(), PatchConv(last), DePatchify()
)

expected = whole(image)
output = banded(image)
(expected_gradient,) = torch.autograd.grad(expected.square().sum(), first.weight)
(share,) = torch.autograd.grad(output.square().sum(), first.weight)

ranks = Grid.along(1)
torch.testing.assert_close(output, expected)
torch.testing.assert_close(ranks.sum(share), expected_gradient)  # each rank holds a share of it
if ranks.rank == 0:
    print(f"{ranks.size} ranks equal one process, gradients included.")
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()

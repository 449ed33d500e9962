"""Small networks of a user's own."""

import torch
from torch import nn

from sgm.inference.sessions import Session
from sgm.layers import Network


class Stages(Network):
    """The given stages, in float64."""

    def __init__(self, *stages, in_channels=2):
        super().__init__()
        self.in_channels = in_channels
        self.out_channels = stages[-1].out_channels
        self.layers = nn.ModuleList(stages)
        self.double().eval()

    def stages(self):
        return list(self.layers)


def run_in_pieces(runner, network, x, frames):
    return torch.cat(list(Session(runner, network, {}).stream(x.split(frames, dim=2))), dim=2)

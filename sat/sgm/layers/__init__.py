"""Layers that compute their piece of the whole video's result: `forward(x, region)`."""

from sgm.layers.blocks import Head, ResidualBlock
from sgm.layers.conv import Conv
from sgm.layers.network import Chain, Network, Series, Stage
from sgm.layers.norm import GroupNorm, RMSNorm
from sgm.layers.wrappers import DistriGroupNorm, PatchConv, SafeConv3d

__all__ = [
    "Chain",
    "Conv",
    "DistriGroupNorm",
    "GroupNorm",
    "Head",
    "Network",
    "PatchConv",
    "RMSNorm",
    "ResidualBlock",
    "SafeConv3d",
    "Series",
    "Stage",
]

"""A user's network is exact, or it is refused."""

import runpy
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sgm.errors import UserError
from sgm.inference.runner import Runner
from sgm.layers import Conv, GroupNorm, Head, Network, Series, Stage
from sgm.layers.conv import Delay
from sgm.layers.norm import group_affine
from sgm.layers.patches import ToPatches
from sgm.parallel.windows import CLIP, FRAME, NormWindow
from sgm.testing import check_network
from tests.helpers.models import assert_same, noise
from tests.helpers.paths import ROOT
from tests.helpers.ranks import launch
from vae_modules import Plan

EXAMPLES = ROOT / "examples"


class Own(Network):
    def __init__(self, *stages, **attributes):
        super().__init__()
        self.in_channels, self.out_channels = 2, 4
        self.layers = nn.ModuleList([Conv(2, 4, 3), *stages])
        vars(self).update(attributes)
        self.double()

    def stages(self):
        return list(self.layers)


class Stock(Stage):
    """Calls one of PyTorch's layers on its piece."""

    out_channels, scratch = 4, 2

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, region):
        return self.layer(x)


class HiddenWindow(Stock):
    def forward(self, x, region):
        scale, shift = group_affine(x, region, self.layer, CLIP)
        return x * scale + shift


class Hungry(Stock):
    def forward(self, x, region):
        return self.layer(x.movedim(1, -1).tile(8).exp()).movedim(-1, 1)


def normed(window):
    return Head(GroupNorm(2, 4, window=window), Conv(4, 4, 1))


def in_time():
    return Stock(nn.Conv3d(4, 4, (3, 1, 1), padding=(1, 0, 0)))


def in_space():
    return Stock(nn.Conv3d(4, 4, (1, 3, 3), padding=(0, 1, 1)))


@pytest.mark.parametrize(
    ("windows", "expected"), [((), FRAME), ((2, 0, 3), NormWindow(6)), ((2, None), CLIP)]
)
def test_the_window_is_derived_from_the_norms(windows, expected):
    network, x = Own(*(normed(NormWindow(length)) for length in windows)), noise(1, 2, 14, 2, 2)
    assert network.window == expected
    whole = Runner()(network, x)
    with torch.no_grad():
        assert_same(Runner()(network, x), whole)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda: Own(normed(NormWindow(2)), window=FRAME), "`window` cuts through"),
        (lambda: Own(HiddenWindow(nn.GroupNorm(2, 4))), "inside a norm's window"),
        (lambda: Own(in_time()), "Stock gives another result when the video is cut into chunks"),
        (lambda: Own(Stock(nn.GroupNorm(2, 4))), "cut into chunks"),
        (lambda: Own(nn.SiLU()), "SiLU, which is no `Stage`"),
        (lambda: Own(out_channels=None), "no `out_channels`"),
        (lambda: Own(Conv(4, 4, 3, causal=False), ToPatches(4, 2, 1)), "follows a layer that looks ahead"),
        (
            lambda: Own(Series(Conv(4, 4, 3, causal=False), shortcut=Conv(4, 4, 1))),
            "differs in `zoom` or `lag`",
        ),
    ],
)
@torch.no_grad()
def test_a_network_that_chunks_would_change_is_refused(network, message):
    with pytest.raises(UserError, match=message):
        Runner()(network(), noise(1, 2, 9, 2, 2))


@torch.no_grad()
def test_pytorchs_own_layers_run_along_the_axes_that_are_not_cut():
    x = noise(1, 2, 9, 3, 3)
    for network in (Own(in_space()), Own(in_time(), window=CLIP)):
        first, stock = network.layers
        expected = stock.layer(F.conv3d(F.pad(x, (1, 1, 1, 1, 2, 0)), first.weight, first.bias))
        state = torch.get_rng_state()
        assert_same(Runner()(network, x), expected)
        assert torch.equal(torch.get_rng_state(), state)


@torch.no_grad()
def refusals_on_two_ranks():
    torch.manual_seed(0)
    x = noise(1, 2, 2, 4, 4)
    Runner(Plan(time=2))(Own(in_space()), x)
    for network, plan in ((Own(in_space()), Plan(height=2)), (Own(in_time(), window=CLIP), Plan(time=2))):
        with pytest.raises(UserError, match="cut into ranks"):
            Runner(plan)(network, x)


def test_every_rank_refuses_a_split_that_would_change_the_result():
    launch(refusals_on_two_ranks, 2)


def test_a_network_that_looks_ahead_round_a_shortcut_passes_the_check():
    ahead = [
        Conv(4, 4, size, causal=False, border=border) for size, border in ((5, "reflect"), (3, "replicate"))
    ]
    network = Own(Series(*ahead, shortcut=Delay(4, 3)), normed(FRAME))
    assert network.lag_latents == 3
    check_network(network, (7, 3, 4))


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (in_time, "in chunks: the output is"),
        (in_space, "split in height and width: the output is"),
        (lambda: Stock(nn.Conv3d(4, 5, 1)), r"`out_channels` and each `zoom`"),
        (lambda: Hungry(nn.Linear(32, 4)), r"Hungry needs \S+ times its output, but its `scratch` is 2"),
    ],
)
def test_the_check_names_what_fails(stage, message):
    with pytest.raises(AssertionError, match=message):
        check_network(Own(stage()))


@pytest.mark.usefixtures("families")
def test_the_example_family_passes(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", [""])
    runpy.run_path(str(EXAMPLES / "outside_family.py"), run_name="__main__")
    assert "Both networks are exact" in capsys.readouterr().out

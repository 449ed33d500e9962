"""Every network records its constructor's arguments, for checkpoints and export."""

import copy
from dataclasses import dataclass

import pytest

from sgm.layers import Conv, Network
from vae_modules.ltx import LTXEncoder
from vae_modules.wan import WanEncoder


class Base(Network):
    def __init__(self, width, kernel=3, **options):
        super().__init__()
        self.conv = Conv(3, width, kernel, **options)


class Inheriting(Base):
    pass


class Calling(Base):
    def __init__(self, half=2):
        super().__init__(2 * half)


class Stating(Base):
    def __init__(self, half=2):
        self.params = {"half": half, "note": "mine"}
        super().__init__(2 * half)


class Mixin:
    def __init__(self, depth=1):
        super().__init__(4)


class Mixed(Mixin, Base):
    pass


@dataclass(eq=False)
class Declared(Base):
    half: int
    kernel: int = 1

    def __post_init__(self):
        super().__init__(2 * self.half, self.kernel)


class Consuming(Base):
    def __init__(self, widths):
        super().__init__(widths.pop())


class Computing(Base):
    @property
    def params(self):
        return {"width": self.conv.out_channels}


@pytest.mark.parametrize(
    ("network", "params"),
    [
        (Base(4, bias=False), {"width": 4, "kernel": 3, "bias": False}),
        (Inheriting(width=4), {"width": 4, "kernel": 3}),
        (Calling(), {"half": 2}),
        (Stating(), {"half": 2, "note": "mine"}),
        (Mixed(2), {"depth": 2}),
        (Declared(2), {"half": 2, "kernel": 1}),
        (Consuming([2, 4]), {"widths": [2, 4]}),
        (Computing(4), {"width": 4}),
    ],
)
def test_params_are_the_arguments_with_their_defaults(network, params):
    assert network.params == copy.deepcopy(network).params == params


def test_a_subclass_of_our_network_has_the_params_that_its_adapter_reads():
    class Narrow(WanEncoder):
        def __init__(self, width):
            super().__init__(base_dim=width)

    assert Narrow(2).params == WanEncoder(base_dim=2).params
    assert Narrow(2).params["z_dim"] == 16


def test_a_base_of_ours_without_a_constructor_leaves_the_params():
    assert LTXEncoder(widths=[4], depths=[1], steps=[]).params["widths"] == [4]

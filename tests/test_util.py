from pathlib import Path

import pytest
import torch
from torch import nn

import vae_modules.utils
from sgm import util


def test_both_modules_export_the_same_objects():
    for name in util.__all__:
        assert getattr(vae_modules.utils, name) is getattr(util, name)


def test_exists_and_default():
    assert (util.exists(0), util.exists(None)) == (True, False)
    assert (util.default(0, 1), util.default(None, 1), util.default(None, lambda: 2)) == (0, 1, 2)
    assert util.default(None, nn.ReLU) is nn.ReLU


def test_powers_of_two():
    assert [n for n in range(-4, 20) if util.is_power_of_two(n)] == [1, 2, 4, 8, 16]


def test_tensor_helpers():
    x = torch.arange(12.0).view(2, 2, 3)
    assert util.mean_flat(x).tolist() == [2.5, 8.5]
    assert util.mean_flat(torch.tensor([1.0, 3.0])).tolist() == [1, 3]
    assert util.expand_dims_like(torch.zeros(2), x).shape == (2, 1, 1)
    with pytest.raises(ValueError, match="3 axes"):
        util.expand_dims_like(x, torch.zeros(2))


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((2, 1, 4, 4), "isimage"),
        ((2, 3, 4, 4), "isimage"),
        ((2, 4, 4, 4), "ismap"),
        ((4, 4), "isheatmap"),
        ((2, 5, 3, 4, 4), "isneighbors"),
        ((2, 2, 4, 4), None),
        ((2, 3, 5, 4, 4), None),
    ],
)
def test_kinds_of_tensor(shape, kind):
    for name in ("isimage", "ismap", "isheatmap", "isneighbors"):
        assert getattr(util, name)(torch.zeros(shape)) is (name == kind)
        assert getattr(util, name)(torch.zeros(shape).numpy()) is False


def test_module_helpers(capsys):
    layer = util.partialclass(nn.Linear, 1000, bias=False)(20)
    assert isinstance(layer, nn.Linear)
    assert util.count_params(layer, verbose=True) == 20_000
    assert "0.02 M" in capsys.readouterr().out
    layer.eval().train = util.disabled_train
    assert not nn.Sequential(layer).train()[0].training


def test_autocast():
    x = torch.ones(2, 2, device="cuda" if torch.cuda.is_available() else "cpu")
    assert util.autocast(torch.mm)(x, x).element_size() == 2
    assert util.autocast(torch.mm, enabled=False)(x, x).dtype == torch.float32


def test_paths():
    assert util.make_path_absolute("a/b.pt") == str(Path.cwd() / "a/b.pt")
    assert util.make_path_absolute("s3://bucket/b.pt") == "s3://bucket/b.pt"


@pytest.mark.parametrize("text", ["a cat", "", "()", "(a cat)", "('a')", "(print('x'), 1)", "({[]}, 1)"])
def test_only_a_literal_tuple_is_unpacked(text, capsys):
    assert util.get_string_from_tuple("('a cat', 1)") == "a cat"
    assert util.get_string_from_tuple(text) == text
    assert not capsys.readouterr().out


def test_captions_are_drawn_and_wrapped():
    blank, short, long, listed = images = util.log_txt_as_img((64, 48), ["", "cat", "猫 cat " * 9, ["cat"]])
    assert images.shape == (4, 3, 48, 64)
    assert (blank == 1).all() and images.min() >= -1
    assert short[:, :16].min() < 0 and (short[:, 16:] == 1).all()
    assert long[:, 16:].min() < 0
    assert torch.equal(listed, short)

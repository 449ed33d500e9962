import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from sgm.data.synthetic import draw_clip
from sgm.errors import UserError
from sgm.io.digests import file_digest
from sgm.metrics import perceptual
from sgm.metrics.perceptual import PerceptualDistance

# Of weights/v0.1/vgg.pth in the lpips package.
AUTHORS_HEADS_SHA256 = "a78928a0af1e5f0fcb1f3b9e8f8c3a2a5a3de244d830ad5c1feddc79b8432868"


def vgg16_features():
    """Configuration D of the VGG paper, laid out as torchvision's `features`."""
    layers, channels = [], 3
    for width in (64, 64, 0, 128, 128, 0, 256, 256, 256, 0, 512, 512, 512, 0, 512, 512, 512, 0):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()] if width else [nn.MaxPool2d(2, 2)]
        channels = width or channels
    return nn.Sequential(*layers)


def test_vgg_alone_gives_torchmetrics_lpips_in_value_and_gradient(vgg_folder, tmp_path, monkeypatch):
    from torchmetrics.functional.image import lpips

    shutil.copy(vgg_folder / "model.safetensors", tmp_path)
    trunk = nn.ModuleDict({"features": vgg16_features()})
    trunk.load_state_dict(load_file(tmp_path / "model.safetensors"))
    # It takes only that layer list from torchvision, which this project does without.
    monkeypatch.setattr(lpips, "_get_tv_model_features", lambda *_: trunk["features"])
    # It also guards a division otherwise than LPIPS's authors do.
    monkeypatch.setattr(lpips, "_normalize_tensor", lambda x: x / (x.norm(dim=1, keepdim=True) + 1e-10))
    theirs = lpips._LPIPS(net="vgg").double()
    ours = PerceptualDistance("vgg", tmp_path).double()

    a, b = (torch.rand(2, 2, 3, 24, 35, dtype=torch.float64) * 2 - 1).unbind()
    b.requires_grad_()
    value, expected = ours(a, b), theirs(a, b).flatten()
    torch.testing.assert_close(value, expected, rtol=1e-10, atol=0)
    gradients = (torch.autograd.grad(each.sum(), b)[0] for each in (value, expected))
    torch.testing.assert_close(*gradients, rtol=1e-8, atol=1e-14)


def test_the_default_downloads_only_vgg_and_has_the_authors_heads(vgg_folder, monkeypatch):
    assert file_digest(perceptual._published_heads()) == AUTHORS_HEADS_SHA256
    hub = {("timm/vgg16.tv_in1k", "model.safetensors"): vgg_folder / "model.safetensors"}
    monkeypatch.setattr(perceptual, "hf_hub_download", lambda *file: hub[file])
    monkeypatch.delitem(sys.modules, "torchmetrics", raising=False)
    published = PerceptualDistance().channel_weights
    assert "torchmetrics" not in sys.modules
    assert not torch.equal(PerceptualDistance("vgg", vgg_folder).channel_weights, published)  # it has its own


@pytest.fixture(scope="module")
def resnet():
    return PerceptualDistance("resnet18")


def test_the_real_resnet_ranks_distortions(resnet):
    images = draw_clip(0, frames=2).transpose(0, 1)
    blurred = [
        F.interpolate(F.avg_pool2d(images, side), scale_factor=side, mode="bilinear") for side in (2, 8)
    ]
    same, slight, strong = (resnet.train()(images, other) for other in (images, *blurred))
    assert (same == 0).all() and (same < slight).all() and (slight < strong).all()
    assert not any(module.training for module in resnet.modules())


@pytest.mark.full
def test_the_real_resnet_sees_a_cat(resnet):
    """A wrong stride or shortcut would still load, but would not classify."""
    from skimage.data import chelsea

    image = F.interpolate(torch.tensor(chelsea()).permute(2, 0, 1)[None] / 127.5 - 1, (224, 336), mode="area")
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    features = resnet.network((image - resnet.shift) / resnet.scale)[-1].mean((2, 3))
    assert F.linear(features, weights["fc.weight"], weights["fc.bias"]).argmax() in range(281, 286)


def test_missing_weights_are_an_error_never_random_features(vgg_folder, resnet_folder, tmp_path, monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(perceptual, "hf_hub_download", offline)
    with pytest.raises(UserError, match=r"timm/vgg16\.tv_in1k .* could not be downloaded"):
        PerceptualDistance()
    with pytest.raises(UserError, match=r"lacks model\.safetensors"):
        PerceptualDistance("vgg", tmp_path)
    with pytest.raises(UserError, match=r"has no features\.0\.weight"):
        PerceptualDistance("vgg", resnet_folder)
    (tmp_path / "model.safetensors").write_bytes((vgg_folder / "model.safetensors").read_bytes()[:9000])
    with pytest.raises(UserError, match="damaged"):
        PerceptualDistance("vgg", tmp_path)
    with pytest.raises(UserError, match="Choose vgg or resnet18"):
        PerceptualDistance("alex")

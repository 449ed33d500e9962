"""Fixtures that several folders of tests use."""

import copy
import shutil

import pytest
import torch

from sgm.inference.other_tools import MUSUBI_ARCHITECTURES
from tests.helpers.paths import VIDEOS
from vae_modules.weights import registry


@pytest.fixture
def families():
    architectures = dict(MUSUBI_ARCHITECTURES)
    before = list(registry.FAMILIES)
    yield
    registry.FAMILIES[:] = before
    for name in MUSUBI_ARCHITECTURES.keys() - architectures.keys():
        del MUSUBI_ARCHITECTURES[name]


@pytest.fixture
def write(tmp_path):
    """Write a config file and return its path."""

    def write(text, name="config.yaml"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.fixture(scope="session")
def reference():
    from tests.helpers.reference import tiny_diffusers_model  # slow

    return tiny_diffusers_model("cogvideox", scaling_factor=0.7).requires_grad_(False)


@pytest.fixture(scope="session")
def model(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    reference.save_pretrained(folder)
    return folder


@pytest.fixture
def changed_model(reference, tmp_path):
    """Saves the model with one weight of its "encoder" or "decoder" moved."""

    def save(part, by=1e-6):
        changed = copy.deepcopy(reference)
        with torch.no_grad():
            getattr(changed, part).conv_out.conv.bias[0] += by
        changed.save_pretrained(tmp_path / part)
        return tmp_path / part

    return save


@pytest.fixture
def clips(tmp_path):
    """Three good clips, two of one name, and one that fails after some frames have been read."""
    from tests.helpers.sampling import make_clip  # `make gpu-check` runs without PyAV

    folder = tmp_path / "clips"
    make_clip(folder / "a" / "x.mp4", frames=17, seed=1)
    make_clip(folder / "b" / "x.mp4", frames=6, seed=2)
    make_clip(folder / "b" / "x.mov", frames=1, seed=3)
    shutil.copy(VIDEOS / "cut_short.mp4", folder)
    return folder


@pytest.fixture(scope="session")
def training_clips(tmp_path_factory):
    from sgm.data.synthetic import write_clips

    folder = tmp_path_factory.mktemp("clips")
    write_clips(folder, count=3, frames=30, size=32)
    return folder


@pytest.fixture(scope="session")
def data(training_clips):
    """The override that trains on them."""
    return f"args.train_data=[{training_clips}]"


@pytest.fixture(scope="session")
def vgg_folder(tmp_path_factory):
    from tests.helpers.training import write_random_backbone

    return write_random_backbone(tmp_path_factory.mktemp("vgg"), "vgg")


@pytest.fixture(scope="session")
def resnet_folder(tmp_path_factory):
    from tests.helpers.training import write_random_backbone

    return write_random_backbone(tmp_path_factory.mktemp("resnet"), "resnet18")


@pytest.fixture(scope="session")
def dinov2_folder(tmp_path_factory):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    folder = tmp_path_factory.mktemp("dinov2")
    Dinov2Model(Dinov2Config(**sizes, hidden_dropout_prob=0.5)).save_pretrained(folder)
    return folder

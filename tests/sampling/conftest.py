import copy
import shutil

import pytest
import torch

from tests.reference import tiny_diffusers_model
from tests.sampling.helpers import VIDEOS, make_clip


@pytest.fixture(scope="session")
def reference():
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
    folder = tmp_path / "clips"
    make_clip(folder / "a" / "x.mp4", frames=17, seed=1)
    make_clip(folder / "b" / "x.mp4", frames=6, seed=2)
    make_clip(folder / "b" / "x.mov", frames=1, seed=3)
    shutil.copy(VIDEOS / "cut_short.mp4", folder)
    return folder

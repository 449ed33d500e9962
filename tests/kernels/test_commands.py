"""Both commands on the Triton kernels, against the plain backend."""

import pytest
import torch

from sgm.kernels.triton import operators
from tests.helpers.devices import DEVICE
from tests.helpers.reference import shallow_diffusers_model
from tests.helpers.sampling import CLEAN, assert_shows, frames_of, run
from tests.helpers.training import ENCODER, everything_saved, train

pytestmark = [pytest.mark.triton, pytest.mark.full]


@pytest.fixture
def launched(monkeypatch):
    names, launch = set(), operators.launch
    monkeypatch.setattr(
        operators, "launch", lambda name, *args, **kwargs: names.add(name) or launch(name, *args, **kwargs)
    )
    return names


def test_a_real_clip_is_reconstructed(tmp_path, launched):
    shallow_diffusers_model("wan21", 4).save_pretrained(tmp_path / "model")
    flags = {
        "load": tmp_path / "model",
        "input": CLEAN,
        "lossless": True,
        "device": DEVICE.type,
        "dtype": "float64",
    }
    for kernels in ("plain", "triton"):
        assert not launched
        run(f"plan.kernels={kernels}", output=tmp_path / f"{kernels}.mkv", **flags)
    assert launched == {"prepare", "finish"}
    assert_shows(tmp_path / "triton.mkv", frames_of(tmp_path / "plain.mkv"))


def test_training_takes_the_same_steps(tmp_path, launched):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for kernels in ("plain", "triton"):
            train(tmp_path / kernels, f"plan.kernels={kernels}", "args.train_iters=2", f"{ENCODER}.ch=4")
    assert {"prepare", "finish", "norm_backward", "merge_moments"} < launched
    ours, plain = (everything_saved(tmp_path / kernels) for kernels in ("triton", "plain"))
    # Adam's first moments are sums of the gradients. Its steps would magnify those that are only rounding.
    moments = [
        torch.cat([x.flatten() for name, x in saved.items() if name.endswith("/exp_avg")])
        for saved in (ours, plain)
    ]
    assert (moments[0] - moments[1]).norm() <= 1e-3 * moments[1].norm()

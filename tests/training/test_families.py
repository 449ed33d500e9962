"""Fine-tuning the newer families."""

import diffusers
import pytest
import torch

from tests.helpers.marks import full
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.training import GAN, SMALL_DATA, train
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae


@pytest.mark.parametrize("family", ["ltx095", *full("qwen", "flux2", "hunyuan", "ltx2")])
def test_a_fine_tuned_model_goes_back_to_diffusers(family, tmp_path, data):
    source = tiny_diffusers_model(family)
    source.save_pretrained(tmp_path / "source")
    train(
        tmp_path / "run",
        data,
        *GAN,
        f"args.load={tmp_path / 'source'}",
        "args.train_iters=2",
        shrink=SMALL_DATA,
    )
    tuned = load_vae(tmp_path / "run")
    assert not torch.equal(tuned.last_layer, load_vae(source).last_layer)
    tuned.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(source)
    assert_same_result(tuned, exported)
    z = torch.randn(1, 4, 1, 2, 2)
    torch.testing.assert_close(load_vae(exported).latent_scale.apply(z), tuned.latent_scale.apply(z))

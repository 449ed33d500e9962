"""Each family at its published configuration, with random weights."""

import pytest

from benchmarks.setting import PUBLISHED
from tests.helpers.reference import random_diffusers_model
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae

STABLE_DIFFUSION = PUBLISHED["stable_diffusion"][1]
FLUX = {**STABLE_DIFFUSION, "latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False}


@pytest.mark.full
@pytest.mark.parametrize(
    ("class_name", "config", "frames"),
    [
        pytest.param("AutoencoderKLCogVideoX", {}, (1, 17), id="cogvideox"),
        pytest.param("AutoencoderKLWan", {}, (1, 9), id="wan21"),
        pytest.param(*PUBLISHED["wan2_2"], (1, 9), id="wan22"),
        pytest.param("AutoencoderKL", STABLE_DIFFUSION, (1,), id="sd-and-sdxl"),
        pytest.param("AutoencoderKL", FLUX, (1,), id="flux"),
        pytest.param("AutoencoderKLQwenImage", {"input_channels": 4}, (1, 5), id="qwen_image_rgba"),
        pytest.param(*PUBLISHED["qwen_image2_1"], (1,), id="qwen_image2_1"),
        *(
            pytest.param(*PUBLISHED[name], (1, 5), id=name)
            for name in ("qwen_image", "flux2", "hunyuan_video", "hunyuan_video1_5")
        ),
        *(
            pytest.param(*PUBLISHED[name], (9,), id=name)
            for name in ("ltx090", "ltx_video", "ltx2", "ltx2_3")
        ),
    ],
)
def test_a_full_size_model_equals_diffusers(class_name, config, frames):
    reference = random_diffusers_model(class_name, **config)
    vae = load_vae(reference)
    for count in frames:
        assert_same_result(vae, reference, frames=count, size=max(32, 2 * vae.space_factor))

import pickle

import numpy as np
import pytest
import torch
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from sgm.metrics import ClipMeter, LatentMeter, flicker, mean_scores, psnr, ssim


def noisy_pair(frames=5, height=24, width=31):
    generator = torch.Generator().manual_seed(0)
    coarse = torch.rand(3, frames, 4, 4, generator=generator) * 1.6 - 0.8
    original = torch.nn.functional.interpolate(coarse, (height, width), mode="bilinear")
    return original, (original + 0.1 * torch.randn(original.shape, generator=generator)).clamp(-1, 1)


def unit(video):
    return (video.double().numpy() + 1) / 2


def test_psnr_equals_scikit_image():
    a, b = noisy_pair()
    assert psnr(a, b) == pytest.approx(peak_signal_noise_ratio(unit(a), unit(b), data_range=1), abs=1e-4)


def test_ssim_equals_scikit_image():
    a, b = noisy_pair()
    options = {"data_range": 1, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    expected = np.mean([structural_similarity(unit(a)[:, t], unit(b)[:, t], **options) for t in range(5)])
    assert ssim(a, b) == pytest.approx(expected, abs=1e-6)


def test_equal_videos_score_best_even_when_smaller_than_the_window():
    a, _ = noisy_pair(height=3, width=8)
    assert (psnr(a, a), ssim(a, a), flicker(a, a)) == pytest.approx((100, 1, 0))


def test_flicker_sees_a_blinking_error_and_not_a_steady_one():
    a, _ = noisy_pair()
    blink = torch.tensor([0.1, -0.1, 0.1, -0.1, 0.1]).view(1, 5, 1, 1)
    assert psnr(a, a + blink) == pytest.approx(psnr(a, a + 0.1))
    assert flicker(a, a + blink) == pytest.approx(0.1)
    assert flicker(a, a + 0.1) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("cuts", [[5], [1, 3, 1]])
def test_a_clip_in_chunks_scores_as_it_does_whole(cuts):
    a, b = noisy_pair()
    meter = ClipMeter(perceptual=lambda x, y: (x - y).abs().mean((1, 2, 3)))
    for chunks in zip(a.split(cuts, 1), b.split(cuts, 1), strict=True):
        meter.update(*chunks)
    expected = {"psnr": psnr(a, b), "ssim": ssim(a, b), "flicker": flicker(a, b)}
    assert meter.result() == pytest.approx({**expected, "perceptual": (a - b).abs().mean().item()})


def test_a_meter_reads_no_value_before_its_result():
    meter = ClipMeter(perceptual=lambda x, y: (x - y).abs().mean((1, 2, 3)))
    meter.update(*(video.to("meta") for video in noisy_pair()))  # a meta tensor has no value to read
    assert meter.frames == 5


def test_an_image_has_no_flicker_and_does_not_dilute_that_of_clips():
    meter = ClipMeter()
    meter.update(*noisy_pair(frames=1))
    assert meter.result().keys() == {"psnr", "ssim"}
    assert mean_scores([{"psnr": 20}, {"psnr": 30, "flicker": 0.5}]) == {"psnr": 25, "flicker": 0.5}


def test_latent_statistics_merge_across_ranks_without_losing_precision():
    latents = 1e6 + torch.randn(2, 4, 7, 3, 3, dtype=torch.float64)
    total, other = LatentMeter(), LatentMeter()
    total.merge(LatentMeter())
    total.update(latents[:, :, :1])
    other.update(latents[:, :, 1:])
    total.merge(pickle.loads(pickle.dumps(other)))
    np.testing.assert_allclose(total.mean, latents.numpy().mean((0, 2, 3, 4)), rtol=1e-12)
    np.testing.assert_allclose(total.std, latents.numpy().std((0, 2, 3, 4)), rtol=1e-8)

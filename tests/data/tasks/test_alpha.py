"""The tasks with a model of four channels. Pillow and FFmpeg read what they write."""

import av
import numpy as np
import pytest
from PIL import Image
from skimage.metrics import peak_signal_noise_ratio

from sgm.data import decode_latents, encode_videos, generate_video
from sgm.errors import UserError
from sgm.metrics import (
    ComparisonJob,
    ReconstructJob,
    evaluate_reconstructions,
    evaluate_videos,
    reconstruct_videos,
)
from tests.helpers.media import as_frames, encode, levels
from tests.helpers.models import random_model
from tests.helpers.sampling import files_in

RGBA = np.random.default_rng(0).integers(0, 256, (5, 16, 24, 4), np.uint8)


def compact(channels):
    params = {"ch": 8, "num_res_blocks": 1, "z_channels": 4, "image_channels": channels, "patch_size": [4, 8]}
    return random_model("vae_modules.compact.Compact{}", params).requires_grad_(False)


@pytest.fixture(scope="module")
def vae():
    return compact(4)


@pytest.fixture
def clips(tmp_path):
    encode(tmp_path / "clips/a.mov", RGBA, "qtrle", "argb")
    Image.fromarray(RGBA[0]).save(tmp_path / "clips/logo.png")
    return tmp_path / "clips"


def reconstruction(vae, pixels):
    return vae.decode(vae.encode(as_frames(pixels)[None].double(), sample=False))[0].clamp(-1, 1)


def stored(path):
    with av.open(str(path)) as container:
        return np.stack([frame.to_ndarray(format="rgba") for frame in container.decode(video=0)])


@pytest.mark.parametrize("through_latents", [False, True])
def test_outputs_hold_the_models_alpha(vae, clips, tmp_path, through_latents):
    if through_latents:
        encode_videos(vae, clips, tmp_path / "latents")
        decode_latents(vae, tmp_path / "latents", tmp_path / "out", lossless=True)
    else:
        reconstruct_videos(vae, clips, tmp_path / "out", lossless=True)
    assert files_in(tmp_path / "out") == ["a.mov.mkv", "logo.png"]
    assert np.abs(stored(tmp_path / "out/a.mov.mkv") - levels(reconstruction(vae, RGBA))).max() < 0.51
    logo = np.asarray(Image.open(tmp_path / "out/logo.png"))
    assert np.abs(logo - levels(reconstruction(vae, RGBA[:1]))).max() < 0.51


def test_the_default_format_holds_alpha_and_is_not_replaced_unasked(vae, clips, tmp_path):
    reconstruct_videos(vae, clips / "a.mov", f"{tmp_path}/out/")
    assert np.abs(stored(tmp_path / "out/a.mov") - levels(reconstruction(vae, RGBA)))[..., 3].max() <= 1.5
    with pytest.raises(UserError, match="exists"):
        reconstruct_videos(vae, clips / "a.mov", f"{tmp_path}/out/")


def test_an_unfinished_job_keeps_what_it_wrote(vae, clips, tmp_path):
    with pytest.raises(KeyboardInterrupt), ReconstructJob(clips, tmp_path / "out").prepare() as job:
        job.run(vae)
        raise KeyboardInterrupt
    written = (tmp_path / "out/a.mov").stat().st_mtime_ns
    assert len(reconstruct_videos(vae, clips, tmp_path / "out").done) == 2
    assert (tmp_path / "out/a.mov").stat().st_mtime_ns == written


def test_a_named_format_without_alpha_is_refused(vae, clips, tmp_path):
    vae.set_scaling_factor(1.0)
    with pytest.raises(UserError, match="cannot hold alpha"):
        reconstruct_videos(vae, clips / "a.mov", tmp_path / "out.mp4")
    with pytest.raises(UserError, match="cannot hold alpha"):
        generate_video(vae, tmp_path / "out.mp4", (5, 16, 16))
    generate_video(vae, tmp_path / "out.mov", (5, 16, 16))
    assert stored(tmp_path / "out.mov")[..., 3].std() > 1
    assert not (tmp_path / "out.mp4").exists()


def test_scores_count_alpha(vae, clips, tmp_path):
    evaluation = evaluate_videos(vae, clips / "a.mov")
    psnr = peak_signal_noise_ratio(RGBA.astype(float), levels(reconstruction(vae, RGBA)), data_range=255)
    assert evaluation.mean["psnr"] == pytest.approx(psnr, abs=1e-3)
    assert evaluation.compression == RGBA.size / (4 * 2 * 2 * 3)
    assert evaluation.strip.picture().shape == (3, 1, 48, 120)

    reconstruct_videos(vae, clips, tmp_path / "out", lossless=True)
    with ComparisonJob(clips, models=["ours"], reconstructions=[str(tmp_path / "out")]).prepare() as job:
        ours, written = job.compare(lambda _: vae).rows.values()
    assert len(written.done) == 2 and written.mean["psnr"] == pytest.approx(ours.mean["psnr"], abs=0.01)
    assert evaluate_reconstructions(tmp_path / "out", clips, channels=4).mean == written.mean


def test_the_perceptual_distance_sees_frames_on_black_and_on_white(vae, clips):
    def distance(a, b):
        return (a - b).abs().mean((1, 2, 3))

    def on(colour, pixels):
        picture = Image.fromarray(pixels.round().astype(np.uint8))
        return (
            np.asarray(Image.alpha_composite(Image.new("RGBA", picture.size, colour), picture))[..., :3]
            / 127.5
        )

    result = levels(reconstruction(vae, RGBA[:1]))[0]
    expected = np.mean([np.abs(on(colour, RGBA[0]) - on(colour, result)) for colour in ("black", "white")])
    scores = evaluate_videos(vae, clips / "logo.png", perceptual=distance).mean
    assert scores["perceptual"] == pytest.approx(expected, abs=1e-3)


def test_models_with_and_without_alpha_share_no_table(clips):
    with (
        ComparisonJob(clips, models=["3", "4"]).prepare() as job,
        pytest.raises(UserError, match="not compare"),
    ):
        job.compare(lambda name: compact(int(name)))


@pytest.mark.parametrize("channels", [1, 5])
def test_other_channel_counts_are_refused(clips, tmp_path, channels):
    with pytest.raises(UserError, match=f"image channels must be 3 .* not {channels}"):
        encode_videos(compact(channels), clips, tmp_path / "latents")

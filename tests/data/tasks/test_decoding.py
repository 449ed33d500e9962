import copy
from fractions import Fraction

import pytest
import torch
import yaml
from safetensors.torch import save_file

from sgm.data import read_video
from sgm.errors import UserError
from tests.helpers.sampling import assert_shows, files_in, frames_of, make_clip, run
from vae_modules import load_vae


@pytest.fixture
def latent(model, tmp_path):
    run(task="encode", load=model, input=make_clip(tmp_path / "in.mp4"), output=tmp_path / "z.safetensors")
    return tmp_path / "z.safetensors"


@pytest.fixture
def decode(model, tmp_path):
    def to_file(source, *words, **flags):
        output = tmp_path / "out" / "video.mp4"
        defaults = {"load": model, "output": output, "lossless": True, "overwrite": True}
        run(*words, task="decode", input=source, **{**defaults, **flags})
        return output

    return to_file


def test_another_encoder_is_refused_however_near(latent, decode, changed_model):
    with pytest.raises(UserError, match="encoded by another model"):
        decode(latent, load=changed_model("encoder", by=1e-6))


def test_a_fine_tuned_decoder_decodes(latent, decode, changed_model):
    before = frames_of(decode(latent))
    after = frames_of(decode(latent, load=changed_model("decoder", by=0.5)))
    assert (after[0] - before[0]).mean() > 0.3


def test_the_type_and_the_format_of_the_weights_do_not_matter(latent, decode, model, reference, tmp_path):
    expected = frames_of(decode(latent))
    run(task="export", load=model, output=tmp_path / "3d-vae.pt")
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": load_vae(model).architecture}))
    assert_shows(decode(latent, load=tmp_path / "3d-vae.pt", base=tmp_path / "model.yaml"), expected)

    copy.deepcopy(reference).half().save_pretrained(tmp_path / "half", variant="fp16")
    for flags in (
        {"dtype": "bfloat16"},
        {"dtype": "float64"},
        {"load": tmp_path / "half", "variant": "fp16"},
    ):
        assert (frames_of(decode(latent, **flags)) - expected).abs().mean() < 0.05


def test_the_scale_in_the_file_is_removed_not_the_models(latent, decode, model, tmp_path):
    expected = frames_of(decode(latent))
    run(
        "model.scale_factor=3.0",
        task="encode",
        load=model,
        input=tmp_path / "in.mp4",
        output=latent,
        scaled=True,
    )
    assert_shows(decode(latent), expected)


def test_bare_tensors_decode_as_diffusers_decodes_them(decode, reference, tmp_path):
    z = torch.randn(1, 4, 3, 2, 3, generator=torch.Generator().manual_seed(0))
    expected = reference.decode(z).sample[0]
    torch.save(z, tmp_path / "vae.pt")
    assert_shows(decode(tmp_path / "vae.pt", scaled=False), expected)
    # As CogVideoXPipeline returns it: scaled, and with time before channels.
    save_file({"latents": 0.7 * z.transpose(1, 2).contiguous()}, tmp_path / "pipeline.safetensors")
    assert_shows(decode(tmp_path / "pipeline.safetensors", scaled=True), expected)


def test_what_a_bare_tensor_leaves_open_is_asked_for(decode, tmp_path):
    torch.save(torch.randn(1, 4, 4, 2, 3), tmp_path / "z.pt")
    with pytest.raises(UserError, match=r"BCTHW or BTCHW.*--axes"):
        decode(tmp_path / "z.pt")
    with pytest.raises(UserError, match=r"--scaled.*--no-scaled"):
        decode(tmp_path / "z.pt", axes="BTCHW")
    assert frames_of(decode(tmp_path / "z.pt", axes="BTCHW", scaled=True)).shape == (3, 13, 16, 24)


def test_a_non_finite_latent_is_reported_not_written(decode, tmp_path):
    z = torch.randn(1, 4, 21, 2, 2)
    z[0, 0, -1, 0, 0] = float("nan")
    torch.save(z, tmp_path / "z.pt")
    with pytest.raises(UserError, match=r"z.pt holds non-finite"):
        decode(tmp_path / "z.pt", "plan.chunk_frames=8", scaled=False)
    assert files_in(tmp_path / "out") == []


def test_a_model_without_a_latent_scale_asks_for_one(decode, model, reference, tmp_path):
    run(task="export", load=model, output=tmp_path / "3d-vae.pt")
    (tmp_path / "model.yaml").write_text(yaml.safe_dump({"model": load_vae(model).architecture}))
    bare = {"load": tmp_path / "3d-vae.pt", "base": tmp_path / "model.yaml"}
    encode = {"task": "encode", "input": make_clip(tmp_path / "in.mp4"), "output": tmp_path / "z.safetensors"}
    z, unknown = torch.randn(1, 4, 1, 2, 3), r"latent scale.*unknown.*model\.scale_factor"
    torch.save(z, tmp_path / "z.pt")
    with pytest.raises(UserError, match=unknown):
        run(**encode, **bare, scaled=True)
    with pytest.raises(UserError, match=unknown):
        run(task="generate", output=tmp_path / "out/noise.mp4", size="8x8", frames=1, **bare)
    with pytest.raises(UserError, match=unknown):
        decode(tmp_path / "z.pt", **bare, scaled=True)
    with pytest.raises(UserError, match=r"--scaled.*--no-scaled"):
        decode(tmp_path / "z.pt", **bare)
    assert files_in(tmp_path / "out") == []

    run("model.scale_factor=1", **encode, **bare, scaled=True)
    assert frames_of(decode(encode["output"], **bare)).shape[1] == 9
    assert_shows(decode(tmp_path / "z.pt", **bare, scaled=False), reference.decode(z).sample[0])
    halved = decode(tmp_path / "z.pt", "model.scale_factor=2", **bare, scaled=True)
    assert_shows(halved, reference.decode(z / 2).sample[0])


def test_flags_beside_a_file_that_describes_itself_are_used_or_refused(latent, decode):
    video, rate = read_video(decode(latent, fps=8, scaled=False, axes="bcthw"))
    assert (video.shape[1], rate) == (9, 8)
    with pytest.raises(UserError, match=r"is not scaled.*Leave out --scaled"):
        decode(latent, scaled=True)
    with pytest.raises(UserError, match="has the axes BCTHW"):
        decode(latent, axes="BTCHW")


def test_the_rate_may_be_a_ratio(decode, tmp_path):
    torch.save(torch.randn(1, 4, 2, 2, 3), tmp_path / "z.pt")
    assert read_video(decode(tmp_path / "z.pt", scaled=False, fps="30000/1001"))[1] == Fraction(30000, 1001)

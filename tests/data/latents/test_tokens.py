"""A quantiser's latents as integer tokens."""

import pytest
import torch
import yaml
from safetensors.torch import load_file

from sgm.data import LatentDataset, decode_latents, encode_videos
from sgm.errors import UserError
from tests.helpers.sampling import assert_shows, frames_of, make_clip, run
from vae_modules import load_vae

LEVELS = [21, 15, 15, 9]


def quantised(model, levels):
    config = load_vae(model).architecture
    fsq = {"target": "vae_modules.regularizers.FSQRegularizer", "params": {"levels": levels}}
    config["params"]["regularizer_config"] = fsq
    return config


@pytest.fixture(scope="module")
def vae(model):
    return load_vae(model, config=quantised(model, LEVELS)).requires_grad_(False)


def test_the_command_writes_tokens_and_decodes_them(model, reference, tmp_path):
    clip = make_clip(tmp_path / "in/x.mp4", frames=17)
    (tmp_path / "fsq.yaml").write_text(yaml.safe_dump({"model": quantised(model, LEVELS)}))
    flags = {"load": model, "base": tmp_path / "fsq.yaml"}
    run(task="encode", input=clip.parent, output=tmp_path / "tokens", store="tokens", **flags)
    run(task="decode", input=tmp_path / "tokens", output=tmp_path / "out", lossless=True, **flags)

    # With odd level counts, FSQ is the rounding of a scaled tanh.
    half = torch.tensor(LEVELS).view(4, 1, 1, 1) // 2
    steps = (half * reference.encode(frames_of(clip)[None]).latent_dist.mean.tanh()).round()
    expected = ((steps + half) * torch.tensor([1, 21, 21 * 15, 21 * 15 * 15]).view(4, 1, 1, 1)).sum(1).int()
    assert len(expected.unique()) > 5
    torch.testing.assert_close(load_file(tmp_path / "tokens/x.mp4.safetensors"), {"tokens": expected})
    torch.testing.assert_close(LatentDataset(tmp_path / "tokens")[0]["latent"], expected[0].long())
    assert_shows(tmp_path / "out/x.mp4", reference.decode(steps / half).sample[0])


def test_bare_tokens_decode_if_the_model_has_them(vae, model, tmp_path):
    tokens = torch.randint(42525, (3, 2, 3), generator=torch.Generator().manual_seed(0))
    torch.save(tokens, tmp_path / "z.pt")
    decode_latents(vae, tmp_path / "z.pt", tmp_path / "z.mp4", lossless=True)
    assert_shows(tmp_path / "z.mp4", vae.decode(vae.regularizer.from_tokens(tokens[None]))[0])

    torch.save(tokens + 42525, tmp_path / "z.pt")
    for decoder, cause in (
        (vae, "from 0 to 42524"),
        (load_vae(model), "needs a model with discrete latents"),
    ):
        with pytest.raises(UserError, match=rf"z\.pt.*{cause}"):
            decode_latents(decoder, tmp_path / "z.pt", tmp_path / "other.mp4")


def test_tokens_belong_to_their_quantiser(vae, model, tmp_path):
    clip, other = make_clip(tmp_path / "in/x.mp4"), load_vae(model, config=quantised(model, LEVELS[::-1]))
    encode_videos(vae, clip, tmp_path / "z.safetensors", store="tokens")
    with pytest.raises(UserError, match="another quantiser"):
        decode_latents(other, tmp_path / "z.safetensors", tmp_path / "z.mp4")
    (latent,) = encode_videos(other, clip, tmp_path / "z.safetensors", store="tokens").done.values()
    assert latent.was_encoded

    encode_videos(vae, clip.parent, tmp_path / "moments")
    with pytest.raises(UserError, match="not drawn from a Gaussian"):
        LatentDataset(tmp_path / "moments")

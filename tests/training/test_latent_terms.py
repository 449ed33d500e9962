"""The terms and the noise that shape a latent for diffusion models."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from sgm.errors import UserError
from sgm.runs.args import TrainArgs
from sgm.training.alignment import AlignmentLoss, PatchFeatures
from sgm.training.latent_noise import with_noise
from sgm.training.losses import LossContext
from sgm.training.precision import MixedPrecision
from sgm.training.settings import DeepSpeedSettings
from sgm.training.terms import LocalCorrelationLoss
from tests.helpers.latents import plain_local_correlation
from tests.helpers.models import assert_same, cogvideox, model, noise
from tests.helpers.ranks import launch
from tests.helpers.training import LOSS, assert_identical, everything_saved, train
from vae_modules.regularizers import positional_noise


def context(vae, latent):
    return LossContext(vae, MixedPrecision(DeepSpeedSettings(), torch.device("cpu")), 0, latent)


@pytest.mark.parametrize(("is_video", "frames"), [(True, 6), (True, 1), (False, 3)])
def test_local_correlation_is_a_hinge_on_each_clips_own(is_video, frames):
    vae = cogvideox() if is_video else model("image")
    latent = noise(2, 4, frames, 5, 7)
    latent[1] = latent[1].cumsum(2).cumsum(3)  # smooth, and so past the threshold
    latent.requires_grad_()
    rough, smooth = (plain_local_correlation(clip, is_video) for clip in latent)
    assert rough < 0.15 < smooth
    value = LocalCorrelationLoss(0.15)(None, None, context(vae, latent))
    assert_same(value, (0.15 - rough) / 2)
    assert_same(*(torch.autograd.grad(each, latent)[0] for each in (value, (0.15 - rough) / 2)))
    for small in (latent[:, :2], latent[..., :1]):
        with pytest.raises(UserError, match="at least 3 channels and 2x2"):
            LocalCorrelationLoss()(None, None, context(vae, small))


def test_alignment_equals_its_formula_on_the_middle_frames(dinov2_folder):
    from transformers import Dinov2Model

    vae = cogvideox()
    clips = noise(2, 3, 7, 10, 16)  # neither its length nor its height is a whole number of latents
    latent = noise(2, 2, 3, 3, 4, seed=1).requires_grad_()
    term = AlignmentLoss(str(dinov2_folder), cosine_margin=0.9, frames_at_once=4)
    term.build(vae)
    value = term.double().train()(clips, None, context(vae, latent))

    images = clips[:, :, [0, 3, 6]][:, :, :, [*range(10), 9, 9]].transpose(1, 2).flatten(0, 1)
    images = F.interpolate(images / 2 + 0.5, (42, 56), mode="bilinear")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    dinov2 = Dinov2Model.from_pretrained(dinov2_folder).double()
    features = dinov2((images - mean) / deviation).last_hidden_state[:, 1:]
    z = latent.transpose(1, 2).flatten(0, 1).flatten(2).mT
    ours, theirs = (F.cosine_similarity(x[:, None], x[:, :, None], dim=3) for x in (z, features))
    expected = (0.1 - F.cosine_similarity(z @ term.projection.weight.T, features, dim=2)).relu().mean()
    expected = expected + ((ours - theirs).abs() - 0.25).relu().mean()
    results = [
        (each, *torch.autograd.grad(each, [latent, term.projection.weight])) for each in (value, expected)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)

    opaque = torch.cat([clips, torch.ones_like(clips[:, :1])], dim=1)
    assert_same(term(opaque, None, context(vae, latent)), value)


def test_weights_that_are_no_whole_dinov2_are_refused(dinov2_folder, tmp_path):
    with pytest.raises(UserError, match="Cannot load DINOv2"):
        PatchFeatures(str(tmp_path))
    config = shutil.copytree(dinov2_folder, tmp_path / "deeper") / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 1', '"num_hidden_layers": 2'))
    config.write_text(config.read_text().replace('"out_features"', '"a"').replace('"out_indices"', '"b"'))
    with pytest.raises(UserError, match="not a whole DINOv2"):
        PatchFeatures(str(config.parent))


def test_noise_is_a_share_of_each_channels_deviation_and_follows_the_seed():
    latent = noise(64, 2, 2, 32, 32) * torch.tensor([1, 30]).view(2, 1, 1, 1) + 5
    added = with_noise(latent, range(64), 0.4) - latent
    shares = added.std((2, 3, 4)) / latent.std((2, 3, 4))
    torch.testing.assert_close(shares[:, 0], shares[:, 1], rtol=0.1, atol=0)
    torch.testing.assert_close(shares[:, 0].sort()[0], torch.linspace(0, 0.4, 64).double(), rtol=0, atol=0.07)
    assert_same(with_noise(latent[5:6], [5], 0.4), latent[5:6] + added[5:6])
    posterior = positional_noise(range(64), latent.shape[1:])
    assert abs(F.cosine_similarity(added.flatten(), posterior.flatten(), dim=0)) < 0.02

    flat = torch.zeros(1, 2, 1, 2, 2, requires_grad=True)
    assert torch.autograd.grad(with_noise(flat, [0], 0.4).sum(), flat)[0].isfinite().all()
    for wrong in (-0.1, float("nan")):
        with pytest.raises(UserError, match=r"args\.latent_noise"):
            TrainArgs(latent_noise=wrong)


def all_terms(dinov2_folder):
    return [
        f"{LOSS}.terms.align.target=sgm.training.alignment.AlignmentLoss",
        f"{LOSS}.terms.align.params.weights={dinov2_folder}",
        f"{LOSS}.terms.local.target=sgm.training.terms.LocalCorrelationLoss",
        "args.latent_noise=0.5",
        "args.lr_decay_iters=2",
        "args.warmup=0",
        "deepspeed.train_batch_size=2",
    ]


def test_a_run_resumes_exactly_and_saves_the_projection_alone(tmp_path, data, dinov2_folder):
    settings = [data, *all_terms(dinov2_folder)]
    train(tmp_path / "whole", *settings, "args.train_iters=2")
    train(tmp_path / "parts", *settings, "args.train_iters=1")
    first = everything_saved(tmp_path / "parts")
    shutil.copytree(tmp_path / "parts", tmp_path / "quiet")
    train(tmp_path / "parts", *settings, "args.train_iters=2")
    train(tmp_path / "quiet", *settings, "args.train_iters=2", "args.latent_noise=0")

    saved = everything_saved(tmp_path / "whole")
    assert_identical(everything_saved(tmp_path / "parts"), saved)
    projection = "loss/terms.align.term.projection.weight"
    assert [name for name in saved if name.startswith("loss/")] == [projection]
    assert not [name for name in saved if "features" in name]
    assert not torch.equal(first[projection], saved[projection])
    quiet = everything_saved(tmp_path / "quiet")
    assert not all(torch.equal(quiet[name], saved[name]) for name in saved if name.startswith("decoder."))

    with pytest.raises(UserError, match=r"encoder is frozen.*terms\.align=null.*terms\.local=null"):
        train(tmp_path / "frozen", *settings, "args.param_groups=[{match: 'encoder.*', frozen: true}]")


def trained_weights(folder, settings):
    train(folder, *settings)
    return {name: tensor for name, tensor in everything_saved(folder).items() if "optimizer" not in name}


def under_two_plans(folder, settings):
    return [trained_weights(folder / str(time), [*settings, f"plan.time={time}"]) for time in (1, 2)]


@pytest.mark.full
def test_replicas_and_shards_train_as_one_process_does(tmp_path, data, dinov2_folder):
    settings = [data, *all_terms(dinov2_folder), "args.train_iters=4", "args.lr_decay_iters=4"]
    settings += ["deepspeed.optimizer.params.eps=1e-3", "deepspeed.optimizer.params.lr=1e-2"]
    # A step with one still leaves a rank without a frame.
    settings += ["data.params.image_share=0.5", "deepspeed.train_micro_batch_size_per_gpu=1"]
    (expected,) = launch(trained_weights, 1, tmp_path / "one", settings)
    for weights in launch(under_two_plans, 2, tmp_path, settings)[0]:
        torch.testing.assert_close(weights, expected, rtol=0, atol=1e-4)

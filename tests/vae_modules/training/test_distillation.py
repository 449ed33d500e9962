"""Distilling a decoder from a teacher."""

import diffusers
import pytest
import torch

from benchmarks.distillation import WAN_LATENTS, wan_counts
from sgm.data import ClipDataset
from sgm.errors import UserError
from sgm.parallel import Plan
from sgm.training.repeatability import derive_seed
from tests.helpers.models import assert_same, model, noise, random_model
from tests.helpers.paths import ROOT
from tests.helpers.reference import TINY as FAMILIES
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.training import SMALL_DATA, assert_identical, curves, everything_saved, train
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae
from vae_modules.distillation import build_student

RECIPE = ROOT / "configs/recipes/distill.yaml"
COMPACT = {"target": "vae_modules.compact.CompactDecoder", "params": {"ch": 8, "num_res_blocks": 1}}


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    tiny_diffusers_model("wan21", base_dim=8).save_pretrained(folder)
    return folder


@pytest.fixture
def distil(teacher, data):
    def run(save, *overrides):
        shrink = [
            *SMALL_DATA,
            data,
            f"args.teacher={teacher}",
            "args.student_width=0.5",
            "args.lr_decay_iters=2",
        ]
        shrink += [
            "deepspeed.train_batch_size=1",
            "deepspeed.bf16.enabled=false",
            "data.params.image_share=0",
        ]
        train(save, *overrides, files=[RECIPE], shrink=[*shrink, "data.params.horizontal_flip=false"])

    return run


def test_a_step_moves_the_student_towards_the_teachers_pictures(distil, teacher, tmp_path, training_clips):
    sgd = "deepspeed.optimizer={target: torch.optim.SGD, params: {lr: 0.1}}", "deepspeed.gradient_clipping=0"
    words = [*sgd, "args.lr_decay_style=constant", "model.loss_config.params.terms.temporal=null"]
    distil(tmp_path, *words, "args.train_iters=0")
    student, source = load_vae(tmp_path).train(), load_vae(teacher)
    distil(tmp_path, *words, "args.train_iters=1")

    clip = ClipDataset([training_clips], num_frames=5, size=16).sample(0).clip[None]
    with torch.no_grad():
        z = source.encode(clip, seeds=[derive_seed(0, 0)])
        pictures = source.decode(z)
    (student.decode(z) - pictures).abs().mean().backward()
    torch.optim.SGD(student.decoder.parameters(), lr=0.1).step()
    torch.testing.assert_close(load_vae(tmp_path, ema=False).state_dict(), student.state_dict())


def test_a_student_resumes_keeps_the_latents_and_exports(distil, teacher, tmp_path, caplog):
    for name, steps in (("unbroken", 2), ("run", 1), ("run", 2)):
        distil(tmp_path / name, f"args.train_iters={steps}")
    assert_identical(everything_saved(tmp_path / "run"), everything_saved(tmp_path / "unbroken"))
    assert "will not export" not in caplog.text
    assert len({*curves(tmp_path / "run")["training_videos/teacher_psnr"].values()}) == 1

    student, source = load_vae(tmp_path / "run"), load_vae(teacher)
    assert_identical(student.encoder.state_dict(), source.encoder.state_dict())
    assert student.latent_scale == source.latent_scale
    student.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoencoderKLWan.from_pretrained(tmp_path / "exported")
    assert (exported.config.base_dim, exported.config.decoder_base_dim) == (8, 4)
    assert_same_result(student, exported)

    distil(tmp_path / "second", f"args.load={tmp_path / 'run'}", "args.train_iters=0")
    assert_identical(load_vae(tmp_path / "second").state_dict(), student.state_dict())
    with pytest.raises(UserError, match=r"checksum of args\.teacher was"):
        distil(tmp_path / "run", f"args.teacher={tmp_path / 'exported'}", "args.student_width=1")


@pytest.mark.parametrize("decoder", [None, COMPACT], ids=["narrowed", "compact"])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_any_family_has_a_smaller_student_that_streams(family, decoder):
    source = model(family, Plan(chunk_frames=4))
    student, z = build_student(source, decoder, width=0.5), noise(1, source.latent_channels, 5, 2, 3)
    whole = student.decode(z)
    assert whole.shape == source.decode(z).shape
    assert_same(torch.cat(list(student.decode_stream(z.split(2, dim=2))), dim=2), whole)
    if decoder is None:
        assert sum(map(torch.numel, student.parameters())) < sum(map(torch.numel, source.parameters()))


def test_a_decoder_for_another_latent_is_refused():
    source = random_model("vae_modules.compact.Compact{}", {"ch": 4, "z_channels": 2})
    with pytest.raises(UserError, match=r"student's decoder for this teacher.*takes 3 latent channels"):
        build_student(source, {"target": COMPACT["target"], "params": {"z_channels": 3}})


@pytest.mark.full
@pytest.mark.parametrize("name", WAN_LATENTS)
def test_the_shipped_students_of_wan_count_a_sixth_of_their_teachers(name):
    teacher_cost, student_cost = wan_counts(name)
    assert 6 * student_cost.seconds <= teacher_cost.seconds

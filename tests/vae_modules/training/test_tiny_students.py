"""TAESD and TAEHV as students, and the reuse of a teacher's work."""

from collections import Counter
from itertools import count, islice
from unittest import mock

import diffusers
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from sgm.errors import UserError
from sgm.inference.latent_scale import LatentScale
from sgm.runs.args import TrainArgs
from sgm.training.monitoring import MetricsProcessor
from sgm.training.state import TrainState
from sgm.training.teacher import Lesson, Rounds, cropped
from tests.helpers.models import assert_same, noise, random_model
from tests.helpers.paths import ROOT
from tests.helpers.ranks import launch
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.tiny import diffusers_tiny, plain_taehv_decode, plain_taehv_encode, taehv, taesd
from tests.helpers.training import SMALL_DATA, assert_identical, everything_saved, train
from vae_modules import load_vae
from vae_modules.distillation import build_student, student_from

BY_CHANNEL = LatentScale(mean=(0.5, -1.0), std=(2.0, 3.0))
BY_PLACE = LatentScale(mean=tuple(range(8)), std=tuple(range(1, 9)))


def teacher_of(time, space, scale):
    params = {"ch": 4, "num_res_blocks": 1, "z_channels": 2, "patch_size": [time, space]}
    teacher = random_model("vae_modules.compact.Compact{}", params)
    teacher.latent_scale = scale
    return teacher


@pytest.mark.parametrize("scale", [LatentScale(0.3, 0.1), BY_PLACE], ids=["factor", "by_place"])
@torch.no_grad()
def test_an_exported_taesd_gives_the_students_picture_from_scaled_latents(scale, tmp_path):
    student = student_from(teacher_of(1, 4, scale), taesd())
    student.save_pretrained(tmp_path / "folder")
    exported = diffusers.AutoencoderTiny.from_pretrained(tmp_path / "folder", torch_dtype=torch.float64)
    assert (exported.config.scaling_factor, exported.config.shift_factor) == (1, 0)
    z, x = noise(1, 2, 3, 2), noise(1, 3, 8, 12)
    assert_same(exported.decode(scale.apply(z)).sample, student.decode(z))
    own = student.runner(student.student_encoder, x[:, :, None])[:, :2, 0]
    assert_same(exported.encode(x).latents, scale.apply(own))
    assert_same(exported.encode(x).latents, taesd().encode(x, sample=False))

    if scale is BY_PLACE:
        with pytest.raises(UserError, match="no place for latent statistics"):
            student.save_pretrained(tmp_path / "whole.safetensors")
    else:
        student.save_pretrained(tmp_path / "whole.safetensors")
        whole = load_vae(tmp_path / "whole.safetensors", torch.float64)
        assert whole.latent_scale == scale
        assert_same(whole.decode(z), student.decode(z))
    student.set_scaling_factor(2.0)
    with pytest.raises(UserError, match="trained under the latent scale"):
        student.save_pretrained(tmp_path / "other")


@torch.no_grad()
def test_an_exported_taehv_gives_the_students_picture_from_scaled_latents(tmp_path):
    student = student_from(teacher_of(4, 8, BY_CHANNEL), taehv())
    student.save_pretrained(tmp_path / "tae.safetensors")
    weights, z, x = load_file(tmp_path / "tae.safetensors"), noise(1, 2, 3, 1, 2), noise(1, 3, 5, 8, 8)
    assert_same(plain_taehv_decode(weights, BY_CHANNEL.apply(z), 4, 1), student.decode(z))
    assert_same(plain_taehv_encode(weights, x, 4, 1), taehv().encode(x, sample=False))
    assert load_vae(tmp_path / "tae.safetensors").latent_scale == LatentScale()


@torch.no_grad()
def test_a_student_of_cogvideox_takes_unscaled_latents_as_taecvx_does(tmp_path):
    teacher = load_vae(tiny_diffusers_model("cogvideox", scaling_factor=0.7), torch.float64)
    start = taehv(latent_channels=4)
    student = student_from(teacher, start)
    z = noise(1, 4, 3, 1, 2)
    assert_same(student.decode(z), start.decode(z))
    student.save_pretrained(path := tmp_path / "taecvx.safetensors")
    assert_same(plain_taehv_decode(load_file(path), z, 4, 1), student.decode(z))
    assert load_vae(path).latent_scale == teacher.latent_scale


@pytest.mark.parametrize(
    ("name", "time", "space", "scale", "cause"),
    [
        ("taesd", 4, 8, BY_CHANNEL, "compresses time 4 times"),
        ("taesd", 1, 6, BY_CHANNEL, "compresses it 6 times"),
        ("taehv", 4, 4, BY_CHANNEL, "compression is 4x4x4"),
        ("taehv", 4, 8, LatentScale.unknown(), "latent scale, which is unknown"),
    ],
)
def test_a_teacher_that_does_not_fit_is_refused(name, time, space, scale, cause):
    with pytest.raises(UserError, match=cause):
        build_student(teacher_of(time, space, scale), name)


@pytest.mark.parametrize(("name", "time", "space"), [("taesd", 1, 32), ("taehv", 8, 32), ("taehv", 1, 16)])
def test_a_student_is_fitted_to_its_teachers_compression(name, time, space):
    teacher = teacher_of(time, space, BY_CHANNEL).to("meta")
    with torch.device("meta"):
        student = build_student(teacher, name)
    assert student.decoder.out_scale == student.student_encoder.in_scale == (time, space)


def lessons(done, seed, replica=0, replicas=1, taught=None):
    """Each clip of a step of four, as its place in the run and its place in the data set."""
    rounds = Rounds(TrainArgs(teacher_pool=12, teacher_reuse=4, seed=seed), 4, done)
    turns = 2 // replicas

    def teach():
        for first in count(rounds.first_sample + 2 * replica, 2 * replicas):
            samples = [first, first + 1]
            (taught if taught is not None else []).extend(samples)
            yield Lesson(torch.tensor(samples), {}, torch.zeros(2), None, samples)

    for lesson in rounds.lessons(teach(), turns, torch.device("cpu")):
        yield from zip(lesson.samples, lesson.latent.tolist(), strict=True)


@pytest.mark.parametrize("seed", range(4))  # it decides which clips a round ends with
def test_the_teacher_works_each_clip_once_and_any_ranks_or_resume_see_the_same(seed):
    taught = []
    whole = [*islice(lessons(0, seed, taught=taught), 96)]
    places, sources = zip(*whole, strict=True)
    assert places == (*range(96),)
    assert taught == [*range(24)]
    assert Counter(sources[:48]) == dict.fromkeys(range(12), 4)
    assert Counter(sources[48:]) == dict.fromkeys(range(12, 24), 4)
    assert sources[:48] != 4 * sources[:12]
    for done in range(0, 96, 4):
        shares = (islice(lessons(done, seed, replica, 2), (96 - done) // 2) for replica in range(2))
        assert sorted(pair for share in shares for pair in share) == whole[done:]


def test_a_crop_keeps_each_latent_with_its_pixels_and_its_place_in_a_patch():
    latent = torch.arange(48.0).view(1, 1, 1, 6, 8).expand(16, 2, 1, 6, 8)
    pictures = F.interpolate(latent, scale_factor=(1, 4, 4))
    lesson = cropped(Lesson(latent, {}, pictures, -pictures, range(16)), 12, teacher_of(1, 4, BY_PLACE), 0)
    assert lesson.latent.shape == (16, 2, 1, 4, 4)
    assert_identical(lesson.pictures, F.interpolate(lesson.latent, scale_factor=(1, 4, 4)))
    assert_identical(lesson.clips, -lesson.pictures)
    assert {*lesson.latent[:, 0, 0, 0, 0].tolist()} == {0, 2, 4, 16, 18, 20}


@pytest.fixture(scope="module")
def words(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("models")
    teacher = tiny_diffusers_model("image")
    teacher.save_pretrained(folder / "teacher")
    levels = len(teacher.config.block_out_channels)
    sizes = {f"{half}_block_out_channels": [4] * levels for half in ("encoder", "decoder")}
    sizes |= {f"num_{half}_blocks": [1] * levels for half in ("encoder", "decoder")}
    diffusers_tiny(**sizes).save_pretrained(folder / "start")
    return [
        *SMALL_DATA,
        data,
        f"args.teacher={folder / 'teacher'}",
        f"args.student={folder / 'start'}",
        "args.teacher_pool=4",
        "args.teacher_reuse=3",
        "args.student_crop=8",
        "args.student_encoder_interval=2",
        "args.lr_decay_iters=8",
        "data.params.num_frames=1",
        "deepspeed.train_batch_size=2",
        "deepspeed.bf16.enabled=false",
    ]


def distil(words, save, steps, *overrides):
    recipe = ROOT / "configs/recipes/distill.yaml"
    train(save, f"args.train_iters={steps}", *overrides, files=[recipe], shrink=words)


def test_a_tiny_student_trains_both_networks_from_a_file_and_resumes(words, tmp_path, caplog):
    with mock.patch.object(TrainState, "teach", autospec=True, side_effect=TrainState.teach) as teach:
        distil(words, tmp_path / "unbroken", 7)
    assert teach.call_count == 6  # of 14 micro-batches
    distil(words, tmp_path / "run", 3)
    distil(words, tmp_path / "run", 7)
    saved = everything_saved(tmp_path / "run")
    assert_identical(saved, everything_saved(tmp_path / "unbroken"))
    steps = {key.partition("/")[0]: int(value) for key, value in saved.items() if key.endswith("/step")}
    assert steps == {"model_optimizer": 7, "student_encoder_optimizer": 4}
    assert "will not export" not in caplog.text

    load_vae(tmp_path / "run").save_pretrained(tmp_path / "exported")
    start = load_vae(next(word for word in words if word.startswith("args.student=")).partition("=")[2])
    for key, weight in load_vae(tmp_path / "exported").state_dict().items():
        assert (weight - start.state_dict()[key]).abs().max() < 0.01, key
        assert key.endswith("bias") or not torch.equal(weight, start.state_dict()[key]), key

    for override, cause in {
        "args.student=taesd": r"args\.student was",
        f"args.load={tmp_path / 'run'}": "both say where",
        "args.teacher=null": r"Set args\.teacher",
        "args.student_width=0.5": r"args\.student overrules it",
    }.items():
        with pytest.raises(UserError, match=cause):
            distil(words, tmp_path / "run", 8, override)
    further = ["args.student=null", f"args.load={tmp_path / 'run'}", "args.refit_scale=true"]
    with pytest.raises(UserError, match="would not export"):
        distil(words, tmp_path / "further", 1, *further)


@pytest.mark.full
def test_a_step_that_reuses_clips_counts_their_frames(words, tmp_path):
    mixed = ["data.params.num_frames=3", "data.params.image_share=0.5", "args.teacher_pool=8"]
    with mock.patch.object(MetricsProcessor, "add_step", autospec=True) as add_step:
        distil(words, tmp_path / "run", 8, *mixed)
    frames = [call.args[2] for call in add_step.call_args_list]
    assert {*frames} == {2, 6} and sorted(frames[4:]) == sorted(frames[:4])


@pytest.mark.full
@pytest.mark.parametrize("override", ["deepspeed.zero_optimization.stage=2", "plan.height=2"])
def test_two_ranks_train_the_same_student(words, override, tmp_path):
    sgd = "deepspeed.optimizer={target: torch.optim.SGD, params: {lr: 0.1}}"
    distil(words, tmp_path / "one", 7, sgd)
    launch(distil, 2, words, tmp_path / "two", 7, sgd, override)
    torch.testing.assert_close(*(load_vae(tmp_path / name).state_dict() for name in ("one", "two")))


@pytest.mark.full
def test_taehv_learns_from_scratch(data, tmp_path):
    tiny_diffusers_model("wan21").save_pretrained(tmp_path / "teacher")
    words = [*SMALL_DATA, data, f"args.teacher={tmp_path / 'teacher'}", "args.student=taehv"]
    teacher, errors = load_vae(tmp_path / "teacher"), []
    for steps in (0, 12):
        distil(words, tmp_path / "run", steps, "deepspeed.train_batch_size=1")
        student = load_vae(tmp_path / "run")
        z = teacher.encode(torch.zeros(1, 3, 5, 16, 16), sample=False)
        errors.append((student.decode(z) - teacher.decode(z)).abs().mean())
    assert errors[1] < errors[0]
    student.save_pretrained(tmp_path / "taew2_1.pth")
    exported = load_vae(tmp_path / "taew2_1.pth")
    torch.testing.assert_close(exported.decode(teacher.latent_scale.apply(z)), student.decode(z))

"""The training command's work, in this process."""

import io

import pytest
import torch
import yaml
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sgm.config import load_config
from sgm.data import ClipDataset, read_video
from sgm.errors import UserError
from sgm.runs.folder import find_checkpoint, list_checkpoints
from tests.helpers.marks import full
from tests.helpers.paths import ROOT, VIDEOS
from tests.helpers.reference import TINY as FAMILIES
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.training import (
    ADVERSARIAL,
    ENCODER,
    GAN,
    LOSS,
    QUICK,
    SMALL_DATA,
    TINY,
    TINY_DISCRIMINATOR,
    assert_identical,
    everything_saved,
    train,
)
from vae_modules import load_vae
from vae_modules.commands.train import read_command_line
from vae_modules.weights.export import save_sat

CONFIGS = ROOT / "configs"


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    """The quick run, on the clips that it draws for itself."""
    run = tmp_path_factory.mktemp("quick")
    steps = "args.train_iters=40", "args.log_interval=10", "args.eval_interval=20"
    train(run, *steps, "args.num_workers=1", 'data.params.num_frames="5"')  # a quoted number is a number
    return run, EventAccumulator(str(run / "tensorboard")).Reload()


def validation_clips(folder):
    dataset = ClipDataset([folder], num_frames=5, size=16)
    return torch.stack(list(dataset.validation_clips(2)))


@pytest.mark.full
def test_the_quick_run_learns_and_reports(quick):
    run, board = quick
    psnr = {event.step: event.value for event in board.Scalars("validation/psnr")}
    assert list(psnr) == [0, 20, 40] and psnr[40] > psnr[0] + 1
    assert [event.step for event in board.Scalars("train/loss")] == [10, 20, 30, 40]
    names = ("ssim", "flicker", "frames_per_second", "peak_memory_gib")
    for tag in ("latent_std/03", "train/learning_rate", *(f"validation/{name}" for name in names)):
        assert board.Scalars(tag)[-1].value > 0
    gif = Image.open(io.BytesIO(board.Images("validation/side_by_side")[-1].encoded_image_string))
    assert (gif.size, gif.n_frames) == ((32, 16), 5)
    assert read_video(run / "validation/40.mp4")[0].shape == (3, 5, 16, 32)


@torch.no_grad()
def test_validation_and_the_latent_scale_are_those_of_the_model_that_loads(quick):
    run, board = quick
    vae, clips = load_vae(run), validation_clips(run / "clips/valid")
    latents = vae.encode(clips, unregularized=True)[0].chunk(2, dim=1)[0]
    errors = (vae.decode(latents).clamp(-1, 1) - clips).square().mean((1, 2, 3, 4))
    assert board.Scalars("validation/psnr")[-1].value == pytest.approx(
        (10 * (4 / errors).log10()).mean().item(), 1e-4
    )
    assert vae.latent_scale.apply(latents).std(correction=0).item() == pytest.approx(1, 1e-4)


@pytest.mark.parametrize("family", ["wan21", *full(*sorted({*FAMILIES} - {"wan21"}))])
def test_fine_tuning_the_decoder_keeps_every_latent(family, tmp_path, data):
    tiny_diffusers_model(family).save_pretrained(tmp_path / "source")
    source = load_vae(tmp_path / "source")
    tuning = [
        data,
        f"args.load={tmp_path / 'source'}",
        "args.decoder_only=true",
        "deepspeed.bf16.enabled=true",
    ]
    tuning += ["deepspeed.optimizer.params.weight_decay=0.1", "deepspeed.zero_optimization.stage=1"]
    train(tmp_path / "run", *tuning, "args.train_iters=1", shrink=SMALL_DATA)
    (tmp_path / "source").rename(tmp_path / "moved")  # a resume does not need it
    train(tmp_path / "run", *tuning, "args.train_iters=2", shrink=SMALL_DATA)

    for ema in (True, False):
        tuned = load_vae(tmp_path / "run", ema=ema)
        assert_identical(tuned.encoder.state_dict(), source.encoder.state_dict())
        assert not torch.equal(tuned.last_layer, source.last_layer)
        assert (tuned.latent_scale, tuned.source_config) == (source.latent_scale, source.source_config)


def test_refitting_wans_scale_measures_its_channels(tmp_path, data, clips):
    tiny_diffusers_model("wan21").save_pretrained(tmp_path / "source")
    words = [data, f"args.load={tmp_path / 'source'}", "args.refit_scale=true", "args.train_iters=1"]
    train(tmp_path / "run", *words, shrink=SMALL_DATA)
    vae = load_vae(tmp_path / "run")
    latents = vae.encode(validation_clips(clips), unregularized=True)[0].chunk(2, dim=1)[0]
    std, mean = torch.std_mean(vae.latent_scale.apply(latents), dim=(0, 2, 3, 4), correction=0)
    torch.testing.assert_close((mean, std), (torch.zeros(4), torch.ones(4)), atol=1e-3, rtol=0)


def test_a_cogvideox_config_fine_tunes_its_weight_file(tmp_path, data):
    """As CogVideoX's users have it: `first_stage_config` with `ckpt_path`, and an Identity for a loss."""
    tiny_diffusers_model("cogvideox").save_pretrained(tmp_path / "source")
    source = load_vae(tmp_path / "source")
    save_sat(source, tmp_path / "3d-vae.pt")
    block = source.architecture
    block["params"] |= {"cp_size": 1, "ckpt_path": str(tmp_path / "3d-vae.pt")}
    block["params"]["loss_config"] = {"target": "torch.nn.Identity"}
    file = tmp_path / "model.yaml"
    file.write_text(yaml.safe_dump({"model": {"scale_factor": 0.7, "first_stage_config": block}}))

    tuning = [data, *SMALL_DATA, "args.train_iters=1", "args.decoder_only=true"]
    train(tmp_path / "run", files=[file], shrink=tuning)
    tuned = load_vae(tmp_path / "run")
    assert_identical(tuned.encoder.state_dict(), source.encoder.state_dict())
    assert tuned.latent_scale.scaling_factor == 0.7 and not torch.equal(tuned.last_layer, source.last_layer)

    wider = "model.first_stage_config.params.decoder_config.params.ch=8"
    with pytest.raises(UserError, match=r"decoder\.conv_in"):
        train(tmp_path / "other", f"args.load={tmp_path / '3d-vae.pt'}", wider, files=[file], shrink=tuning)


def test_the_defaults_and_a_stated_scale_hold_in_a_file_that_also_serves_sampling(tmp_path, data):
    shared, run = tmp_path / "shared.yaml", tmp_path / "run"
    shared.write_text("args: {dtype: bfloat16, fps: 8, ema: false}\nmodel: {scale_factor: 0.7}")
    train(run, data, "args.train_iters=1", files=[CONFIGS / "model.yaml", shared])
    assert load_vae(run).latent_scale.scaling_factor == 0.7
    optimizer = list_checkpoints(run)[0].record()["config"]["deepspeed"]["optimizer"]
    assert optimizer == {"target": "torch.optim.AdamW", "params": {"lr": 1e-4}}


def test_a_manifests_columns_are_flags_and_another_column_is_other_data(tmp_path):
    table, run = tmp_path / "m.csv", tmp_path / "run"
    table.write_text(f"clip,other,text,prompt\n{VIDEOS / 'clean.mp4'},{VIDEOS / 'wide_pixels.mp4'},x,y\n")
    words = [f"args.train_data={table}", "args.train_iters=0", "args.caption_column=text"]
    train(run, *words, "args.path_column=clip")
    assert list_checkpoints(run)[0].record()["config"]["data"]["params"]["path_column"] == "clip"
    with pytest.raises(UserError, match=r"path_column was .*allow_new_data"):
        train(run, *words, "args.path_column=other")
    assert read_command_line(["--path-column", "clip"]).get("args.path_column") == "clip"


def test_the_seed_is_also_a_flag():
    assert read_command_line(["--seed", "7"]).get("args.seed") == 7


def test_a_run_can_start_from_the_raw_weights_of_another(tmp_path, data, quick):
    train(tmp_path, data, f"args.load={quick[0]}", "args.ema=false", "args.train_iters=0")
    assert_identical(load_vae(tmp_path).state_dict(), load_vae(quick[0], ema=False).state_dict())


def test_a_run_of_the_users_own_classes_is_fine_tuned_and_resumed(tmp_path, data):
    config = load_config([CONFIGS / "model.yaml"], TINY).get("model")
    config["params"]["encoder_config"]["target"] = "tests.helpers.training.OwnEncoder"
    (tmp_path / "own.yaml").write_text(yaml.safe_dump({"model": config}))
    own = {"files": [tmp_path / "own.yaml"], "shrink": [data, *SMALL_DATA, "args.train_iters=0"]}
    train(tmp_path / "first", **own)
    for _ in range(2):
        train(tmp_path / "second", f"args.load={tmp_path / 'first'}", "args.seed=1", **own)
    assert_identical(everything_saved(tmp_path / "second"), everything_saved(tmp_path / "first"))


def test_a_run_from_a_bare_weight_file_refuses_another_model(tmp_path, data, quick):
    torch.save(load_vae(quick[0]).state_dict(), tmp_path / "weights.pt")
    words = [data, f"args.load={tmp_path / 'weights.pt'}", "args.train_iters=0"]
    train(tmp_path / "run", *words)
    (tmp_path / "weights.pt").unlink()  # a resume does not need it
    train(tmp_path / "run", *words)
    with pytest.raises(UserError, match="norm_groups was 2 and is now 4"):
        train(tmp_path / "run", *words, f"{ENCODER}.norm_groups=4")


DECODER = "model.params.decoder_config.params"
NARROW_WAN = [f"{ENCODER}.base_dim=4", f"{ENCODER}.num_res_blocks=1"]
NARROW_IMAGE = [f"{ENCODER}.block_out_channels=[4,8]", f"{ENCODER}.norm_groups=2"]
NARROW_LTX = [
    f"{ENCODER}.widths=[4,8,16,32,64]",
    f"{ENCODER}.depths=[1,1,1,1,1]",
    f"{ENCODER}.latent_channels=4",
]
NARROW_LTX += [f"{DECODER}.widths=[4,8,16,32]", f"{DECODER}.depths=[1,1,1,1]", "data.params.size=[64,64]"]
NARROW = {
    "cogvideox": [f"{ENCODER}.ch=4", f"{ENCODER}.norm_groups=2", f"{ENCODER}.num_res_blocks=1"],
    "wan2_1": NARROW_WAN,
    "wan2_2": [f"{ENCODER}.base_dim=4", f"{DECODER}.base_dim=6"],
    "qwen_image": NARROW_WAN,
    "hunyuan_video1_5": [f"{ENCODER}.block_out_channels=[8,8,8,8,8]", f"{ENCODER}.latent_channels=4"],
    **dict.fromkeys(["stable_diffusion", "sdxl", "sd3", "flux", "flux2"], NARROW_IMAGE),
    **dict.fromkeys(["ltx_video", "ltx2"], NARROW_LTX),
}


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("models/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_model_trains(path, tmp_path, data):
    shrink = SMALL_DATA + NARROW[path.stem]
    train(
        tmp_path,
        data,
        "args.train_iters=1",
        "deepspeed.train_batch_size=1",
        files=[*QUICK, path],
        shrink=shrink,
    )
    assert any(name.startswith("model_optimizer/encoder") for name in everything_saved(tmp_path))


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("recipes/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_recipe_trains(path, tmp_path, data, quick, vgg_folder):
    files, shrink = [path], [*SMALL_DATA, "args.train_iters=2", "deepspeed.train_batch_size=1", "plan.time=1"]
    has_discriminator = not path.stem.startswith(("cpu_", "distill"))
    if has_discriminator:
        shrink += [f"{LOSS}.perceptual_config.params.weights={vgg_folder}", f"{ADVERSARIAL}.start_step=1"]
        shrink += [*TINY_DISCRIMINATOR, "args.eval_iters=1"]
        if path.stem == "cogvideox_stage1":
            files, shrink = [CONFIGS / "models/cogvideox.yaml", path], shrink + NARROW["cogvideox"]
        else:
            shrink.append(f"args.load={quick[0]}")
    elif path.stem in ("cpu_teacher", "cpu_student"):
        files = [path.with_stem("cpu_10min"), path]
        shrink += [f"{DECODER}.ch=8", f"{ENCODER}.ch=8", f"{ENCODER}.z_channels=4"]
        if path.stem == "cpu_student":
            train(tmp_path / "teacher", data, "args.train_iters=0", files=files[:1], shrink=shrink)
            shrink.append(f"args.teacher={tmp_path / 'teacher'}")
    elif path.stem.startswith("distill"):
        files = list(dict.fromkeys([path.with_stem("distill"), path]))
        tiny_diffusers_model("wan22" if path.stem.endswith("2") else "wan21").save_pretrained(
            tmp_path / "wan"
        )
        shrink += [f"args.teacher={tmp_path / 'wan'}", "deepspeed.bf16.enabled=false"]
        shrink += [f"{DECODER}.base_dim=4"] * (len(files) > 1)
    train(tmp_path / "run", data, files=files, shrink=shrink)
    saved = everything_saved(tmp_path / "run")
    assert find_checkpoint(tmp_path / "run").record()["progress"]["step"] == 2
    assert any(name.startswith("model_optimizer/decoder") for name in saved)
    steps = {(name.partition("_")[0], int(value)) for name, value in saved.items() if name.endswith("/step")}
    assert not has_discriminator or steps == {("model", 2), ("discriminator", 1)}


def test_frames_of_any_count_and_size_train(tmp_path, data):
    train(tmp_path, data, *GAN, "args.train_iters=2", "data.params.num_frames=6", "data.params.size=[17,27]")
    assert read_video(tmp_path / "validation/2.mp4")[0].shape == (3, 6, 17, 54)
    assert everything_saved(tmp_path)["adversarial/mean_real"] != 0


def test_a_run_of_steps_that_are_not_finite_stops_the_job(tmp_path, data):
    with pytest.raises(UserError, match=r"3 steps in a row were not finite \(loss"):
        train(tmp_path, data, "deepspeed.optimizer.params.lr=1e30", "args.max_skipped_steps=3")
    assert not list_checkpoints(tmp_path)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("args.train_data=[nowhere]", "nowhere"),
        ("args.load=./nowhere", "nowhere"),
        ("args.train_iter=5", "nearest valid key is train_iters"),
        ("args.lr=1e-4", r"deepspeed\.optimizer\.params\.lr"),
        ("deepspeed.optimizer.type=AdamW", r"deepspeed\.optimizer\.target, such as"),
        ("deepspeed=ds.json", "Cannot read the config ds.json"),
        (
            "deepspeed={optimizer: {target: torch.optim.Adafactor}, zero_optimization: {stage: 2}}",
            "Adafactor: it does not treat each weight by itself",
        ),
        ("deepspeed.optimizer.target=torch.optim.LBFGS", "cannot take a plain step.*closure"),
        ("deepspeed.scheduler.target=deepspeed.runtime.lr_schedules.WarmupLR", r"last_epoch.*args\.warmup"),
        ("deepspeed.scheduler.target=torch.optim.lr_scheduler.ReduceLROnPlateau", "need no metric"),
        ("deepspeed.scheduler.type=WarmupLR", r"args\.warmup"),
        ("args.seed=1e30", r"args\.seed is"),
        ("args.timeout=.inf", r"args\.timeout is"),
        ("args.warmup=100", r"args\.warmup is 100"),
        ("args.decoder_only=true", "would freeze a random encoder"),
        ("args.param_groups=[{match: encodr.*, lr: 1}]", r"encodr\.\* matches no parameter"),
        ("args.param_groups=[{match: '*', frozen: true}]", "freezes all"),
        ("args.param_groups=[{match: '*'}]", "does nothing"),
        ("args.param_groups=[{match: '*', rate: 1}]", "Unknown key args.param_groups.rate"),
        ("args.load_discriminator=true", r"needs args\.load to name a run"),
        ("args.teacher=./nowhere", "nowhere"),
        (f"{LOSS}.terms.mine.weight=1", "terms.mine needs a target"),
        (f"{LOSS}.pixel_config.weight=1", r"Unknown key .*pixel_config\.weight"),
        ("args.dry_run=true", r"no use.*\n.*args\.dry_run: it is for sample_video"),
        ("args.variant=fp16", r"args\.variant: it chooses among the weights of args\.load"),
        ("args.batch_size=4", r"args\.batch_size: .*Use deepspeed\.train_batch_size"),
        ("args.student_width=0.5", r"needs args\.teacher"),
        ("model.params.latent_scale.scaling_factor=2", "only a bare weight file takes it"),
        ("data.params.seed=3", r"data\.params\.seed: set args\.seed"),
        ("data.params.buckets=[{frames: 5, size: 16}]", r"num_frames: data\.params\.buckets overrules"),
        ("args={lr_decay_style: linear, lr_decay_ratio: 0.5}", r"lr_decay_ratio: .* overrules"),
        ("model.params.loss_config.target=sgm.training.losses.AutoencoderLoss", "loss_config overrules"),
        ("plan.time=2", "does not divide"),
        ("data.params.num_frame=5", "nearest valid key is num_frames"),
        ("deepspeed.zero_optimization.stage=3", "0, 1 or 2"),
        ("deepspeed.optimizer.params.beta=0.9", "nearest valid key is betas"),
        ("deepspeed.fp16.enabled=true", "needs a CUDA device"),
        ("model.loss_config.target=torch.nn.L1Loss", "goes in its pixel_config"),
        (f"{LOSS}.pixel_config.target=torch.nn.L2Loss", "Unknown target"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(mistake, message, tmp_path, data):
    if "fp16" in mistake and torch.cuda.is_available():
        pytest.skip("float16 is no mistake here")
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", data, mistake)
    assert not (tmp_path / "run").exists()


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path, data):
    (tmp_path / "latest").write_text("100")
    for save in (tmp_path, tmp_path / "latest"):
        with pytest.raises(UserError, match="is not a training run"):
            train(save, data)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("latest", "100")]


def test_validation_videos_that_give_no_clip_are_an_error(tmp_path, data):
    with pytest.raises(UserError, match="None of the videos for validation"):
        train(tmp_path, data, "data.params.num_frames=61")


@pytest.mark.gpu
@pytest.mark.parametrize("zero", [0, 2])
@pytest.mark.parametrize("half", ["fp16", "bf16"])
def test_half_precision_on_cuda_learns_as_float32_does_and_resumes(half, zero, tmp_path, data, resnet_folder):
    recipe = [data, *GAN, f"{ADVERSARIAL}.start_step=30", "args.lr_decay_iters=40", "args.num_workers=1"]
    recipe += [f"{LOSS}.perceptual_config.target=sgm.training.losses.PerceptualLoss"]
    recipe += [
        f"{LOSS}.perceptual_config.params={{backbone: resnet18, weight: 0.1, weights: {resnet_folder}}}"
    ]
    recipe += [f"deepspeed.zero_optimization.stage={zero}", "args.checkpoint_activations=true"]
    train(tmp_path / "full", *recipe, "args.train_iters=40")
    for steps in (35, 40):
        train(tmp_path / "half", *recipe, f"deepspeed.{half}.enabled=true", f"args.train_iters={steps}")

    full, halved = (
        EventAccumulator(str(tmp_path / name / "tensorboard")).Reload().Scalars("training_videos/psnr")
        for name in ("full", "half")
    )
    assert [event.step for event in halved] == [0, 35, 40]
    assert halved[-1].value > halved[0].value + 1 and abs(halved[-1].value - full[-1].value) < 1
    state = everything_saved(tmp_path / "half")
    assert all(tensor.dtype == torch.float32 and tensor.isfinite().all() for tensor in state.values())
    assert state["discriminator_optimizer/conv_out.bias/step"] > 5

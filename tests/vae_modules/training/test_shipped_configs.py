"""Every shipped model and recipe trains, at a reduced size."""

import pytest

from sgm.runs.folder import find_checkpoint
from tests.helpers.paths import CONFIGS
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.training import (
    ADVERSARIAL,
    ENCODER,
    LOSS,
    QUICK,
    SMALL_DATA,
    TINY_DISCRIMINATOR,
    everything_saved,
    train,
)

DECODER = "model.params.decoder_config.params"
NARROW_WAN = [f"{ENCODER}.base_dim=4", f"{ENCODER}.num_res_blocks=1"]
NARROW_IMAGE = [f"{ENCODER}.block_out_channels=[4,8]", f"{ENCODER}.norm_groups=2"]
NARROW_CAUSAL = [f"{ENCODER}.block_out_channels=[4,4,8,8]", f"{ENCODER}.norm_groups=2"]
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
    "qwen_image2_1": [*NARROW_WAN, f"{DECODER}.base_dim=6"],
    **dict.fromkeys(["hunyuan_video", "seedvr2"], NARROW_CAUSAL),
    "hunyuan_video1_5": [f"{ENCODER}.block_out_channels=[8,8,8,8,8]", f"{ENCODER}.latent_channels=4"],
    **dict.fromkeys(["stable_diffusion", "sdxl", "sd3", "flux", "flux2"], NARROW_IMAGE),
    "minimax_h3": [
        *(f"{ENCODER}.{each}" for each in ("block_out_channels=[4,4,4,4,4,4]", "norm_groups=2")),
        *(f"{DECODER}.{each}" for each in ("num_layers=1", "num_heads=1")),
    ],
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
def test_every_shipped_recipe_trains(path, tmp_path, data, quick, vgg_folder, dinov2_folder):
    files, shrink = [path], [*SMALL_DATA, "args.train_iters=2", "deepspeed.train_batch_size=1", "plan.time=1"]
    has_discriminator = not path.stem.startswith(("cpu_", "alpha", "upscale", "distill"))
    if path.stem.endswith("inflate"):
        tiny_diffusers_model("image", layers_per_block=2).save_pretrained(tmp_path / "image")
        shrink += [f"args.load={tmp_path / 'image'}", "data.params.buckets=[]", "data.params.short_sides=[]"]
    if has_discriminator:
        shrink += [f"{LOSS}.perceptual_config.params.weights={vgg_folder}", f"{ADVERSARIAL}.start_step=1"]
        shrink += [*TINY_DISCRIMINATOR, "args.eval_iters=1"]
        if path.stem == "cogvideox_stage1":
            files, shrink = [CONFIGS / "models/cogvideox.yaml", path], shrink + NARROW["cogvideox"]
        elif path.stem != "inflate":
            shrink.append(f"args.load={quick[0]}")
        if path.stem == "diffusable_latents":
            shrink += [f"{LOSS}.terms.alignment.params.weights={dinov2_folder}", "data.params.size=[32,32]"]
    elif path.stem in ("cpu_teacher", "cpu_student"):
        files = [path.with_stem("cpu_10min"), path]
        shrink += [f"{DECODER}.ch=8", f"{ENCODER}.ch=8", f"{ENCODER}.z_channels=4"]
        if path.stem == "cpu_student":
            train(tmp_path / "teacher", data, "args.train_iters=0", files=files[:1], shrink=shrink)
            shrink.append(f"args.teacher={tmp_path / 'teacher'}")
    elif path.stem == "cpu_taesd":
        tiny_diffusers_model("image").save_pretrained(tmp_path / "image")
        shrink += [f"args.teacher={tmp_path / 'image'}", "data.params.num_frames=1"]
    elif path.stem in ("alpha", "upscale"):
        shrink.append(f"args.load={quick[0]}")
    elif path.stem.startswith("distill"):
        files = list(dict.fromkeys([path.with_stem("distill"), path]))
        tiny_diffusers_model("wan22" if path.stem.endswith("2") else "wan21").save_pretrained(
            tmp_path / "wan"
        )
        shrink += [f"args.teacher={tmp_path / 'wan'}", "deepspeed.bf16.enabled=false"]
        if len(files) > 1:
            shrink.append(f"{DECODER}.base_dim=4")
    train(tmp_path / "run", data, files=files, shrink=shrink)
    saved = everything_saved(tmp_path / "run")
    assert find_checkpoint(tmp_path / "run").record()["progress"]["step"] == 2
    assert any(name.startswith("model_optimizer/decoder") for name in saved)
    steps = {(name.partition("_")[0], int(value)) for name, value in saved.items() if name.endswith("/step")}
    assert not has_discriminator or steps == {("model", 2), ("discriminator", 1)}

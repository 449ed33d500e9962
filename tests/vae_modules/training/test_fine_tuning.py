"""Fine-tuning each family, from each kind of source."""

import diffusers
import pytest
import torch
import yaml

from sgm.config import load_config
from sgm.data import read_video, write_video
from sgm.data.synthetic import draw_clip
from sgm.errors import UserError
from tests.helpers.marks import full
from tests.helpers.models import seedvr
from tests.helpers.paths import CONFIGS
from tests.helpers.reference import TINY as FAMILIES
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.training import (
    ENCODER,
    GAN,
    SMALL_DATA,
    TINY,
    assert_identical,
    everything_saved,
    train,
    validation_clips,
)
from tests.helpers.weights import assert_same_result
from vae_modules import load_vae
from vae_modules.weights.export import save_sat


@pytest.mark.parametrize(
    "family",
    ["ltx095", *full("qwen", "qwen21", "qwen_rgba", "flux2", "hunyuan", "hunyuan1", "ltx2", "ltx23")],
)
def test_a_fine_tuned_model_goes_back_to_diffusers(family, tmp_path, data):
    source = tiny_diffusers_model(family)
    source.save_pretrained(tmp_path / "source")
    train(
        tmp_path / "run",
        data,
        *GAN,
        f"args.load={tmp_path / 'source'}",
        "args.train_iters=2",
        shrink=SMALL_DATA,
    )
    tuned = load_vae(tmp_path / "run")
    assert not torch.equal(tuned.last_layer, load_vae(source).last_layer)
    tuned.save_pretrained(tmp_path / "exported")
    exported = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported"))
    assert type(exported) is type(source)
    assert_same_result(tuned, exported)
    z = torch.randn(1, 4, 1, 2, 2)
    torch.testing.assert_close(load_vae(exported).latent_scale.apply(z), tuned.latent_scale.apply(z))


def test_qwen_image_2_1_trains_on_alpha_and_keeps_its_idle_weights(tmp_path):
    source, run = tiny_diffusers_model("qwen21"), tmp_path / "run"
    source.save_pretrained(tmp_path / "source")
    (pictures := tmp_path / "pictures").mkdir()
    for seed in range(3):
        write_video(pictures / f"{seed}.png", draw_clip(seed, 1, 16, channels=4), 1)
    given = f"args.load={tmp_path / 'source'}", f"args.train_data=[{pictures}]", "data.params.num_frames=1"
    train(run, *given, "args.train_iters=2", shrink=SMALL_DATA)
    (preview,) = (run / "validation").glob("2.*")
    alpha, _ = read_video(preview, channels=4)[0][3].chunk(2, dim=-1)
    assert alpha.min() < -0.5 and alpha.max() > 0.9
    load_vae(run).save_pretrained(tmp_path / "exported")
    tuned = diffusers.AutoModel.from_pretrained(str(tmp_path / "exported")).state_dict()
    for key, before in source.state_dict().items():
        assert torch.equal(tuned[key], before) == ("time_conv" in key), key
    assert not torch.equal(tuned["decoder.conv_out.weight"][3], source.decoder.conv_out.weight[3])


@pytest.mark.full
def test_a_fine_tuned_seedvr2_goes_back_to_its_file(tmp_path, data):
    source = seedvr(block_out_channels=[32] * 4, norm_groups=32, latent_channels=16).float()
    torch.save(source.state_dict(), path := tmp_path / "ema_vae.pth")
    train(tmp_path / "run", data, f"args.load={path}", "args.train_iters=1", shrink=SMALL_DATA)
    tuned = load_vae(tmp_path / "run")
    assert not torch.equal(tuned.last_layer, source.last_layer)
    tuned.save_pretrained(tmp_path / "tuned.pth")
    exported = load_vae(tmp_path / "tuned.pth")
    assert_identical(exported.state_dict(), tuned.state_dict())
    assert exported.latent_scale.scaling_factor == 0.9152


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


def test_refitting_wans_scale_measures_its_channels(tmp_path, data, training_clips):
    tiny_diffusers_model("wan21").save_pretrained(tmp_path / "source")
    words = [data, f"args.load={tmp_path / 'source'}", "args.refit_scale=true", "args.train_iters=1"]
    train(tmp_path / "run", *words, shrink=SMALL_DATA)
    vae = load_vae(tmp_path / "run")
    latents = vae.encode(validation_clips(training_clips), unregularized=True)[0].chunk(2, dim=1)[0]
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

"""A run of checkpoint format 1 still loads and resumes.

`released/training/run` is two steps of a tiny model with an EMA and a discriminator, on `clean.mp4`.
Its config is in its `checkpoint.json`. `expected.safetensors` holds what its trainer computed from it.
Never regenerate them.
"""

import shutil

import torch
import yaml
from safetensors.torch import load_file

from sgm.runs.checkpoint import Checkpoint
from tests.helpers.paths import RELEASED, ROOT
from tests.helpers.training import train
from vae_modules import load_vae

STORED = RELEASED / "training"
EXPECTED = load_file(STORED / "expected.safetensors")


def flat(tensors, prefix=""):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if name.startswith(prefix)])


@torch.no_grad()
def test_it_loads_and_gives_the_recorded_output():
    vae = load_vae(STORED / "run")
    latent = vae.encode(EXPECTED["video"], sample=False)
    torch.testing.assert_close(vae.latent_scale.apply(latent), EXPECTED["scaled_latent"])
    torch.testing.assert_close(vae.decode(latent), EXPECTED["reconstruction"])


def test_it_resumes_and_takes_the_recorded_step(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "tests/videos/clean.mp4", tmp_path)
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(Checkpoint(run / "2").record()["config"]))
    with caplog.at_level("INFO", "sgm"):
        train(run, "args.train_iters=3", "args.keep_checkpoints=1", files=["config.yaml"], shrink=[])
    assert "Resuming from step 2" in caplog.text and "other settings" not in caplog.text

    saved = Checkpoint(run / "3")
    assert Checkpoint(run / "2").damage() is None and saved.record()["progress"]["kept_steps"] == [2, 3]
    assert saved.training_state()["discriminator_optimizer/conv_out.bias/step"] == 2  # it began after one
    if not torch.cuda.is_available():  # TF32 would exceed the tolerance
        torch.testing.assert_close(flat(saved.weights(ema=False)), EXPECTED["step3_weights"])
        torch.testing.assert_close(flat(saved.weights(ema=True)), EXPECTED["step3_ema"])
        torch.testing.assert_close(
            flat(saved.training_state(), "adversarial/"), EXPECTED["step3_adversarial"]
        )

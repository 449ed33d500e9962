"""Stored files of version 1 open, decode and count as up to date.

They were made in released/sampling, by the `sample_video.py` that wrote version 1, with `--load model` and:

    --task encode --input clips --output latents --scaled
    --task decode --input latents/x.mp4.safetensors --output decoded.mp4 --lossless
    --task evaluate --input clips --output scores.json --perceptual none

comparison.json is from the release that wrote latents of version 2, with the flags in its test.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sgm.data.latents.file import LatentReader
from tests.helpers.paths import RELEASED
from tests.helpers.sampling import assert_shows, frames_of, run

LATENT = Path("latents/x.mp4.safetensors")


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "sampling", tmp_path / "released"))
    modified = LatentReader(LATENT).info.source.modified_ns  # git does not keep times
    os.utime("clips/x.mp4", ns=(modified, modified))


def test_the_latent_and_its_manifest_are_up_to_date(capsys):
    latent = load_file(LATENT)
    run(task="encode", load="model", input="clips", output="latents", scaled=True, verify=True)
    assert "Encoded 0, 1 up to date, 0 failed" in capsys.readouterr().out
    torch.testing.assert_close(load_file(LATENT), latent, rtol=0, atol=0)
    assert not any(b"clips" in path.read_bytes() for path in Path("latents").iterdir())


def test_the_latent_decodes_to_the_same_video():
    run(task="decode", load="model", input=LATENT, output="out.mp4", lossless=True)
    assert_shows("out.mp4", frames_of("decoded.mp4"))


def test_an_evaluation_has_the_same_keys_and_figures():
    keys = list(json.loads(Path("scores.json").read_text()))

    def read():
        figures = []
        text = json.dumps({key: json.loads(Path("scores.json").read_text())[key] for key in keys})
        return json.dumps(json.loads(text, parse_float=lambda text: figures.append(float(text)))), figures

    layout, figures = read()
    run(task="evaluate", load="model", input="clips", output="scores.json", perceptual="none", overwrite=True)
    assert read() == (layout, pytest.approx(figures, abs=1e-4))


def test_a_comparison_has_the_same_keys_and_figures():
    def read():
        figures, content = [], json.loads(Path("comparison.json").read_text())
        content["rows"][0]["frames_per_second"] = "varies"
        content.pop("differences", None)  # a later addition
        return json.loads(json.dumps(content), parse_float=lambda text: figures.append(float(text))), figures

    layout, figures = read()
    flags = {"load": "model", "input": "clips/x.mp4", "reconstructions": "decoded.mp4", "perceptual": "none"}
    run(task="evaluate", output="comparison.json", strips=False, overwrite=True, **flags)
    assert read() == (layout, pytest.approx(figures, abs=1e-3))

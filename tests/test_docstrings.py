"""The examples in the source's docstrings run, in a folder with a small model and a few videos."""

import doctest
import importlib
import shutil

import pytest
import torch

import sgm.data
from tests.helpers.paths import ROOT
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import make_clip
from vae_modules import Plan, load_vae

SOURCE = ROOT / "sat"
MODULES = [
    ".".join(path.relative_to(SOURCE).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(SOURCE.rglob("*.py"))
    if b">>> " in path.read_bytes()
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """`model` is a Wan 2.1 with 4 latent channels. Each video is 9 frames of 16x24."""
    folder = tmp_path_factory.mktemp("examples")
    tiny_diffusers_model("wan21").save_pretrained(folder / "model")
    for seed, name in enumerate(["in.mp4", "clips/a.mp4", "clips/b.mp4"]):
        make_clip(folder / name, seed=seed)
    return folder


@pytest.mark.parametrize("name", MODULES)
def test_examples_run(name, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = {public: getattr(sgm.data, public) for public in sgm.data.__all__}
    names |= {
        "torch": torch,
        "Plan": Plan,
        "load_vae": load_vae,
        "vae": load_vae("model").requires_grad_(False),
    }
    results = doctest.testmod(importlib.import_module(name), extraglobs=names, optionflags=doctest.ELLIPSIS)
    assert results.attempted > 0
    assert results.failed == 0

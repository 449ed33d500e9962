import zipfile
from argparse import Namespace
from collections import OrderedDict, defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from safetensors.torch import save_file

from sgm.errors import UserError
from sgm.io.tensor_files import read_tensors

pytestmark = pytest.mark.filterwarnings("ignore:Detected pickle protocol")

TENSORS = {"a": torch.arange(600.0), "b": torch.ones(2, 3, dtype=torch.bfloat16)}

WRITERS = {
    "safetensors": save_file,
    "pytorch": torch.save,
    "old pytorch": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
    "protocol 4": lambda tensors, path: torch.save(tensors, path, pickle_protocol=4),
    "cogvideox": lambda tensors, path: torch.save({"state_dict": tensors, "global_step": 7}, path),
    "sat checkpoint": lambda tensors, path: torch.save({"module": tensors}, path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_format_is_told_from_the_content(tmp_path, kind):
    WRITERS[kind](TENSORS, tmp_path / "weights.bin")
    torch.testing.assert_close(read_tensors(tmp_path / "weights.bin"), TENSORS, rtol=0, atol=0)


def test_the_older_format_with_a_newer_protocol_is_refused_for_that(tmp_path):
    torch.save(TENSORS, tmp_path / "weights.pt", pickle_protocol=4, _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="pickle protocol"):
        read_tensors(tmp_path / "weights.pt")


def test_a_bare_tensor_is_named(tmp_path):
    torch.save(TENSORS["a"], tmp_path / "latent.pt")
    assert torch.equal(read_tensors(tmp_path / "latent.pt")["tensor"], TENSORS["a"])


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.99])
def test_a_half_downloaded_file_is_called_that(tmp_path, kind, share):
    path = tmp_path / "weights.bin"
    WRITERS[kind](TENSORS, path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=r"weights\.bin is cut short"):
        read_tensors(path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 862388596\n", "Git LFS pointer"),
        (b"<!doctype html><title>3d-vae.pt</title>", "web page"),
        (b"some notes on the model", "not a safetensors or PyTorch file"),
        (b"", "empty"),
    ],
)
def test_other_files_are_called_what_they_are(tmp_path, content, cause):
    (tmp_path / "3d-vae.pt").write_bytes(content)
    with pytest.raises(UserError, match=rf"3d-vae\.pt is .*{cause}"):
        read_tensors(tmp_path / "3d-vae.pt")


class TouchesOnLoad:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["pytorch", "old pytorch", "protocol 4"])
def test_pickled_code_does_not_run(tmp_path, kind):
    WRITERS[kind]({**TENSORS, "extra": TouchesOnLoad(tmp_path / "ran")}, tmp_path / "weights.pt")
    with pytest.raises(UserError, match="pickled objects"):
        read_tensors(tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()


class Hyperparameters(dict):
    pass


def test_a_training_checkpoints_tensors_load_and_nothing_in_it_runs(tmp_path):
    checkpoint = {
        "callbacks": {TouchesOnLoad: {"best": torch.ones(()), "hook": TouchesOnLoad(tmp_path / "ran")}},
        "hyper_parameters": Hyperparameters(config=OmegaConf.create({"a": [1]}), rate=np.float64(1)),
        "loops": [deque([1]), defaultdict(list, a=[1]), Namespace(path=tmp_path), {1}, np.ones(2)],
        "state_dict": OrderedDict(TENSORS, a=torch.nn.Parameter(TENSORS["a"]), state_dict={}),
    }
    torch.save(checkpoint, tmp_path / "last.ckpt")
    torch.testing.assert_close(read_tensors(tmp_path / "last.ckpt"), TENSORS, rtol=0, atol=0)

    checkpoint["state_dict"]["c"] = TouchesOnLoad(tmp_path / "ran")
    torch.save(checkpoint, tmp_path / "last.ckpt")
    with pytest.raises(UserError, match="pickled objects"):
        read_tensors(tmp_path / "last.ckpt")
    assert not (tmp_path / "ran").exists()


def test_a_training_checkpoint_in_the_older_format_is_refused(tmp_path):
    checkpoint = {"callbacks": TouchesOnLoad(tmp_path / "ran"), "state_dict": TENSORS}
    WRITERS["old pytorch"](checkpoint, tmp_path / "last.ckpt")
    with pytest.raises(UserError, match="pickled objects"):
        read_tensors(tmp_path / "last.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore:.*TorchScript")
def test_a_checkpoint_that_looks_like_torchscript_never_reaches_its_loader(tmp_path, monkeypatch):
    torch.save({"callbacks": Hyperparameters(), "state_dict": TENSORS}, tmp_path / "last.ckpt")
    with zipfile.ZipFile(tmp_path / "last.ckpt", "a") as archive:
        archive.writestr("last/constants.pkl", b"")  # the mark by which `torch.load` tells it
    calls = []
    monkeypatch.setattr(torch.jit, "load", lambda *args, **kwargs: calls.append(args))
    with pytest.raises(UserError):
        read_tensors(tmp_path / "last.ckpt")
    assert not calls

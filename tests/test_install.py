"""The project as others get it: from a wheel and from a git URL, away from the checkout."""

import os
import shutil
import site
import subprocess
import sys
import tomllib
from zipfile import ZipFile

import pytest
import torch
from packaging.requirements import Requirement

from sgm.data import read_video
from tests.helpers.paths import ROOT
from tests.helpers.reference import tiny_diffusers_model
from vae_modules import load_vae

NEWEST_PYTHON = "3.13"


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_package_is_listed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    sources = {path.parent.relative_to(ROOT / "sat") for path in (ROOT / "sat").rglob("*.py")}
    configs = {"vae_modules" / path.parent.relative_to(ROOT) for path in (ROOT / "configs").rglob("*.yaml")}
    assert set(listed) == {".".join(folder.parts) for folder in sources | configs}


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_samples(source, tmp_path):
    environment, work = tmp_path / "environment", tmp_path / "work"
    work.mkdir()
    run(sys.executable, "-m", "venv", environment)
    # The dependencies are borrowed. A folder named in a .pth file does not bring its editable installs.
    (next(environment.glob("lib/*/site-packages")) / "borrowed.pth").write_text(site.getsitepackages()[0])

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        requirement = f"{next(tmp_path.glob('*.whl'))}[train]"
    programs = environment / "bin"
    run(programs / "pip", "install", "--force-reinstall", "--no-deps", requirement)
    assert str(environment) in run(programs / "python", "-c", "import sgm; print(sgm.__file__)", cwd=work)

    run(
        programs / "train-video-vae",
        "--base",
        "configs/*.yaml",
        "args.train_iters=2",
        "args.save=run",
        cwd=work,
    )
    resume = "train(load_config(['configs/*.yaml'], ['args.train_iters=3', 'args.save=run'])).resumed_from"
    program = f"from sgm.config import load_config; from vae_modules import train; assert {resume} == 2"
    run(programs / "python", "-c", program, cwd=work)
    clip = ROOT / "tests" / "videos" / "clean.mp4"
    assert "PSNR" in run(
        programs / "sample-video", "--load", "run", "--input", clip, "--output", "out.mp4", cwd=work
    )
    assert read_video(work / "out.mp4")[0].shape == (3, 18, 64, 96)


@pytest.mark.full
def test_the_package_reconstructs_on_the_newest_python_with_the_newest_dependencies(tmp_path):
    python = os.environ.get("NEWEST_PYTHON", f"python{NEWEST_PYTHON}")
    command = ["env", f"PYENV_VERSION={NEWEST_PYTHON}", python, "-m", "venv", tmp_path / "environment"]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip(f"needs python{NEWEST_PYTHON} on the PATH, or its path in NEWEST_PYTHON")
    programs = tmp_path / "environment" / "bin"
    run(sys.executable, "-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    run(programs / "pip", "install", next(tmp_path.glob("*.tar.gz")))

    tiny_diffusers_model("wan21").save_pretrained(tmp_path / "model")
    clip = ROOT / "tests" / "videos" / "clean.mp4"
    flags = ("--load", "model", "--input", clip, "--output", "out.mkv", "--lossless", "--dtype", "float32")
    run(programs / "sample-video", *flags, cwd=tmp_path)
    with torch.no_grad():
        (expected,) = torch.cat(
            list(load_vae(tmp_path / "model").reconstruct_stream([read_video(clip)[0][None]])), 2
        )
    assert (read_video(tmp_path / "out.mkv")[0] - expected).abs().max() < 2 / 127
    shutil.rmtree(tmp_path / "environment")  # several GB with PyTorch's CUDA build


@pytest.mark.full
def test_the_package_builds_without_a_compiler(tmp_path, monkeypatch):
    for name in ("CC", "CXX"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    names = ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    assert "sgm/kernels/cpu/backend.py" in names
    assert not [name for name in names if name.endswith(".so")]


def test_triton_is_asked_for_only_on_linux():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [
        *project["optional-dependencies"]["train"],
        *(ROOT / "requirements.txt").read_text().splitlines(),
    ]
    wanted = [Requirement(line.split("#")[0]) for line in lines if line.startswith("triton")]
    assert [
        each.marker.evaluate({"sys_platform": name}) for each in wanted for name in ("linux", "win32")
    ] == [True, False] * 2


@pytest.mark.full
def test_the_pinned_requirements_resolve_with_the_cuda_build_of_torch(tmp_path):
    # `===` leaves out a local build such as 2.13.0+cpu.
    pins = tmp_path / "requirements.txt"
    pins.write_text((ROOT / "requirements.txt").read_text().replace("torch==", "torch==="))
    assert "Would install" in run(
        sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", "-r", pins
    )

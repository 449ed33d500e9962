"""The project as others get it: from a wheel and from a git URL, away from the checkout."""

import site
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from sgm.data import read_video

ROOT = Path(__file__).parents[1]


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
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
    clip = ROOT / "tests" / "videos" / "clean.mp4"
    assert "PSNR" in run(
        programs / "sample-video", "--load", "run", "--input", clip, "--output", "out.mp4", cwd=work
    )
    assert read_video(work / "out.mp4")[0].shape == (3, 18, 64, 96)

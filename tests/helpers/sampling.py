import torch

from sgm.data import read_video, write_video
from tests.helpers.paths import VIDEOS
from vae_modules.commands.sample import sample

CLEAN = VIDEOS / "clean.mp4"
ONE_LEVEL = 2 / 255 + 1e-4  # rounding to 8 bits can fall either way


def command_line(*words, **flags):
    """`side_by_side=True` is --side-by-side, and `scaled=False` is --no-scaled."""
    line = [str(word) for word in words]
    for name, value in flags.items():
        flag = name.replace("_", "-")
        line += (
            [f"--{flag}"]
            if value is True
            else [f"--no-{flag}"]
            if value is False
            else [f"--{flag}", str(value)]
        )
    return line


def run(*words, **flags):
    sample(command_line(*words, **flags))


def make_clip(path, frames=9, height=16, width=24, seed=0):
    noise = torch.rand(3, frames, height, width, generator=torch.Generator().manual_seed(seed))
    write_video(path, noise * 2 - 1, 24, lossless=True)
    return path


def frames_of(path):
    return read_video(path)[0]


def assert_shows(path, expected):
    torch.testing.assert_close(frames_of(path), expected.clamp(-1, 1).float(), rtol=0, atol=ONE_LEVEL)


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

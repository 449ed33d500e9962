from pathlib import Path

import numpy as np
import pytest
import torch

from sgm.data import VideoWriter, write_video
from sgm.errors import UserError
from tests.helpers.media import as_frames, decoded, noise


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize(("pattern", "last"), [("%05d.png", "00003.png"), ("take 2.%d.TIF", "take 2.3.TIF")])
def test_frames_appear_together(tmp_path, pattern, last):
    folder = tmp_path / "new" / "frames"
    with VideoWriter(folder / pattern, 24) as writer:
        for frames in as_frames(noise(3)).split(2, dim=1):
            writer.write(frames)
        writer.finish()
        assert not folder.exists()
    files = sorted(folder.iterdir())
    assert files[-1].name == last and list(folder.parent.iterdir()) == [folder]
    assert np.array_equal([decoded(file)[0].to_ndarray() for file in files], noise(3))


def test_a_shorter_sequence_replaces_all_of_a_longer_and_nothing_else(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    others = {"notes.txt": b"a", "00001.exr": b"b", "plate_00004.png": b"c"}
    for name, data in others.items():
        Path(name).write_bytes(data)
    write_video("%05d.png", as_frames(noise(5)), 24)
    write_video("%05d.png", as_frames(noise(2, seed=1)), 24)
    found = contents(Path())
    assert set(found) == {*others, "00001.png", "00002.png"} and others.items() <= found.items()
    assert np.array_equal(decoded("00002.png")[0].to_ndarray(), noise(2, seed=1)[1])


@pytest.mark.parametrize("name", ["01001.png", "20240101.png", "1.png", "00001.PNG"])
def test_a_stray_file_that_fits_the_pattern_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    with pytest.raises(UserError, match=f"{name} is named like a frame"):
        write_video(tmp_path / "%05d.png", as_frames(noise(2)), 24)
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("folder", [".", "new"])
def test_a_bad_frame_leaves_all_as_it_was(tmp_path, folder):
    write_video(tmp_path / "%05d.png", as_frames(noise(2)), 24)
    before = contents(tmp_path)
    with pytest.raises(UserError, match="non-finite"), VideoWriter(tmp_path / folder / "%05d.png", 24) as out:
        out.write(torch.zeros(3, 3, 8, 8))
        out.write(torch.full((3, 1, 8, 8), torch.nan))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("failing", range(5))
def test_a_rename_that_fails_is_undone(tmp_path, monkeypatch, failing):
    write_video(tmp_path / "%05d.png", as_frames(noise(2)), 24)
    before = contents(tmp_path)
    calls, rename = iter(range(99)), Path.rename

    def flaky(old, new):
        if next(calls) == failing:
            raise PermissionError(13, "in use")
        return rename(old, new)

    monkeypatch.setattr(Path, "rename", flaky)
    with pytest.raises(UserError, match="in use"):
        write_video(tmp_path / "%05d.png", as_frames(noise(3, seed=1)), 24)
    assert contents(tmp_path) == before


def test_a_file_in_place_of_the_folder_stays(tmp_path):
    (tmp_path / "frames").write_bytes(b"mine")
    with pytest.raises(UserError, match="Cannot write"):
        write_video(tmp_path / "frames" / "%05d.png", as_frames(noise(2)), 24)
    assert contents(tmp_path) == {"frames": b"mine"}


@pytest.mark.parametrize("name", ["my%20dog.png", "100%done.png", "%d0%b0.png"])
def test_other_per_cent_signs_are_part_of_a_name(tmp_path, name):
    write_video(tmp_path / name, as_frames(noise(1)), 24)
    assert list(contents(tmp_path)) == [name]

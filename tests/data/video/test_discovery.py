import os
import unicodedata

import pytest

from sgm.data import find_videos, list_latents
from sgm.errors import UserError

NAMES = ["clips/a b.mp4", "clips/café 100%.MOV", 'clips/it\'s "视频".webm']
LIST = "\n".join(NAMES) + "\n"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return [folder / name for name in names]


def test_folders_are_searched_in_natural_order(tmp_path):
    wanted = touch(tmp_path, "2.MP4", "10.mkv", "Photo.JPG", "a/b/c.ts", "a/x.mp4/inner.gif", "b/c.ts")
    touch(tmp_path, "._2.MP4", ".hidden.mp4", ".cache/c.mp4", "notes.txt", "a/captions.json")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert find_videos(tmp_path) == wanted
    assert find_videos([str(wanted[1]), tmp_path]) == [wanted[1], wanted[0], *wanted[2:]]


@pytest.mark.parametrize(
    ("names", "is_one_video"),
    [
        (["1.png", "2.png", "10.png"], True),
        (["take2_0001.jpg", "take2_0005.JPG"], True),
        (["0.png", "33.png", "67.png", "100.png"], True),
        (["IMG_0001.jpg", "IMG_0002.jpg", "IMG_0003.jpg"], True),
        (["IMG_0001.jpg", "IMG_0057.jpg", "IMG_0212.jpg"], False),
        (["IMG_0001.jpg", "IMG_0002.jpg", "IMG_0004.jpg"], False),
        (["DSC00001.JPG", "DSC00057.JPG"], False),
        (["cat3.png", "cat4.png", "cat19.png", "cat50.png"], False),
        (["01.png", "1.png"], False),
        (["1.png"], False),
        (["cat.png", "dog.png"], False),
        (["cat1.png", "dog2.png"], False),
        (["1.png", "2.jpg"], False),
        (["1.mp4", "2.mp4"], False),
        (["1.png", "2.png", "3.mp4"], False),
    ],
)
def test_numbered_frames_or_stills(tmp_path, names, is_one_video):
    files = touch(tmp_path / "shot", *names)
    touch(tmp_path / "shot", "caption.txt")
    assert find_videos(tmp_path) == ([tmp_path / "shot"] if is_one_video else files)
    assert find_videos(tmp_path, frame_folders=False) == files


@pytest.mark.parametrize(
    "content",
    [
        LIST.encode(),
        LIST.replace("\n", "\r\n").encode("utf-8-sig"),
        LIST.replace("\n", "\r").encode(),
        LIST.encode("utf-16"),
        ("# favourites\n\n  " + LIST.replace("\n", " \t\n\n")).encode(),
        "\n".join(f'"{name}"' for name in NAMES).replace("/", "\\").encode(),
        unicodedata.normalize("NFD", LIST).encode(),
        b"clips",
    ],
    ids=["plain", "crlf-bom", "cr", "utf16", "blanks", "windows", "decomposed", "folder"],
)
def test_list_files_as_people_save_them(tmp_path, content):
    wanted = touch(tmp_path, *NAMES)
    (tmp_path / "list.TXT").write_bytes(content)
    assert find_videos([tmp_path / "list.TXT"]) == wanted


def test_a_list_keeps_absolute_paths_and_missing_videos(tmp_path):
    (tmp_path / "list.txt").write_text("/elsewhere/a.mp4\n../b.mp4\n")
    assert [str(path) for path in find_videos(tmp_path / "list.txt")] == [
        "/elsewhere/a.mp4",
        f"{tmp_path}/../b.mp4",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"a.mp4\nb.mp4 a cat on a mat\n", "line 2.*one path a line"),
        ("a.mp4\ncafé.mp4".encode("cp1252"), "line 2.*UTF-8"),
        (b"\n\n", "holds no videos"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_bad_lists(tmp_path, content, cause):
    (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(UserError, match=rf"list\.txt.*{cause}"):
        find_videos(tmp_path / "list.txt")


def test_a_folder_that_cannot_be_listed_is_refused_unless_it_is_the_systems(tmp_path, monkeypatch):
    wanted, scandir = touch(tmp_path, "disk/a.mp4", "disk/lost+found/b.mp4", "locked/c.mp4")[:1], os.scandir

    def as_a_plain_user(folder):
        if folder.name in ("lost+found", "locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", as_a_plain_user)
        assert find_videos(tmp_path / "disk") == wanted
        for search in (find_videos, list_latents):
            with pytest.raises(UserError, match="locked: Permission denied"):
                search(tmp_path)


def test_sources_without_videos(tmp_path):
    for sources, cause in [
        (tmp_path / "typo", "does not exist"),
        (tmp_path, "holds no videos"),
        ([], "No videos"),
    ]:
        with pytest.raises(UserError, match=cause):
            find_videos(sources)

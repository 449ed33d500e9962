import gzip
import io
import tarfile

import pytest
import torch
import webdataset

from sgm.data import ClipDataset, find_videos, list_videos, load_batches, read_video
from sgm.errors import UserError
from tests.helpers.media import encode, numbered
from tests.helpers.paths import VIDEOS


def write_shard(path, samples):
    with path.open("wb") as file, webdataset.TarWriter(file) as shard:
        for sample in samples:
            shard.write(sample)
    return path


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Four videos in loose/, and the same in two shards."""
    folder = tmp_path_factory.mktemp("shards")
    videos = [encode(folder / f"loose/{i}.mp4", numbered(400)[100 * i : 100 * i + 30]) for i in range(4)]
    extras = [{"txt": "a cat"}, {"json": {"Caption": "a dog"}}, {"json": {"width": 4}}, {"jpg": b"thumbnail"}]
    samples = [{"__key__": f"k/{i}", "mp4": videos[i].read_bytes(), **extras[i]} for i in range(4)]
    write_shard(folder / "s-08.tar", samples[:3])
    write_shard(folder / "s-09.tar", samples[3:])
    return folder


def test_a_pattern_gives_each_samples_video_and_caption(folder):
    files = list_videos(folder / "s-{08..09}.tar", captions=True)
    assert [(file.name, file.caption) for file in files] == [
        ("s-08.tar/k/0.mp4", "a cat"),
        ("s-08.tar/k/1.mp4", "a dog"),
        ("s-08.tar/k/2.mp4", ""),
        ("s-09.tar/k/3.mp4", ""),
    ]


def test_training_on_shards_is_training_on_their_files_on_any_number_of_ranks(folder):
    options = {"num_frames": 5, "size": 16, "horizontal_flip": True}
    expected = next(load_batches(ClipDataset(folder / "loose", **options), 0, 10))[0]
    shards = ClipDataset(folder / "s-{08,09}.tar", **options)
    resumed = [next(load_batches(shards, 4, 3, rank, 2, workers=rank))[0] for rank in range(2)]
    assert torch.equal(torch.cat(resumed), expected[4:])


def test_every_kind_of_file_reads_in_a_shard_as_it_does_loose(tmp_path):
    names = ["phone portrait.MOV", "odd_85x49.webm", "xvid_cut.avi", "stereo_then_5_1.ts", "no_delays.gif"]
    names += ["still_gray.png", "tiled_photo.jpg", "animated.webp"]
    with tarfile.open(tmp_path / "a,b%d.tar", "w") as shard:
        for name in [*names, "cut_short.mp4"]:
            shard.add(VIDEOS / name, f"./{name}")
    *members, cut = find_videos(tmp_path)
    for name, member in zip(names, members, strict=True):
        (frames, fps), expected = read_video(member), read_video(VIDEOS / name)
        assert torch.equal(frames, expected[0]) and fps == expected[1], name
    with pytest.raises(UserError, match=r"tar/cut_short\.mp4 is cut short"):
        read_video(cut)


def test_names_stay_within_the_shard_and_hidden_files_and_links_are_handled(tmp_path):
    with tarfile.open(tmp_path / "s.tar", "w") as shard:
        for name in ("../../up.mp4", "/root.mp4", "._root.mp4", ".git/x.mp4"):
            shard.add(VIDEOS / "clean.mp4", name)
        link = tarfile.TarInfo("copy.mp4")
        link.type, link.linkname = tarfile.LNKTYPE, "root.mp4"
        shard.addfile(link)
    files = list_videos(tmp_path / "s.tar")
    assert [file.name for file in files] == ["s.tar/up.mp4", "s.tar/root.mp4", "s.tar/copy.mp4"]
    assert files[2].path.read_bytes() == (VIDEOS / "clean.mp4").read_bytes()


def write_files(path, names):
    """Each file holds its place and its name."""
    with tarfile.open(path, "w") as shard:
        for place, name in enumerate(names):
            content, header = f"{place} {name}".encode(), tarfile.TarInfo(name)
            header.size = len(content)
            shard.addfile(header, io.BytesIO(content))
    return path


def samples_in(path):
    return [(file.path.read_bytes(), file.caption) for file in list_videos(path, captions=True)]


@pytest.mark.parametrize(
    "names",
    [
        "a.MP4 a.TXT b.Txt b.mp4",
        "0.mp4 0.txt 1.mp4 1.txt 0.mp4 0.txt 1.txt 1.mp4 0~1.mp4 0.mp4",
        "0.mp4 1.mp4 0.mp4 0.txt",
        "__meta__/x.mp4 v1.0/a.mp4 README v1.0/a.txt a.mp4",
    ],
)
def test_samples_are_those_of_webdataset(names, tmp_path):
    path = write_files(tmp_path / "s.tar", names.split())
    with path.open("rb") as file:
        files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
        samples = list(webdataset.tariterators.group_by_keys(files))
    assert samples_in(path) == [(sample["mp4"], sample.get("txt", b"").decode()) for sample in samples]
    assert len({file.name for file in list_videos(path)}) == len(samples)


def test_an_unsorted_archive_keeps_its_captions_and_a_doubled_file_is_refused(tmp_path):
    path = write_files(tmp_path / "s.tar", ["b.txt", "a.mp4", "b.mp4", "a.txt"])
    assert samples_in(path) == [(b"1 a.mp4", "3 a.txt"), (b"2 b.mp4", "0 b.txt")]
    write_files(path, ["a.jpg", "b.mp4", "a.txt", "c.mp4", "a.mp4"])
    assert (b"4 a.mp4", "2 a.txt") in samples_in(path)
    write_files(path, ["a.txt", "b.mp4", "a.mp4", "c.mp4", "a.txt"])  # either could be another sample's
    assert (b"2 a.mp4", "") in samples_in(path)
    with pytest.raises(UserError, match=r"a\.mp4 twice in one sample"):
        find_videos(write_files(path, ["a.mp4", "a.txt", "a.mp4"]))


def test_shards_beside_loose_files_are_left_out_only_if_they_are_copies(tmp_path):
    for name in ("a.mp4", "checkpoint.pth.tar"):
        (tmp_path / name).write_text("0 clips/a.mp4")
    write_files(tmp_path / "s.tar", ["clips/a.mp4", "clips/a.txt"])
    assert find_videos(tmp_path) == [tmp_path / "a.mp4"]
    for names in (["clips/a.mp4", "b.mp4"], ["other clips/a.mp4"]):
        write_files(tmp_path / "s.tar", names)
        with pytest.raises(UserError, match=f"both loose files and others in shards, such as .*{names[-1]}"):
            find_videos(tmp_path)


def test_the_caption_column_is_a_key_of_the_json(tmp_path):
    path = write_shard(
        tmp_path / "s.tar", [{"__key__": "a", "mp4": b"x", "txt": "short", "json": {"long": "a cat"}}]
    )
    assert list_videos(path, captions=True, caption_column="long")[0].caption == "a cat"


def test_a_long_shard_is_listed_once_until_it_changes(tmp_path, monkeypatch):
    def shard(count):
        return write_shard(tmp_path / "s.tar", [{"__key__": str(i), "mp4": b"x"} for i in range(count)])

    listed = find_videos(shard(300))
    with monkeypatch.context() as patch:
        patch.delattr(tarfile, "open")
        assert find_videos(tmp_path / "s.tar") == listed
    assert len(find_videos(shard(310))) == 310


def test_shards_that_cannot_be_read_say_why(folder, tmp_path):
    whole, path = (folder / "s-08.tar").read_bytes(), tmp_path / "s.tar"
    with tarfile.open(folder / "s-08.tar") as shard:
        third = shard.getmembers()[2]
    for content in (whole[: third.offset], whole[: third.offset_data + 9], gzip.compress(whole)):
        path.write_bytes(content)
        with pytest.raises(UserError, match=r"s\.tar is not a whole, uncompressed tar"):
            find_videos(path)
    for source, cause in [
        (path.rename(tmp_path / "s.tar.gz"), "compressed"),
        (folder / "s-{08..10}.tar", r"s-10\.tar does not exist"),
        (folder / "s-{0..999999999999}.tar", "more than 1,000,000 names"),
    ]:
        with pytest.raises(UserError, match=cause):
            find_videos(source)

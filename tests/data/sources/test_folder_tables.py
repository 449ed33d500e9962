"""A folder's metadata table gives its videos their captions and spans."""

import pytest

from sgm.data import list_videos
from sgm.errors import UserError


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def captions_in(folder, **options):
    return {file.name: file.caption for file in list_videos(folder, captions=True, **options)}


@pytest.mark.parametrize("root", [".", "../{name}", "{path}"])
def test_each_table_describes_the_videos_below_it(root, tmp_path, monkeypatch):
    fill(
        tmp_path, dict.fromkeys(["a.mp4", "b.mp4", "c.mp4", "x/y/d.mp4", "photos/1.png", "photos/2.png"], "")
    )
    top = "file_name,text,start,end\na.mp4,first,0,1\na.mp4,second,1,2\nx/y/d.mp4,deep\ndeleted.mp4,gone\n"
    photos = '{"file_name": "1.png", "text": "a photo"}'
    fill(
        tmp_path, {"metadata.csv": top, "photos/metadata.jsonl": photos, "a.txt": "whole", "b.TXT": "beside"}
    )
    monkeypatch.chdir(tmp_path)
    root = root.format(name=tmp_path.name, path=tmp_path)
    expected = {
        "a.mp4@0-1": "first",
        "a.mp4@1-2": "second",
        "b.mp4": "beside",
        "c.mp4": "",
        "photos/1.png": "a photo",
        "photos/2.png": "",
        "x/y/d.mp4": "deep",
    }
    assert captions_in(root) == expected
    assert [file.name for file in list_videos(root)] == list(expected)


def test_a_table_and_a_text_file_that_differ_need_a_choice(tmp_path):
    fill(tmp_path, {"a.mp4": "", "a.txt": "a dog", "metadata.csv": "video,prompt\na.mp4,a cat\n"})
    with pytest.raises(UserError, match=r"different captions, in .*metadata\.csv and its \.txt file"):
        captions_in(tmp_path)
    assert captions_in(tmp_path, caption_column="prompt") == {"a.mp4": "a cat"}


@pytest.mark.parametrize(
    ("table", "cause"),
    [("clip,text\na.mp4,x\n", "path_column"), ("path,text\nvideos/a.mp4,x\n", "names none of the videos")],
)
def test_a_table_that_does_not_fit_is_refused_only_where_it_matters(table, cause, tmp_path):
    fill(tmp_path, {"a.mp4": "", "metadata.csv": table})
    with pytest.raises(UserError, match=f"{cause}.*rename it"):
        captions_in(tmp_path)
    assert [file.name for file in list_videos(tmp_path)] == ["a.mp4"]

    fill(tmp_path, {"metadata.csv": table.replace("text", "end").replace(",x", ",2")})
    with pytest.raises(UserError, match=cause):
        list_videos(tmp_path)


def test_a_caption_column_without_a_table_is_refused(tmp_path):
    fill(tmp_path, {"a.mp4": ""})
    with pytest.raises(UserError, match="No video has a caption under 'title'"):
        captions_in(tmp_path, caption_column="title")

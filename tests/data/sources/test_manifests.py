import datetime
import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from sgm.data import ClipDataset, find_videos, list_videos
from sgm.data.sources.entries import MAX_CAPTION, MAX_ROW
from sgm.errors import UserError

ROWS = [
    ("clips/a b.mp4", 'a "red", round;\nball', 1.5, 3723.25),
    ("clips/café.mov", "007", 0, math.inf),
    ("clips/c.mp4", "=1+1", 0, 2),
    ("clips/d.mp4", "", 0, math.inf),
]
CSV = """path,caption,start,end
clips/a b.mp4,"a ""red"", round;
ball",1.5,1:02:03.25
clips/café.mov,007,,
clips/c.mp4,=1+1,0,2
clips/d.mp4,,,
"""
SEMICOLONS = CSV.replace(",", ";").replace('""; round', '"", round')
OBJECTS = [
    {"video": "clips/a b.mp4", "prompt": ROWS[0][1], "start": 1.5, "end": "1:02:03.25", "tags": {"a": [1]}},
    {"Video": "clips/café.mov", "text": "007", "start": None},
    {"file_name": "clips/c.mp4", "caption": "=1+1", "start": math.nan, "end": 2},
    {"path": "clips/d.mp4", "caption": None},
]


def rows_of(path, **columns):
    files = list_videos(path, captions=True, **columns)
    return [(file.path.relative_to(path.parent).as_posix(), file.caption, *file.span) for file in files]


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


TABLES = {
    "plain.csv": CSV,
    "excel.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "german.csv": SEMICOLONS.replace("1.5", "1,5"),
    "unicode text.tsv": CSV.replace(",", "\t").replace('""\t round', '"", round').encode("utf-16"),
    "headers.csv": CSV.replace("path,caption,start,end", " File Name ,TEXT,Start,End"),
    "titled.csv": "sep=;\nVideo;;;\nOur clips, 2026\n;;;\n" + SEMICOLONS,
    "gaps.csv": CSV.replace("\nclips/c", "\n\n,,,\n# a note\n# clips/e.mp4,,,\nclips/c") + ",,,\n\n",
    "joined.csv": CSV.replace("clips/d", "path,caption,start,end\nclips/d"),
    "indexed.csv": ",kind," + CSV.replace("\nclips", "\n7,video,clips").replace(",end", ",end,,"),
    "windows.csv": CSV.replace("clips/", ".\\clips\\"),
    "padded.csv": CSV.replace('ball"', 'ball" ').replace("007", '"007"\t'),
    "times.csv": CSV.replace("start,end", "start_time,end_time"),
    "units.csv": CSV.replace("start,end", "Start Time (seconds),stopSec,Start Frame"),
    "others.csv": CSV.replace("start,end", "start,end,start_time,media_path,filename,duration"),
    "dataset.json": json.dumps(OBJECTS, indent=2).replace("file_name", "media_path"),
    "lines.json": "\n".join(map(json.dumps, OBJECTS)),
    "lines.jsonl": "\r\n\n".join(map(json.dumps, OBJECTS)).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_the_same_rows_however_it_was_saved(name, tmp_path):
    (tmp_path / "clips").mkdir()
    for path, *_ in ROWS:
        (tmp_path / path).touch()
    assert rows_of(write(tmp_path / name, TABLES[name])) == ROWS


def test_parquet_with_times_of_its_own_types(tmp_path):
    paths, captions, *_ = zip(*ROWS, strict=True)
    table = {
        "frames": [b"unused"] * 5,
        "Video_Path": [*paths, None],
        "caption": [*captions[:3], None, None],
        "start": [datetime.timedelta(seconds=1.5), None, None, None, None],
        "end": [datetime.time(1, 2, 3, 250000), None, datetime.time(0, 0, 2), None, None],
    }
    pyarrow.parquet.write_table(pyarrow.table(table), tmp_path / "m.parquet")
    assert rows_of(tmp_path / "m.parquet") == ROWS

    pyarrow.parquet.write_table(pyarrow.table({"video": [{"bytes": b"x"}]}), tmp_path / "m.parquet")
    with pytest.raises(UserError, match="column 'video' holds struct"):
        find_videos(tmp_path / "m.parquet")


MISTAKES = [
    ("m.csv", "a.mp4,a cat\n", "line 1: None of the columns.*header"),
    ("m.csv", "path,Video\na.mp4,b.mp4\n", "'path' and 'Video' could each be the path"),
    ("m.csv", "path,text,prompt\na.mp4,b,c\n", "could each be the caption"),
    ("m.csv", "path,caption\na.mp4,a cat, asleep\n", "line 2: .*more than the header's 2 cells"),
    ("m.csv", 'path,caption\na.mp4,x\nb.mp4,"a cat\nc.mp4,y\n', "line 3: .*quotation marks"),
    ("m.csv", "path,caption\n,a cat\n", "line 2: The path is empty"),
    ("m.csv", "path\nhttps://example.com/a.mp4\n", "line 2: .*Download"),
    ("m.csv", "path,end\na.mp4,2\nTotal,2\n", "line 3: 'Total' does not exist"),
    ("m.csv", "path,start\na.mp4,soon\n", "line 2: The start 'soon' is not a time"),
    ("m.csv", "path,start\na.mp4,-1\n", "not a time"),
    ("m.csv", "path,end\na.mp4,0:75:00\n", "not a time"),
    ("m.csv", 'path,start\na.mp4,"1,234"\n', "1,234 is ambiguous"),
    ("m.csv", "path,start,end\na.mp4,5,3\n", r"line 2: The end \(3 s\) must be after"),
    ("m.csv", "path\na.mp4\ncafé.mp4\n".encode("cp1252"), "line 3: .*UTF-8"),
    ("m.csv", "path,caption\n", "holds no videos"),
    ("m.csv", f"path,caption\na.mp4,{'x' * (MAX_CAPTION + 1)}\n", "line 2: .*limit is 65,536"),
    ("m.csv", 'path,notes\na.mp4,"' + "x\n" * MAX_ROW, "line 2: .*limit of 1,048,576"),
    ("m.jsonl", '{"path": "a.mp4"}\n{"path": "b', "line 2: This is not JSON"),
    ("m.jsonl", '["a.mp4"]', "not an object"),
    ("m.jsonl", '{"path": "a.mp4", "path": "b.mp4"}', "could each be the path"),
    ("m.jsonl", '{"path": "a.mp4", "caption": ["a", "b"]}', "one piece of text"),
    ("m.jsonl", '{"path": "a.mp4", "start": true}', "not a time"),
    ("m.jsonl", "[" * 100_000, "not JSON"),
    ("m.json", '[{"path": "a.mp4"}, {"clip": "b.mp4"}]', "row 2: None of the columns.*path_column"),
    ("m.json", '[{"path": "a.mp4"},]', "line 1 column 20"),
    ("m.csv", "path,start_frame,end_frame\na.mp4,0,9\n", "'start_frame' looks like part of a span"),
    ("m.csv", "path,start,End (ms)\na.mp4,0,900\n", r"'End \(ms\)' looks like"),
    ("m.csv", "path,start,duration\na.mp4,1,2\n", "'duration' looks like"),
    ("m.csv", "path,end,duration\na.mp4,3,2\n", "line 1: The column 'duration' looks like"),
    ("m.json", '[{"path": "a.mp4", "cut": [0, 90]}]', "'cut' looks like"),
    ("m.csv", 'path,caption\na.mp4,"Hello" she said\n', 'line 2: .*quotation mark within it as ""'),
    ("m.csv", "path,start,finish\na.mp4,1,2\n", "'finish' looks like"),
    ("m.csv", "path,starting_time\na.mp4,1\n", "'starting_time' looks like"),
    ("m.csv", "path,from,to\na.mp4,1,2\n", "'from' looks like"),
    ("m.jsonl", '{"path": "a.mp4", "timestamp": [0, 2]}', "'timestamp' looks like"),
    ("m.csv", 'path,caption\na.mp4,"a cat\nb.mp4,"a dog" \n', "line 2: .*quotation marks"),
    ("m.csv", "caption,path\n#sunset,gone\n", "line 2: 'gone' does not exist"),
    ("m.parquet", "path\na.mp4\n", "is not a .parquet file"),
    ("m.xlsx", "PK", "Save it as CSV"),
]


@pytest.mark.parametrize(("name", "content", "cause"), MISTAKES, ids=[cause for *_, cause in MISTAKES])
def test_a_table_that_is_wrong_or_ambiguous_says_where_and_why(name, content, cause, tmp_path):
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        find_videos(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl", "list.txt"])
def test_an_endless_row_is_refused_without_reading_it(name, tmp_path):
    with write(tmp_path / name, "path").open("r+b") as file:
        file.truncate(2**40)  # sparse
    with pytest.raises(UserError, match="line 1: The row is above the limit"):
        find_videos(tmp_path / name)


def test_a_caption_at_the_limit_is_kept(tmp_path):
    caption = "é" * MAX_CAPTION
    assert rows_of(write(tmp_path / "m.csv", f"path,caption\na.mp4,{caption}\n"))[0][1] == caption


def test_spans_of_one_video_stay_apart_and_a_repeated_row_counts_once(tmp_path):
    table = write(tmp_path / "m.csv", "path,text,start,end\na.mp4,,0,1.5\na.mp4,y,1.5,\n./a.mp4,x,0,1.5\n")
    files = list_videos(table, captions=True)
    assert [(file.name, file.caption) for file in files] == [("a.mp4@0-1.5", "x"), ("a.mp4@1.5-", "y")]

    write(table, "path,text\na.mp4,x\na.mp4,y\n")
    with pytest.raises(UserError, match=r"a\.mp4 is named twice, with different captions"):
        list_videos(table, captions=True)
    assert find_videos(table) == [tmp_path / "a.mp4"]


def test_folders_take_captions_from_text_files_and_captioned_photos_are_not_frames(tmp_path):
    for name in ("a.mp4", "b.mp4", "photos/1.png", "photos/2.png", "shot/1.png", "shot/2.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    write(tmp_path / "a.txt", " a cat\r\nasleep\r\n".encode("utf-8-sig"))
    write(tmp_path / "photos/2.txt", "a dog")
    write(tmp_path / "shot.txt", "a pan")
    captions = {file.name: file.caption for file in list_videos(tmp_path, captions=True)}
    assert captions == {
        "a.mp4": "a cat\nasleep",
        "b.mp4": "",
        "photos/1.png": "",
        "photos/2.png": "a dog",
        "shot": "a pan",
    }

    write(tmp_path / "b.txt", "x" * (MAX_CAPTION + 1))
    problems = {file.name: file.problem for file in list_videos(tmp_path, captions=True) if file.problem}
    assert list(problems) == ["b.mp4"] and "captions=False" in problems["b.mp4"]
    assert not any(file.problem for file in list_videos(tmp_path))


def test_columns_that_bound_no_clip_are_ignored(tmp_path):
    table = write(
        tmp_path / "m.csv", "path,duration,num_frames,end_image,start_date,segment_id\na.mp4,2,9,b,c,d"
    )
    assert rows_of(table) == [("a.mp4", "", 0, math.inf)]


def test_a_caption_may_start_with_a_hashtag(tmp_path):
    (tmp_path / "frames1").mkdir()
    table = write(tmp_path / "m.csv", "caption,path\n# from Monday, unchecked\n#sunset,frames1\n")
    assert rows_of(table) == [("frames1", "#sunset", 0, math.inf)]


@pytest.mark.parametrize("name", ["m.csv", "m.json", "m.parquet"])
def test_any_columns_can_be_named(name, tmp_path):
    row = {"path": "old.mp4", "Clip": "a.mp4", "text": "x", "prompt": "y", "long text": "a cat"}
    table = tmp_path / name
    if name == "m.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), table)
    else:
        write(table, json.dumps([row]) if name == "m.json" else f"{';'.join(row)}\n{';'.join(row.values())}")
    columns = {"path_column": "clip", "caption_column": "long text"}
    assert rows_of(table, **columns) == [("a.mp4", "a cat", 0, math.inf)]
    assert find_videos(table, **columns) == ClipDataset(table, **columns).paths == [tmp_path / "a.mp4"]
    for column in columns:
        with pytest.raises(UserError, match=f"'typo'. Check `{column}`"):
            find_videos(table, **columns | {column: "typo"})

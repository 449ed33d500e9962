import json

import pytest

from sgm.io.reports import is_report, read_report, write_report

CONTENT = {"rows": [{"name": "caf\udce9"}, {"name": "x" * 500}], "failed": [], "count": 2}


def test_a_report_is_plain_json(tmp_path):
    write_report(tmp_path / "r.json", "ours", CONTENT, version=3)
    expected = {"format": "ours", "version": 3, **CONTENT}
    assert (
        json.loads((tmp_path / "r.json").read_text()) == read_report(tmp_path / "r.json", "ours") == expected
    )
    assert read_report(tmp_path / "r.json", "theirs") is None


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_a_report_is_known_however_it_is_laid_out_and_wherever_it_is_cut(indent, tmp_path):
    path = tmp_path / "r.json"
    data = json.dumps({"format": "ours", "version": 1, **CONTENT}, indent=indent).encode()
    for length in range(len(data) + 1):
        for remnant in (data[:length], data[:length].ljust(len(data), b"\0")):
            path.write_bytes(remnant)
            assert is_report(path, ["ours"]), remnant


@pytest.mark.parametrize(
    "data",
    [
        b"{}",
        b"[1, 2",
        b"a note",
        b'{"format": "theirs"}',
        b'{"audio": "a.wav"}\n{"audio": "b.wav"}\n',
        b'{"text": "' + b"x" * 1000 + b'"}',
        '{"format": "ours"}'.encode("utf-16-le"),
    ],
)
def test_other_files_are_not_reports(data, tmp_path):
    (tmp_path / "r.json").write_bytes(data)
    assert not is_report(tmp_path / "r.json", ["ours"])

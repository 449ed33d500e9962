"""Files that fail show in the exit status, and reports name no folder outside the input."""

import json

import pytest

from sgm.errors import UserError
from tests.helpers.sampling import files_in, make_clip, run

PRIVATE = "home/ann/secret clients"


@pytest.fixture
def private(tmp_path, monkeypatch):
    """Four videos, of which one is empty, and one has a caption that is not UTF-8."""
    monkeypatch.chdir(tmp_path)
    folder = tmp_path / PRIVATE / "x"
    for name in ("a.mp4", "b.mp4", "sub/c.mp4"):
        make_clip(folder / name, frames=1)
    (folder / "sub/empty.mp4").touch()
    (folder / "sub/c.txt").write_bytes("café".encode("cp1252"))
    return folder


@pytest.mark.parametrize("is_absolute", [False, True])
def test_encode_does_the_rest_and_lists_the_failures(is_absolute, model, private, tmp_path):
    flags = {"task": "encode", "load": model, "input": private if is_absolute else f"{PRIVATE}/x"}
    with pytest.raises(UserError, match="2 of 4 files failed"):
        run(output="public", **flags)
    assert files_in(tmp_path / "public") == ["a.mp4.safetensors", "b.mp4.safetensors", "manifest.json"]
    assert json.loads((tmp_path / "public/manifest.json").read_text())["failed"] == [
        {"source": "sub/c.mp4", "reason": "sub/c.txt, line 1, is not UTF-8 text. Save the file as UTF-8."},
        {"source": "sub/empty.mp4", "reason": "sub/empty.mp4 is empty. Download or copy it again."},
    ]
    run(output="public", max_failure_share=0.5, **flags)


def test_a_caption_that_breaks_later_fails_its_video_and_costs_no_latent(model, private, tmp_path):
    flags = {"task": "encode", "load": model, "input": private, "output": "public"}
    run(max_failure_share=0.25, captions=False, **flags)
    with pytest.raises(UserError, match="2 of 4 files failed"):
        run(**flags)
    assert (tmp_path / "public/sub/c.mp4.safetensors").exists()


def test_a_dry_run_fails_as_the_job_would(model, private, capsys):
    with pytest.raises(UserError, match="1 of 4 files failed"):
        run(load=model, input=private, dry_run=True)
    assert "To reconstruct 1 frames" in capsys.readouterr().out


def test_named_columns_reach_the_manifest(model, private, tmp_path):
    (private / "m.json").write_text('[{"clip": "a.mp4", "title": "a cat"}]')
    run(
        task="encode",
        load=model,
        input=private / "m.json",
        output="public",
        path_column="clip",
        caption_column="title",
    )
    (row,) = json.loads((tmp_path / "public/manifest.json").read_text())["latents"]
    assert (row["source"], row["caption"]) == ("a.mp4", "a cat")


@pytest.mark.parametrize(
    ("suffix", "is_listed"), [(".json", False), (".json", True), (".md", True), (".csv", False)]
)
def test_a_comparison_names_no_private_folder(suffix, is_listed, model, private, tmp_path):
    made = private.with_name("codec")
    make_clip(made / f"{PRIVATE}/x/a.mp4" if is_listed else made / "a.mp4", frames=1)
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/all.txt").write_text(str(private))
    flags = {"load": model, "input": "lists/all.txt" if is_listed else private, "reconstructions": made}
    with pytest.raises(UserError, match="files failed"):
        run(task="evaluate", output=f"public/t{suffix}", perceptual="none", **flags)
    assert files_in(tmp_path / "public") == [f"t.1-{model.name}.png", "t.2-codec.png", f"t{suffix}"]
    text = (tmp_path / f"public/t{suffix}").read_text(encoding="utf-8")
    assert "codec" in text
    assert not any(word in text for word in ("ann", "secret", "clients", tmp_path.parent.name))

import json
import os
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from sgm.errors import UserError
from sgm.inference import replica
from tests.helpers.paths import VIDEOS
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.sampling import files_in, frames_of, make_clip, run

LATENTS = ["a/x.mp4.safetensors", "b/x.mov.safetensors", "b/x.mp4.safetensors"]


def description(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["halo_vae_latent"])


@pytest.fixture
def encode(model, clips, tmp_path):
    """Encodes the folder and returns the latents that were written this time."""
    folder = tmp_path / "latents"

    def identities():
        return {name: (folder / name).stat().st_ino for name in LATENTS if (folder / name).exists()}

    def again(**flags):
        before = identities()
        run(
            **{"task": "encode", "load": model, "input": clips, "output": folder, **flags},
            max_failure_share=0.5,
        )
        return [name for name, identity in identities().items() if before.get(name) != identity]

    return again


def test_a_latent_holds_diffusers_moments_and_describes_itself(model, reference, tmp_path):
    clip, path = make_clip(tmp_path / "in.mp4", frames=17), tmp_path / "z.safetensors"
    run(task="encode", load=model, input=clip, output=path)

    expected = reference.encode(frames_of(clip)[None]).latent_dist.parameters
    torch.testing.assert_close(load_file(path)["moments"], expected, rtol=0, atol=1e-4)
    info = description(path)
    assert info["version"] == 3 and info["conversions"] == []
    assert len(info["source"].pop("folder")) == 12
    assert info["source"] == {
        "name": "in.mp4",
        "bytes": clip.stat().st_size,
        "modified_ns": clip.stat().st_mtime_ns,
    }
    assert [info["video"][key] for key in ("frames", "height", "width", "fps")] == [17, 16, 24, "24"]
    recipe = info["recipe"]
    assert (recipe["kind"], recipe["norm_window"], recipe["scaled"]) == ("moments", 8, False)
    assert recipe["scale"]["scaling_factor"] == 0.7


def test_scaled_moments_are_the_distribution_of_scaled_samples(tmp_path):
    wan = tiny_diffusers_model("wan21").requires_grad_(False)  # mean 0.1, deviation 2
    wan.save_pretrained(tmp_path / "wan")
    clip, path = make_clip(tmp_path / "in.mp4"), tmp_path / "z.safetensors"
    run(task="encode", load=tmp_path / "wan", input=clip, output=path, scaled=True)

    posterior = wan.encode(frames_of(clip)[None]).latent_dist
    mean, log_variance = load_file(path)["moments"].chunk(2, dim=1)
    torch.testing.assert_close(mean, (posterior.mean - 0.1) / 2, rtol=0, atol=1e-4)
    torch.testing.assert_close((log_variance / 2).exp(), posterior.std / 2, rtol=0, atol=1e-4)
    assert description(path)["recipe"]["scaled"] is True


def test_samples_follow_the_seed_and_the_file_but_not_the_plan(model, tmp_path):
    shutil.copy(make_clip(tmp_path / "in" / "a.mp4", frames=25), tmp_path / "in" / "b.mp4")

    def samples(*plan, seed):
        flags = {"input": tmp_path / "in", "output": tmp_path / "out", "overwrite": True}
        run(*plan, task="encode", load=model, store="sample", seed=seed, **flags)
        return [load_file(tmp_path / "out" / f"{name}.mp4.safetensors")["sample"] for name in "ab"]

    a, b = samples(seed=1)
    assert (a - b).std() > 0.5
    assert (a - samples(seed=2)[0]).std() > 0.5
    torch.testing.assert_close(samples("plan.chunk_frames=8", seed=1)[0], a, rtol=0, atol=1e-4)


def test_a_folder_ends_with_a_manifest_and_its_failures(encode, tmp_path, capsys):
    encode(size="8x16", frames=9)
    assert files_in(tmp_path / "latents") == [*LATENTS, "manifest.json"]
    manifest = json.loads((tmp_path / "latents" / "manifest.json").read_text())
    assert [(entry["latent"], entry["frames"]) for entry in manifest["latents"]] == list(
        zip(LATENTS, [9, 1, 6], strict=True)
    )
    assert manifest["latents"][0]["shape"] == [1, 8, 3, 1, 2]
    (failure,) = manifest["failed"]
    assert failure["source"] == "cut_short.mp4"
    printed = capsys.readouterr().out
    assert "Encoded 3, 0 up to date, 1 failed" in printed
    assert failure["reason"] in printed


def test_only_what_is_missing_or_stale_is_encoded(encode, clips, tmp_path):
    assert encode() == LATENTS
    assert encode() == []
    (tmp_path / "latents" / LATENTS[0]).unlink()
    make_clip(clips / "b" / "x.mov", frames=2)
    assert encode() == LATENTS[:2]
    cut = tmp_path / "latents" / LATENTS[2]
    os.truncate(cut, cut.stat().st_size - 4)
    assert encode() == LATENTS[2:]
    assert len(json.loads((tmp_path / "latents" / "manifest.json").read_text())["latents"]) == 3


@pytest.mark.parametrize("remnant", [lambda data: b"", lambda data: data[:20], lambda data: bytes(len(data))])
def test_what_a_crash_leaves_is_redone(remnant, encode, tmp_path):
    encode(frames=1)
    manifest = (tmp_path / "latents" / "manifest.json").read_text()
    for path in (tmp_path / "latents" / LATENTS[1], tmp_path / "latents" / "manifest.json"):
        path.write_bytes(remnant(path.read_bytes()))
    assert encode(frames=1) == [LATENTS[1]]
    assert (tmp_path / "latents" / "manifest.json").read_text() == manifest


def test_verify_encodes_damaged_latents_again(encode, tmp_path, capsys, caplog):
    encode()
    damaged, old = (tmp_path / "latents" / name for name in LATENTS[:2])
    whole = damaged.read_bytes()
    damaged.write_bytes(whole[:-4] + bytes(4))
    save_file(load_file(old), old, {"halo_vae_latent": json.dumps(description(old))})  # as in version 1
    assert encode() == []
    capsys.readouterr()
    assert encode(verify=True) == LATENTS[:1] and damaged.read_bytes() == whole
    assert "Encoded 1, 2 up to date, 1 failed" in capsys.readouterr().out
    assert "1 latents are from a version that wrote no checksum" in caplog.text


def test_no_file_ends_the_job(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    long, gbk = "x" * 240 + ".mp4", os.fsdecode("视频.mp4".encode("gbk"))
    clip = make_clip(tmp_path / "in" / "~take1.mp4", frames=1)
    for name in ("caf\udce9.mp4", gbk, long):
        shutil.copy(clip, clip.with_name(name))
    shutil.copy(VIDEOS / "ycgco.mp4", "in/\udce9.mp4")
    clip.with_name("loop.mp4").symlink_to("loop.mp4")
    causes = {long: "name too long", "loop.mp4": "symbolic links", "\udce9.mp4": "YCgCo"}
    for summary in ("Encoded 3, 0 up to date, 3 failed", "Encoded 0, 3 up to date, 3 failed"):
        run(task="encode", load=model, input="in", output="latents", max_failure_share=0.5)
        assert summary in capsys.readouterr().out
    manifest = json.loads((tmp_path / "latents" / "manifest.json").read_text())
    assert all(causes[failure["source"]] in failure["reason"] for failure in manifest["failed"])
    assert all(load_file(f"latents/{entry['latent']}") for entry in manifest["latents"])
    assert "caf%E9.mp4.safetensors" in files_in(tmp_path / "latents")

    run(load=model, input="in", output="videos", max_failure_share=0.5)
    assert files_in(tmp_path / "videos") == sorted(["~take1.mp4", "caf\udce9.mp4", gbk, long])
    monkeypatch.chdir("in")
    run(load=model, input="./~take1.mp4", output="./~take2.mp4")
    assert frames_of("~take2.mp4").shape[1] == 1


def test_a_video_too_large_for_the_device_fails_alone(encode, monkeypatch, capsys):
    def encode_short_clips(vae, chunks, **options):
        if len(chunks := list(chunks)) > 1:
            raise torch.OutOfMemoryError
        yield from real(vae, iter(chunks), **options)

    real = replica._encode
    monkeypatch.setattr(replica, "_encode", encode_short_clips)
    assert encode() == LATENTS[1:] and "a/x.mp4: The device ran out of memory" in capsys.readouterr().out


def test_other_settings_or_another_encoder_make_latents_stale(encode, clips, changed_model):
    (clips / "cut_short.mp4").unlink()
    flags = {}
    encode()
    assert encode(load=changed_model("decoder")) == []
    changes = {"size": 8, "fps": 12, "frames": 3, "scaled": True, "store": "sample", "seed": 1}
    for name, value in {**changes, "load": changed_model("encoder"), "overwrite": True}.items():
        flags[name] = value
        assert encode(**flags) == LATENTS, name


def test_a_stale_latent_whose_source_broke_leaves_the_manifest(encode, clips, tmp_path):
    encode()
    (clips / "a" / "x.mp4").write_bytes(b"")
    encode()
    manifest = json.loads((tmp_path / "latents" / "manifest.json").read_text())
    assert [entry["latent"] for entry in manifest["latents"]] == LATENTS[1:]


def test_files_that_are_not_ours_to_refresh_need_overwrite(encode, model, clips, tmp_path):
    (tmp_path / "latents").mkdir()
    (tmp_path / "latents" / "manifest.json").write_text("{}")
    with pytest.raises(UserError, match=r"manifest.json already exists"):
        encode()

    flags = {"task": "encode", "load": model, "output": tmp_path / "z.safetensors"}
    run(input=clips / "b" / "x.mp4", **flags)
    with pytest.raises(UserError, match="--overwrite"):
        run(input=clips / "b" / "x.mov", **flags)


@pytest.mark.parametrize(("name", "victim"), [("a/x.mp4", LATENTS[0]), ("y.mp4", "manifest.json")])
def test_another_data_set_needs_overwrite(name, victim, encode, clips, tmp_path):
    encode()
    shutil.rmtree(clips)  # so that its latents cannot be made again
    make_clip(tmp_path / "other" / name, seed=9)
    with pytest.raises(UserError, match=rf"{victim} was made from another source.*--overwrite"):
        encode(input=tmp_path / "other")
    encode(input=tmp_path / "other", overwrite=True)


def test_a_moved_data_set_is_still_done_and_still_refreshed(encode, clips, tmp_path):
    encode()
    moved = clips.rename(tmp_path / "moved")
    assert encode(input=moved) == []
    make_clip(moved / "a" / "x.mp4", frames=2)
    assert encode(input=moved) == LATENTS[:1]

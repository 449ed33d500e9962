"""Encoding and reconstructing manifests and shards: buckets, clips and batches."""

import json
import tarfile
import threading

import pytest
import torch
from safetensors.torch import load_file

from sgm.data import ReadOptions, encode_videos, read_video
from sgm.data.latents.file import Recipe
from sgm.data.latents.recipes import noise_seed
from sgm.data.tasks import cutting
from sgm.errors import UserError
from sgm.inference import replica
from tests.helpers.media import encode, hear, noise
from tests.helpers.ranks import launch
from tests.helpers.sampling import CLEAN, assert_shows, files_in, frames_of, make_clip, run
from vae_modules import Plan, load_vae


@pytest.fixture
def vae(model):
    return load_vae(model).requires_grad_(False)


def rows_in(folder):
    return json.loads((folder / "manifest.json").read_text())["latents"]


def assert_holds_moments(path, reference, video):
    expected = reference.encode(video[None]).latent_dist.parameters
    torch.testing.assert_close(load_file(path)["moments"], expected, rtol=0, atol=1e-4)


def test_a_manifests_spans_are_cut_into_clips_of_their_buckets(model, reference, tmp_path, caplog):
    wide = make_clip(tmp_path / "wide.mp4", 24, 16, 32, seed=1)
    tall = make_clip(tmp_path / "tall.mp4", 7, 40, 24, seed=2)
    make_clip(tmp_path / "short.mp4", 4)
    table = 'path,caption,start,end\nwide.mp4,"=A1, ""b""",0.25,0.75\ntall.mp4,007,,\nshort.mp4,,,\n'
    (tmp_path / "m.csv").write_text(table)
    flags = {"buckets": "8x16,16x8", "clip_frames": 6, "clip_stride": 3, "max_failure_share": 0.5}
    run(task="encode", load=model, input=tmp_path / "m.csv", output=tmp_path / "out", **flags)

    rows = rows_in(tmp_path / "out")
    names = [f"wide.mp4@0.25-0.75.{first:05}.safetensors" for first in (0, 3, 6)] + [
        "tall.mp4.00000.safetensors"
    ]
    assert [row["latent"] for row in rows] == names
    described = [(row["source"], row["caption"], row["bucket"], row["frames"]) for row in rows]
    assert described == [("wide.mp4", '=A1, "b"', "8x16", 5)] * 3 + [("tall.mp4", "007", "16x8", 5)]
    for row, first in zip(rows, (6, 9, 12, 0), strict=True):
        assert (row["start"], row["end"]) == pytest.approx((first / 24, (first + 5) / 24), abs=1e-5)
        video = read_video(wide if first else tall, size=(row["height"], row["width"]))[0]
        assert_holds_moments(tmp_path / "out" / row["latent"], reference, video[:, first : first + 5])
    assert "short.mp4 is too short: it has 4 frames, and a clip needs 5" in caplog.text


@pytest.mark.parametrize("held_bytes", [2**28, 3000], ids=["held", "streamed"])
def test_buckets_trim_a_video_that_is_otherwise_padded(
    held_bytes, vae, reference, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(cutting, "_HELD_BYTES", held_bytes)
    clip, path = make_clip(tmp_path / "in.mp4", frames=12), tmp_path / "z.safetensors"
    encode_videos(vae, clip, path, ReadOptions(buckets=[(16, 24), (8, 12), (24, 16)]))
    assert_holds_moments(path, reference, frames_of(clip)[:, :9])
    encode_videos(vae, clip, path)
    assert load_file(path)["moments"].shape[2] == 4 and not caplog.text


def test_clips_of_one_shape_share_a_batch_and_keep_their_own_noise(vae, tmp_path, monkeypatch):
    for index, (height, width) in enumerate([(16, 24), (24, 16)] * 2):
        make_clip(tmp_path / "in" / f"{index}.mp4", 10, height, width, seed=index)
    batches, encode_stream = [], vae.encode_stream

    def counted(chunks, **options):
        batches.append(len((chunks := list(chunks))[0]))
        return encode_stream(chunks, **options)

    monkeypatch.setattr(vae, "encode_stream", counted)
    vae.plan = Plan(micro_batch=3)
    results = encode_videos(vae, tmp_path / "in", tmp_path / "out", clip_frames=5, store="sample", seed=7)
    assert batches == [3, 3, 1, 1]
    recipe = json.loads((tmp_path / "out/manifest.json").read_text())["recipe"]
    for file, latent in results.done.items():
        seed = noise_seed(Recipe(**recipe), file.name, file.first_frame)
        expected = vae.encode(frames_of(file.path)[None, :, file.first_frame :][:, :, :5], seeds=[seed])
        torch.testing.assert_close(load_file(latent.path)["sample"], expected, rtol=0, atol=1e-4)


def test_later_videos_are_decoded_while_the_model_runs(vae, tmp_path, monkeypatch):
    for index in range(3):
        make_clip(tmp_path / "in" / f"{index}.mp4", 5)
    all_decoded, clips, windows, real = threading.Event(), [], cutting._windows, replica._encode

    def noted(*args):
        for clip in windows(*args):
            clips.append(clip)
            if len(clips) == 3:
                all_decoded.set()
            yield clip

    def waits(*args, **options):
        assert all_decoded.wait(30)
        return real(*args, **options)

    monkeypatch.setattr(cutting, "_windows", noted)
    monkeypatch.setattr(replica, "_encode", waits)
    vae.plan = Plan(micro_batch=1)
    assert len(encode_videos(vae, tmp_path / "in", tmp_path / "out", clip_frames=5, workers=2).done) == 3


def test_a_batch_too_large_for_the_device_is_encoded_clip_by_clip(vae, tmp_path, monkeypatch):
    def encode_single_clips(vae, chunks, **options):
        if len((chunks := list(chunks))[0]) > 1:
            raise torch.OutOfMemoryError
        yield from real(vae, iter(chunks), **options)

    real = replica._encode
    monkeypatch.setattr(replica, "_encode", encode_single_clips)
    results = encode_videos(vae, make_clip(tmp_path / "in.mp4", 15), tmp_path / "out", clip_frames=5)
    assert [file.first_frame for file in results.done] == [0, 5, 10]


def test_a_rerun_encodes_only_missing_clips_and_follows_the_captions(vae, tmp_path, monkeypatch):
    make_clip(tmp_path / "in/x.mp4", 15)

    def encoded(**options):
        results = encode_videos(vae, tmp_path / "in", tmp_path / "out", **{"clip_frames": 5} | options)
        return [file.first_frame for file, latent in results.done.items() if latent.was_encoded]

    assert encoded() == [0, 5, 10]
    for first in (0, 5, 10):
        (tmp_path / f"out/x.mp4.{first:05}.safetensors").unlink()
        assert encoded() == [first]
    (tmp_path / "in/x.txt").write_text("noise")
    with monkeypatch.context() as patch:
        patch.delattr("av.open")
        assert encoded() == []
    assert [row["caption"] for row in rows_in(tmp_path / "out")] == ["noise"] * 3
    assert encoded(clip_frames=9) == [0]
    assert files_in(tmp_path / "out") == ["manifest.json", "x.mp4.00000.safetensors"]


def test_shards_are_encoded_in_place(vae, reference, tmp_path):
    clip = make_clip(tmp_path / "x.mp4")
    (tmp_path / "x.txt").write_text("noise")
    for index in range(2):
        with tarfile.open(tmp_path / f"{index}.tar", "w") as shard:
            for name in ("x.mp4", "x.txt"):
                shard.add(tmp_path / name, name)
    for was_encoded in (True, False):
        results = encode_videos(vae, tmp_path / "{0..1}.tar", tmp_path / "out")
        assert [latent.was_encoded for latent in results.done.values()] == [was_encoded] * 2
    assert [(row["source"], row["caption"]) for row in rows_in(tmp_path / "out")] == [
        ("0.tar/x.mp4", "noise"),
        ("1.tar/x.mp4", "noise"),
    ]
    assert_holds_moments(tmp_path / "out/1.tar/x.mp4.safetensors", reference, frames_of(clip))


def test_a_span_is_reconstructed_with_its_part_of_the_sound(model, reference, tmp_path):
    clip = encode(tmp_path / "x.mp4", noise(48, 16, 16), sound="aac")
    (tmp_path / "m.jsonl").write_text('{"path": "x.mp4", "start": 1.25, "end": 1.625}')
    run(load=model, input=tmp_path / "m.jsonl", output=tmp_path / "out", lossless=True)
    output = tmp_path / "out/x.mp4@1.25-1.625.mp4"
    assert_shows(output, reference(frames_of(clip)[None, :, 30:39]).sample[0])
    start, seconds, pitch = hear(output)
    assert (start, seconds) == pytest.approx((0, 0.375), abs=0.05) and pitch == pytest.approx(440, abs=5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"buckets": "480"}, "HEIGHTxWIDTH"),
        ({"buckets": "8x8", "size": 8}, "only one of them"),
        ({"buckets": "99999x99999"}, "limit"),
        ({"clip_frames": 0}, "from 1 to 10,000"),
        ({"clip_stride": 4}, "needs --clip-frames"),
        ({"clip_frames": 5, "output": "z.safetensors"}, "must be a folder"),
        ({"format": "musubi"}, "Load the VAE of one of those"),
        ({"format": "comfyui", "scaled": True}, "holds unscaled latents"),
        ({"format": "comfyui", "store": "moments"}, "mean or sample"),
        ({"store": "tokens"}, "needs a model with discrete latents"),
    ],
)
def test_flags_that_cannot_be_met(flags, cause, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=cause):
        run(**{"task": "encode", "load": model, "input": CLEAN, "output": "out/"} | flags)
    assert not files_in(tmp_path / "out")


def encode_clips(model, source, output, *plan):
    plan = (*plan, "args.max_failure_share=0.5")
    run(*plan, task="encode", load=model, input=source, output=output, clip_frames=5, store="sample")


@pytest.mark.full
@pytest.mark.parametrize("plan", [(), ("plan.height=2",)])
def test_two_ranks_write_the_clips_and_the_manifest_of_one(plan, model, clips, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    encode_clips(model, clips, one)
    launch(encode_clips, 2, model, clips, two, *plan)
    assert files_in(two) == files_in(one) and rows_in(two) == rows_in(one)
    for row in rows_in(one):
        ours, expected = (load_file(folder / row["latent"]) for folder in (two, one))
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4)

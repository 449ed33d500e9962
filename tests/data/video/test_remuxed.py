"""Streams that were copied into another container keep their rate, length, crop and sound."""

from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from av.stream import Disposition

from sgm.data import ClipDataset, VideoReader, read_video
from sgm.data.video.opening import open_frames
from sgm.errors import UserError
from tests.helpers.media import conversions, copy, encode, hear, numbered, times
from tests.helpers.paths import VIDEOS

CLEAN = VIDEOS / "clean.mp4"  # 18 frames at 24 fps


def remux(path, offset=0, tracks=(), seconds=0.75):
    """Copy `CLEAN`, `offset` seconds later, with a tone for each `(codec, sample rate, language)`."""
    with av.open(str(CLEAN)) as source, av.open(str(path), "w") as output:
        video, packets = output.add_stream_from_template(source.streams[0]), []
        for index, (codec, rate, language) in enumerate(tracks):
            track = output.add_stream(codec, rate, layout="stereo")
            track.metadata["language"] = language
            track.disposition = Disposition.default if index == len(tracks) - 1 else Disposition(0)
        for track in output.streams.audio:
            wave = np.sin(880 * np.pi * np.arange(int(track.rate * seconds)) / track.rate) / 2
            tone = av.AudioFrame.from_ndarray(wave[None].astype("f"), "flt", "mono")
            tone.sample_rate, tone.pts = track.rate, 0
            packets += track.encode(tone) + track.encode(None)
        for packet in source.demux():
            if packet.size:
                shift = int(offset / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, video
                packets.append(packet)
        output.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return path


def test_the_empty_chunks_of_an_avi_are_not_frames():
    with VideoReader(VIDEOS / "copied_from_mp4.avi") as video:
        assert torch.equal(next(video.chunks(99)), read_video(CLEAN)[0])
    assert (video.info.fps, video.info.frames, video.info.conversions) == (24, 18, ("rate",))
    assert video.timestamps == pytest.approx(np.arange(18) / 24)


@pytest.mark.parametrize("suffix", [".mkv", ".nut", ".flv", ".mp4"])
def test_a_late_start_is_no_part_of_the_length(tmp_path, suffix):
    path = remux(tmp_path / f"late{suffix}", offset=100)
    with closing(open_frames(path)) as video:
        assert video.duration() == pytest.approx(0.75, abs=0.1)
    assert not conversions(path)


@pytest.mark.parametrize("suffix", [".mkv", ".nut", ".mp4", ".flv"])
def test_sound_that_outlasts_the_picture_is_kept_but_is_no_part_of_the_length(tmp_path, suffix):
    path = remux(tmp_path / f"a{suffix}", tracks=[("aac", 48000, "eng")], seconds=2)
    with closing(open_frames(path)) as video:
        assert (video.duration(), video.info.frames) == (pytest.approx(0.75, abs=0.01), 18)
    assert hear(copy(path, tmp_path / "out.mp4"))[1] == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("codec", ["libx264", "flv"])
@pytest.mark.parametrize("fps", ["30000/1001", "24000/1001", "60000/1001", "120000/1001", "30", "25/2"])
def test_an_flv_has_its_exact_rate_and_count(tmp_path, codec, fps):
    with VideoReader(encode(tmp_path / "a.flv", numbered(30), codec, fps=Fraction(fps))) as video:
        assert (video.info.fps, video.info.frames) == (Fraction(fps), 30)
        assert video.info.conversions == (("exact_rate",) if "1001" in fps else ())


def test_frames_that_an_edit_list_hides_are_not_counted():
    with VideoReader(VIDEOS / "cut_by_edit_list.mp4") as video:
        assert video.info.frames == len(next(video.pictures(999)))


@pytest.mark.parametrize("name", ["cropped.mp4", "cropped.mkv"])
def test_a_containers_crop(name):
    frames, _ = read_video(VIDEOS / name)
    assert torch.equal(frames, read_video(CLEAN)[0][..., 12:-4, 6:-10])  # the margins that ffprobe lists
    assert conversions(VIDEOS / name) == ("crop",)
    assert read_video(VIDEOS / name, size=24, start=0.5)[0].shape == (3, 6, 24, 40)


@pytest.mark.parametrize("others", [[], [("aac", 48000, "eng")]])
def test_sound_that_cannot_be_decoded_is_refused(tmp_path, others):
    source = remux(tmp_path / "a.mkv", tracks=[*others, ("flac", 48000, "fra")])
    source.write_bytes(source.read_bytes().replace(b"A_FLAC", b"A_NEW!"))
    with pytest.raises(
        UserError, match=rf"a\.mkv cannot be kept: FFmpeg cannot decode.*-0:{1 + len(others)}"
    ):
        copy(source, tmp_path / "out.mkv")
    assert not (tmp_path / "out.mkv").exists()


def test_one_command_removes_all_such_tracks_and_reading_needs_none(tmp_path):
    source = remux(tmp_path / "a.mkv", tracks=[(codec, 48000, "eng") for codec in ("flac", "aac", "flac")])
    source.write_bytes(source.read_bytes().replace(b"A_FLAC", b"A_NEW!"))
    with pytest.raises(UserError, match="`ffmpeg -i IN -map 0:v -map 0:a -map -0:1 -map -0:3 -c copy OUT`"):
        copy(source, tmp_path / "out.mkv")
    assert torch.equal(read_video(source)[0], read_video(CLEAN)[0])
    assert ClipDataset(source, num_frames=2, size=(8, 8)).sample(0).clip.shape == (3, 2, 8, 8)


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
@pytest.mark.parametrize("layout", ["3.0", "quad", "6.1"])
def test_surround_sound_is_not_mixed_down(tmp_path, layout, suffix):
    source = encode(tmp_path / "a.mkv", numbered(6), sound="flac", layout=layout)
    with av.open(str(copy(source, tmp_path / f"out{suffix}"))) as container:
        assert container.streams.audio[0].layout.name == ("7.1" if layout == "6.1" else "5.1")


def test_packets_that_share_a_timestamp_stay_in_step(tmp_path):
    with av.open(str(copy(VIDEOS / "truehd.mkv", tmp_path / "out.mp4"))) as container:
        assert container.streams.audio[0].duration / 48000 == pytest.approx(0.75, abs=0.03)


@pytest.mark.parametrize(("name", "rate"), [("a.flv", 11025), ("a.mkv", 8000)])
def test_sound_that_a_container_refuses_is_encoded_again(tmp_path, name, rate):
    source = remux(tmp_path / name, tracks=[("mp3", rate, "eng")])
    start, seconds, pitch = hear(copy(source, tmp_path / "out.mp4"))
    assert start < 0.02 and seconds == pytest.approx(0.75, abs=0.07) and abs(pitch - 440) < 3


def test_a_track_that_starts_late_in_a_broadcast_is_kept(tmp_path):
    with av.open(str(tmp_path / "a.ts"), "w") as output:
        video, track = (
            output.add_stream("mpeg2video", 5, width=48, height=32),
            output.add_stream("ac3", 48000),
        )
        output.add_stream("ac3", 48000)  # listed, and never carried
        for picture in numbered(70):
            output.mux(video.encode(av.VideoFrame.from_ndarray(picture.copy())))
        wave = np.sin(880 * np.pi * np.arange(48000) / 48000) / 2
        tone = av.AudioFrame.from_ndarray(wave[None].astype("f"), "flt", "mono")
        tone.sample_rate, tone.pts, tone.time_base = 48000, 13 * 48000, Fraction(1, 48000)
        output.mux(video.encode(None) + track.encode(tone) + track.encode(None))
    with av.open(str(tmp_path / "a.ts")) as container:
        assert not container.streams.audio[0].sample_rate
    assert hear(copy(tmp_path / "a.ts", tmp_path / "out.mkv")) == pytest.approx((13, 1, 440), rel=0.05)


@pytest.mark.parametrize("suffix", [".mkv", ".webm", ".mp4"])
def test_sound_that_was_cut_out_stays_out(tmp_path, suffix):
    path = copy(VIDEOS / "cut_by_edit_list.mp4", tmp_path / f"out{suffix}")
    assert times(path)[0] < 0.025 and hear(path)[1] == pytest.approx(2.5, abs=0.04)


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_languages_and_the_default_track_are_kept(tmp_path, suffix):
    source = remux(tmp_path / "in.mkv", tracks=[("aac", 48000, "eng"), ("flac", 48000, "fra")])
    with av.open(str(copy(source, tmp_path / f"out{suffix}"))) as container:
        tracks = [
            (each.language, Disposition.default in each.disposition) for each in container.streams.audio
        ]
    assert tracks == [("eng", False), ("fra", True)]

"""Test files made with FFmpeg's encoders, and what FFmpeg's filters show for them."""

from fractions import Fraction
from functools import partial

import av
import numpy as np
import torch

from sgm.data import VideoReader, VideoWriter

RGB = (200, 60, 40)


def levels(frames):
    """`[3, T, H, W]` in [-1, 1] as `[T, H, W, 3]` from 0 to 255."""
    return ((frames + 1) * 127.5).permute(1, 2, 3, 0).numpy()


def conversions(path, **options):
    with VideoReader(path, **options) as reader:
        return tuple(sorted(set().union(*reader.conversions())))


def as_frames(pixels):
    return torch.tensor(np.asarray(pixels)).permute(3, 0, 1, 2) / 127.5 - 1


def noise(count, height=32, width=48, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8)


def numbered(count, height=32, width=48):
    """Frames that spell their own index in twelve black or white bars."""
    bits = (np.arange(count)[:, None] >> (np.arange(width) * 12 // width)) & 1
    return np.broadcast_to(255 * bits.astype(np.uint8)[:, None, :, None], (count, height, width, 3))


def numbers(frames):
    columns = ((np.arange(12) + 0.5) * frames.shape[3] / 12).astype(int)
    bits = (frames[1, :, frames.shape[2] // 2, columns] > 0).numpy()
    return (bits << np.arange(12)).sum(axis=1).tolist()


def encode(
    path,
    pixels,
    codec="libx264",
    pix_fmt="yuv420p",
    *,
    fps=24,
    sound=None,
    layout="mono",
    setup=None,
    **options,
):
    """Write RGB frames with a key frame every 12, and a 440 Hz tone in the codec `sound`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w") as output:
        stream = output.add_stream(codec, fps, options)
        context = stream.codec_context
        context.height, context.width = pixels[0].shape[:2]
        context.pix_fmt, context.gop_size, context.bit_rate, context.thread_count = pix_fmt, 12, 2_000_000, 1
        if setup:
            setup(stream)
        if sound:
            track = output.add_stream(sound, 48000, layout=layout)
            seconds = np.arange(48000 * len(pixels) // fps) / 48000
            tone = av.AudioFrame.from_ndarray(
                np.sin(880 * np.pi * seconds)[None].astype("f") / 2, "flt", "mono"
            )
            tone.sample_rate, tone.pts = 48000, 0
            output.mux(track.encode(tone) + track.encode(None))
        for index, picture in enumerate(pixels):
            frame = av.VideoFrame.from_ndarray(
                np.ascontiguousarray(picture), "rgba" if picture.shape[2] == 4 else "rgb24"
            )
            frame.pts, frame.time_base = index, 1 / Fraction(fps)
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def shown(path, *filters):
    """The frames after FFmpeg's `filters`, converted to RGB as the ffmpeg program does."""
    with av.open(f"file:{path}") as container:
        stream = container.streams.video[0]
        frames = list(container.decode(stream))
    graph = av.filter.Graph()
    steps = [graph.add(*step.split("=", 1)) for step in (*filters, "format=rgb24", "buffersink")]
    graph.link_nodes(graph.add_buffer(frames[0]), *steps).configure()
    pictures = []
    for frame in frames:
        graph.push(frame)
        pictures.append(graph.pull().to_ndarray())
    return np.stack(pictures)


def hear(path):
    """The sound's start and length in seconds, and its strongest frequency."""
    with av.open(str(path)) as container:
        frames = list(container.decode(audio=0))
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    seconds = len(samples) / frames[0].sample_rate
    return frames[0].time, seconds, np.abs(np.fft.rfft(samples)).argmax() / seconds


def copy(source, target, **options):
    """Stream a file through the reader and the writer, as a reconstruction does."""
    with VideoReader(source, **options) as reader:
        info = reader.info
        with VideoWriter(target, info.fps, reader.timestamps, info.pixel_aspect, audio_from=source) as writer:
            for frames in reader.chunks(5):
                writer.write(frames)
    return target


def times(path):
    with av.open(str(path)) as container:
        return [frame.time for frame in container.decode(video=0)]


def decoded(path, decoder=None):
    """The frames as FFmpeg's decoder, or the one of this name, gives them."""
    with av.open(str(path), options={"pattern_type": "none"}) as container:
        stream = container.streams.video[0]
        context = stream.codec_context
        if decoder not in (None, context.name):
            other = av.CodecContext.create(decoder, "r")
            other.colorspace = context.colorspace
            context = other
        return [frame for packet in container.demux(stream) for frame in context.decode(packet)]


def stored_as(path):
    """The names of the codec and of the pixel format."""
    with av.open(str(path)) as container:
        return container.streams.video[0].codec_context.name, decoded(path)[0].format.name


def planes(frame, dtype="<u2"):
    """The stored samples of a planar frame."""
    return [np.frombuffer(bytes(p), dtype).reshape(p.height, -1)[:, : p.width] for p in frame.planes]


def float_planes(path):
    """An OpenEXR file's values, `[H, W, 3 or 4]`."""
    (frame,) = decoded(path)
    green, blue, red, *alpha = planes(frame, f"<f{frame.format.components[0].bits // 8}")
    return np.stack([red, green, blue, *alpha], axis=-1).astype(np.float32)


def hdr_ramp(path, transfer=16, count=5):
    """A lossless 10-bit grey ramp in BT.2020, 16 by 24, by default in PQ."""
    with av.open(str(path), "w") as output:
        stream = output.add_stream("ffv1", 24)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = 16, 24, "yuv444p10le"
        context.color_primaries, context.color_trc, context.colorspace, context.color_range = (
            9,
            transfer,
            9,
            1,
        )
        for index in range(count):
            frame = av.VideoFrame(24, 16, "yuv444p10le")
            for plane, samples in zip(
                frame.planes, (101 + 35 * np.arange(24) + index, 512, 512), strict=True
            ):
                padded = np.zeros((16, plane.line_size // 2), "<u2")
                padded[:, :24] = samples
                plane.update(padded.tobytes())
            output.mux(stream.encode(frame))
        output.mux(stream.encode(None))
    return path


def grey_video(path, samples, bits, color_range):
    """One lossless frame whose 16 rows are these grey levels."""
    name = "gray" if bits == 8 else f"gray{bits}le"
    with av.open(str(path), "w") as output:
        stream = output.add_stream("ffv1", 24, width=len(samples), height=16, pix_fmt=name)
        stream.codec_context.color_range = color_range
        frame = av.VideoFrame(len(samples), 16, name)
        frame.color_range = color_range
        dtype = np.dtype("u1" if bits == 8 else "<u2")
        padded = np.zeros((16, frame.planes[0].line_size // dtype.itemsize), dtype)
        padded[:, : len(samples)] = samples
        frame.planes[0].update(padded.tobytes())
        output.mux(stream.encode(frame) + stream.encode(None))
    return path


def spliced(path, *transfers, codec="libx264", count=4):
    """Join a stream for each transfer, where None states no tags. Return it, and the parts on their own."""

    def tag(stream, transfer):
        if transfer:
            context = stream.codec_context
            context.color_trc, context.color_primaries, context.colorspace = transfer, 9, 9

    pictures = np.full((count, 32, 48, 3), RGB, np.uint8)
    suffix = ".h264" if codec == "libx264" else ".m2v"
    parts = [
        encode(
            path.with_name(f"part{index}{suffix}"), pictures, codec, setup=partial(tag, transfer=each), bf="0"
        )
        for index, each in enumerate(transfers)
    ]
    (joined := path.with_name(f"joined{suffix}")).write_bytes(b"".join(part.read_bytes() for part in parts))
    with av.open(str(joined)) as source, av.open(str(path), "w") as output:
        stream = output.add_stream_from_template(source.streams[0])
        context = stream.codec_context
        context.color_trc = context.color_primaries = context.colorspace = 2  # the container states none
        for index, packet in enumerate(each for each in source.demux() if each.size):
            packet.stream, packet.time_base = stream, Fraction(1, 24)
            packet.pts, packet.dts, packet.duration = index, index, 1
            output.mux(packet)
    return path, parts


def save_exr(path, values, precision="float"):
    """Write float32 `[H, W, 3 or 4]`."""
    frame = av.VideoFrame.from_ndarray(values, "gbrapf32le" if values.shape[2] == 4 else "gbrpf32le")
    encoder = av.CodecContext.create("exr", "w")
    encoder.height, encoder.width, encoder.pix_fmt = frame.height, frame.width, frame.format.name
    encoder.options = {"format": precision}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"".join(map(bytes, encoder.encode(frame) + encoder.encode(None))))
    return path

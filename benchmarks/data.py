"""Data sets at scale: a long manifest, an encode with nothing to do, and the model's share of an encode."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import Tensor

from benchmarks.measure import gib, seconds
from benchmarks.setting import Setting
from sgm.data import ReadOptions, encode_videos, encoder_fingerprint, read_video
from sgm.data.latents.file import LatentReader, write_latent
from sgm.data.synthetic import write_clips
from sgm.metrics.timing import Stopwatch

_ROOT = Path(__file__).parents[1]
_CAPTION = "Bright shapes drift and turn over a colour gradient, and the camera stays where it is. " * 3
_RERUN_FILES = 10_000
_VIDEOS, _CLIPS_PER_VIDEO, _SOURCE_SIZE = 4, 2, (360, 640)


def manifest(_: list[Setting]) -> Iterator[str]:
    """The whole training command for one step of the quick run: start-up, validation and checkpoint too."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        videos = write_clips(folder / "videos", 4)
        for rows in (100, 10**6):
            with (folder / "clips.csv").open("w") as table:
                table.write("path,caption,start,end\n")
                for row in range(rows):  # the spans differ, so no two rows count as one
                    table.write(f'videos/{videos[row % 4].name},"{_CAPTION}",0,{10 + row / 1000}\n')
            command = [sys.executable, "train_video_vae.py", "--base", "configs/*.yaml", "args.train_iters=1"]
            command += [f"args.train_data={folder / 'clips.csv'}", f"args.save={folder / str(rows)}"]
            began = time.perf_counter()
            job = subprocess.Popen(command, cwd=_ROOT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            peak = 0
            while job.poll() is None:
                peak = max(peak, _peak_memory(job.pid))
                time.sleep(0.1)
            if job.returncode:
                raise subprocess.CalledProcessError(job.returncode, command)
            yield f"one step on {rows:,} rows: {time.perf_counter() - began:.1f} s, peak {gib(peak)}"


def _peak_memory(process: int) -> int:
    """Linux's high-water mark. `ru_maxrss` would start at that of the parent."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return max((1024 * int(line.split()[1]) for line in lines if line.startswith("VmHWM")), default=0)


def rerun(settings: list[Setting]) -> Iterator[str]:
    """`encode_videos` on a folder of captioned videos whose latents are all up to date."""
    vae = settings[0].ours()
    options: dict[str, Any] = {"fingerprint": encoder_fingerprint(vae)}
    with tempfile.TemporaryDirectory() as name:
        videos, latents = Path(name, "videos"), Path(name, "latents")
        (first,) = write_clips(videos, 1, frames=1, size=16)
        (encoded,) = encode_videos(vae, videos, latents, **options).done.values()
        reader = LatentReader(encoded.path)
        info, values = reader.info, list(reader.chunks())
        assert info is not None
        with mock.patch("os.fsync"):  # copies, since encoding them all would take minutes
            for index in range(1, _RERUN_FILES):
                video = videos / f"part-{index // 1000}" / f"clip-{index}.mp4"
                video.parent.mkdir(exist_ok=True)
                os.link(first, video)
                video.with_suffix(".txt").write_text(_CAPTION)
                source = replace(info.source, name=video.relative_to(videos).as_posix())
                describe = partial(replace, info, source=source)
                write_latent(latents / f"{source.name}.safetensors", values, describe)
        encode_videos(vae, videos, latents, **options)  # writes the manifest
        for _ in range(settings[0].repeats):
            began, began_on_cpu = time.perf_counter(), time.process_time()
            results = encode_videos(vae, videos, latents, **options)
            wall, cpu = time.perf_counter() - began, time.process_time() - began_on_cpu
            assert sum(not latent.was_encoded for latent in results.done.values()) == _RERUN_FILES
            yield (
                f"rerun on {_RERUN_FILES:,} files: {_RERUN_FILES / wall:,.0f} a second, and "
                f"{_RERUN_FILES / cpu:,.0f} a second of CPU time"
            )


@torch.no_grad()
def encoding(settings: list[Setting]) -> Iterator[str]:
    """The share of an encode's time that is spent in the model, beside a loop round diffusers' encoder."""
    for setting in settings:
        peer = setting.peer()
        vae, (frames, height, width) = setting.ours(peer), setting.size
        for warm_up in (vae.encode, peer.encode):
            warm_up(setting.video())
        with tempfile.TemporaryDirectory() as name:
            videos = write_clips(Path(name, "videos"), _VIDEOS, 0, frames * _CLIPS_PER_VIDEO, _SOURCE_SIZE)
            runs = {
                "ours": _our_encode(vae, videos[0].parent, frames, (height, width)),
                "diffusers loop": _plain_encode(peer, videos, frames, (height, width)),
            }
        for label, (total, in_model) in runs.items():
            rate = _VIDEOS * _CLIPS_PER_VIDEO * frames / total
            yield f"encode {setting}, {label}: {in_model / total:.1%} in the model, {rate:.1f} frames/s"


def _our_encode(vae: Any, folder: Path, frames: int, size: tuple[int, int]) -> tuple[float, float]:
    # The model pulls its frames, so the wait for them is taken off its time.
    model, waiting, real = Stopwatch(vae.device), Stopwatch(vae.device), vae.encode_stream
    options: dict[str, Any] = {"clip_frames": frames, "fingerprint": encoder_fingerprint(vae)}

    def timed(chunks: Iterator[Tensor], **arguments: Any) -> Iterator[Tensor]:
        return model.each(real(waiting.each(chunks), **arguments))

    with mock.patch.object(vae, "encode_stream", timed):
        total = seconds(lambda: encode_videos(vae, folder, folder / "latents", ReadOptions(size), **options))
    return total, model.seconds - waiting.seconds


def _plain_encode(peer: Any, videos: list[Path], frames: int, size: tuple[int, int]) -> tuple[float, float]:
    model = Stopwatch(peer.device)

    def loop() -> None:
        for path in videos:
            for index, clip in enumerate(read_video(path, size)[0].split(frames, dim=1)):
                video = clip[None].to(peer.device, peer.dtype)
                with model.running():
                    posterior = peer.encode(video).latent_dist
                save_file({"moments": posterior.parameters.contiguous()}, f"{path}.{index}.safetensors")

    return seconds(loop), model.seconds

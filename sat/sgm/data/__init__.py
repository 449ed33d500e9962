"""Video in and out, and clips for training."""

from sgm.data.dataset import ClipDataset
from sgm.data.loader import load_batches
from sgm.data.video.discovery import find_videos
from sgm.data.video.frames import VideoInfo
from sgm.data.video.reader import VideoReader, read_video
from sgm.data.video.writer import VideoWriter, write_video

__all__ = [
    "ClipDataset",
    "VideoInfo",
    "VideoReader",
    "VideoWriter",
    "find_videos",
    "load_batches",
    "read_video",
    "write_video",
]

"""Video in and out, and clips for training."""

from sgm.data.discovery import find_videos
from sgm.data.reader import VideoReader, read_video
from sgm.data.sources import VideoInfo
from sgm.data.writer import VideoWriter, write_video

__all__ = ["VideoInfo", "VideoReader", "VideoWriter", "find_videos", "read_video", "write_video"]

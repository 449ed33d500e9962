"""Video in and out, clips for training, and running a model on files."""

from sgm.data.clips.dataset import Bucket, ClipDataset
from sgm.data.clips.loader import load_batches
from sgm.data.latents.dataset import BucketSampler, LatentDataset
from sgm.data.latents.recipes import encoder_fingerprint
from sgm.data.sources.listing import find_videos
from sgm.data.sources.options import ReadOptions
from sgm.data.tasks.decoding import DecodeJob, GenerateJob, decode_latents, generate_video
from sgm.data.tasks.encoding import EncodeJob, encode_videos
from sgm.data.tasks.listing import list_latents, list_videos
from sgm.data.tasks.mapping import map_files
from sgm.data.tasks.results import FileResults
from sgm.data.video.frames import ColorTags, VideoInfo
from sgm.data.video.reader import VideoReader, read_video
from sgm.data.video.writer import VideoWriter, write_video

__all__ = [
    "Bucket",
    "BucketSampler",
    "ClipDataset",
    "ColorTags",
    "DecodeJob",
    "EncodeJob",
    "FileResults",
    "GenerateJob",
    "LatentDataset",
    "ReadOptions",
    "VideoInfo",
    "VideoReader",
    "VideoWriter",
    "decode_latents",
    "encode_videos",
    "encoder_fingerprint",
    "find_videos",
    "generate_video",
    "list_latents",
    "list_videos",
    "load_batches",
    "map_files",
    "read_video",
    "write_video",
]

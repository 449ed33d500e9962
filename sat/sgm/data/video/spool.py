"""Decoded pictures in a temporary file, to be read again in any order."""

import mmap
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

import av
import imagecodecs
import numpy as np

from sgm.data.video.frames import Picture


class _Extent(NamedTuple):
    start: int
    end: int


class Spool:
    """Holds RGB or RGBA pictures that differ only in their pixels. Threads and forks may share it."""

    def __init__(self, first: Picture, others: Iterable[Picture]) -> None:
        self._first = first
        self._places: list[_Extent] = []
        with tempfile.TemporaryFile() as file:
            file.write(b"\0")  # an empty file cannot be mapped
            for picture in others:
                start = file.tell()
                file.write(imagecodecs.zstd_encode(picture.frame.to_ndarray().tobytes(), level=1))
                self._places.append(_Extent(start, file.tell()))
            file.flush()
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def __getitem__(self, index: int) -> Picture:
        model = self._first.frame
        pixels = model.to_ndarray()
        if index:
            start, end = self._places[index - 1]
            data = imagecodecs.zstd_decode(self._data[start:end])
            pixels = np.frombuffer(data, pixels.dtype).reshape(pixels.shape)
        # Always a new frame, since PyAV changes a frame's tags while it converts it.
        frame = av.VideoFrame.from_ndarray(pixels, model.format.name)
        frame.color_primaries, frame.color_trc = model.color_primaries, model.color_trc
        return self._first._replace(frame=frame)

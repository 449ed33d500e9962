"""One video of a data set, with its caption and its span."""

import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from sgm.data.video.discovery import IMAGE_SUFFIXES, MEDIA_SUFFIXES, suffix_of
from sgm.data.video.spans import WHOLE, Span
from sgm.errors import UserError, option
from sgm.io.archives import FilePath, Member
from sgm.io.files import decode_text, is_folder

MAX_CAPTION = 2**16  # characters
MAX_ROW = 2**20  # characters of a manifest's row, and bytes of a file that holds a caption
CAPTION_KEYS = ("caption", "text", "prompt")


class Entry(NamedTuple):
    """A video, a still or a folder of frames. It holds plain values, since a data set has millions.

    Attributes:
        file: Its path, or that of the shard that holds it.
        caption: Its caption, or "".
        span: The part of it to use.
        member: Its name, offset and size within the shard, if it is in one.
        table: The manifest whose row it is.
        problem: Why its caption cannot be read, or "".
    """

    file: str
    caption: str = ""
    span: Span = WHOLE
    member: tuple[str, int, int] | None = None
    table: str | None = None
    problem: str = ""

    @property
    def path(self) -> FilePath:
        """What `VideoReader` opens."""
        return Member(Path(self.file), *self.member) if self.member else Path(self.file)

    @property
    def label(self) -> Path:
        """Its path followed by its span, which tells it from every other entry."""
        return Path(f"{self.path}{self.span.suffix}")

    @property
    def is_still(self) -> bool:
        """Whether it has an image's suffix. It may still be an animation."""
        return suffix_of(self.member[0] if self.member else self.file) in IMAGE_SUFFIXES

    @property
    def is_frame_folder(self) -> bool:
        return not self.member and suffix_of(self.file) not in MEDIA_SUFFIXES and is_folder(self.file)

    def with_caption(self, read: Callable[[], str]) -> "Entry":
        """A copy with the caption that `read` returns. If that fails, only this video does."""
        try:
            return self._replace(caption=read())
        except UserError as error:
            return self._replace(problem=str(error))


def clean_caption(text: str) -> str:
    """Return `text` without space round it and with Unix line ends, or raise if it is too long."""
    if len(text := text.strip().replace("\r\n", "\n")) > MAX_CAPTION:
        raise UserError(f"The caption has {len(text):,} characters, and the limit is {MAX_CAPTION:,}.")
    return text


def read_small_text(path: str | Member) -> str:
    """Return the text of a file that holds a caption. One above `MAX_ROW` bytes is refused unread."""
    try:
        with path.open() if isinstance(path, Member) else io.FileIO(path) as file:
            if file.seek(0, os.SEEK_END) > MAX_ROW:
                raise UserError(f"{path} is above the limit of {MAX_ROW:,} bytes. {_how_to_shorten()}")
            file.seek(0)
            return decode_text(file.read(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error


def read_caption(path: str | Member) -> str:
    """Return the caption that is the content of a text file."""
    text = read_small_text(path)
    try:
        return clean_caption(text)
    except UserError as error:
        raise UserError(f"{path}: {error} {_how_to_shorten()}") from None


def _how_to_shorten() -> str:
    return f"Shorten it, or pass {option('captions', False)}."

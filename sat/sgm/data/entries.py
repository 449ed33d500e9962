"""One video of a data set, with its caption and its span."""

from pathlib import Path
from typing import NamedTuple

from sgm.data.video.discovery import IMAGE_SUFFIXES, MEDIA_SUFFIXES, suffix_of
from sgm.data.video.spans import WHOLE, Span
from sgm.errors import UserError
from sgm.io.archives import FilePath, Member
from sgm.io.files import as_user_error, decode_text, is_folder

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
    """

    file: str
    caption: str = ""
    span: Span = WHOLE
    member: tuple[str, int, int] | None = None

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


def clean_caption(text: str) -> str:
    """Return `text` without space round it and with Unix line ends, or raise if it is too long."""
    if len(text := text.strip().replace("\r\n", "\n")) > MAX_CAPTION:
        raise UserError(f"The caption has {len(text):,} characters, and the limit is {MAX_CAPTION:,}.")
    return text


def read_small_text(path: FilePath) -> str:
    """Return the text of a file that holds a caption. No more than `MAX_ROW` bytes are read."""
    with as_user_error(f"{path} cannot be read", "Check its permissions."), path.open("rb") as file:
        data = file.read(MAX_ROW + 1)
    if len(data) > MAX_ROW:
        raise UserError(f"{path} is above the limit of {MAX_ROW:,} bytes for a caption's file.")
    return decode_text(data, path)


def read_caption(path: FilePath) -> str:
    """Return the caption that is the content of a text file."""
    text = read_small_text(path)
    try:
        return clean_caption(text)
    except UserError as error:
        raise UserError(f"{path}: {error} Shorten it, or pass --no-captions.") from None

"""Inputs that are what they seem, and outputs that appear whole or not at all."""

import codecs
import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from sgm.errors import UserError

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"


def user_path(path: PathLike) -> Path:
    """`path` with a leading `~` expanded. Unlike `Path.expanduser`, this takes `~take1.mp4` for a file."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def real_path(path: PathLike) -> Path:
    """Where `path` leads. Unlike `Path.resolve`, this does not raise on a looping link."""
    return Path(os.path.realpath(path))


def is_folder(path: PathLike) -> bool:
    """Unlike `Path.is_dir`, this does not raise on a name that is too long or out of reach."""
    return os.path.isdir(path)  # noqa: PTH112


def check_input(path: PathLike) -> None:
    """Refuse a file that is missing, unreadable, empty or only a Git LFS pointer."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not start:
        raise UserError(f"{path} is empty. Download or copy it again.")
    _refuse_lfs_pointer(start, path)


@contextmanager
def blame(fault: str, fix: str = "Convert it, or leave it out.") -> Iterator[None]:
    """Make any error in reading one input a `UserError`. Decoders raise whatever they trip over."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise UserError(f"{fault} ({cause}). {fix}") from error


def decode_text(data: bytes, path: PathLike) -> str:
    """A text file's bytes, in UTF-8 with or without a byte order mark, or in UTF-16 with one."""
    _refuse_lfs_pointer(data, path)
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from error


def _refuse_lfs_pointer(start: bytes, path: PathLike) -> None:
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


def check_output(path: PathLike, *, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse an output that would destroy an input, or anything else without `overwrite`."""
    path = Path(path)
    if not path.exists():
        return
    for source in map(Path, inputs):
        if source.exists() and (path.samefile(source) or path.resolve() in source.resolve().parents):
            raise UserError(f"The output {path} would replace the input {source}. Choose another output.")
    if not overwrite and not (path.is_dir() and not any(path.iterdir())):
        raise UserError(f"{path} already exists. Choose another output, or pass --overwrite to replace it.")


@contextmanager
def atomic_output(path: PathLike) -> Iterator[Path]:
    """Yield a hidden sibling of `path` to write a file or folder at; it becomes `path` on success."""
    path = Path(path)
    # The suffix stays, since writers choose their format by it.
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        for written in (*partial.rglob("*"), partial):
            _flush(written)
        _move(partial, path)
        _flush(path.parent)
    except OSError as error:
        fix = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Check the path"
        raise UserError(f"Cannot write {path}: {error.strerror or error}. {fix} and run again.") from error
    finally:
        _remove(partial)


def _move(source: Path, target: Path) -> None:
    if not (source.is_dir() and target.is_dir()):
        source.replace(target)
        return
    # A rename cannot replace a folder that has contents.
    displaced = target.rename(source.with_name(f"{source.name}.old"))
    try:
        source.rename(target)
    except BaseException:
        displaced.rename(target)
        raise
    _remove(displaced)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()

"""Paths, checks of input files, and outputs that are locked and written atomically."""

import codecs
import errno
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

import filelock

from sgm.errors import UserError, option

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_WRITE_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some space",
    None: "Check the path and the free space,",  # safetensors gives its cause only in words
}


def user_path(path: PathLike) -> Path:
    """Expand a leading `~`. Unlike `Path.expanduser`, this takes `~take1.mp4` for a file name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def real_path(path: PathLike) -> Path:
    """Resolve links and `..`. Unlike `Path.resolve`, this does not raise on a looping link."""
    return Path(os.path.realpath(path))


def is_folder(path: PathLike) -> bool:
    """Like `Path.is_dir`, but false for a name that is too long or not accessible, where that raises."""
    return os.path.isdir(path)  # noqa: PTH112


def is_utf8(path: Path) -> bool:
    """Whether the path's bytes are UTF-8, which some libraries need."""
    return os.fsencode(path).decode(errors="replace") == str(path)


def check_readable(path: PathLike) -> None:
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
def as_user_error(problem: str, fix: str = "Convert it, or leave it out.") -> Iterator[None]:
    """Re-raise any exception as `UserError("<problem> (<cause>). <fix>")`.

    Decoders raise many types on a bad file, and one bad file must not end a run with a traceback.
    """
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise UserError(f"{problem} ({cause}). {fix}") from error


def decode_text(data: bytes, path: PathLike) -> str:
    """Decode the bytes of the text file `path`: UTF-8 with or without a BOM, or UTF-16 with one."""
    _refuse_lfs_pointer(data, path)
    try:
        return data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}, is not UTF-8 text. Save the file as UTF-8.") from error


def open_text(path: Path) -> TextIO:
    """Open a file that is too long for `decode_text`. Bytes that are not UTF-8 come as lone surrogates."""
    with path.open("rb") as file:
        return path.open(encoding=_encoding(file.read(2)), errors="surrogateescape")


def _encoding(start: bytes) -> str:
    return "utf-16" if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"


def _refuse_lfs_pointer(start: bytes, path: PathLike) -> None:
    if start.startswith(_LFS_POINTER):
        raise UserError(f"{path} is a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")


class Inputs:
    """The input files and folders that no output may replace.

    They are identified by device and inode, so links, `..` and letter case make no difference.
    """

    def __init__(self, paths: Iterable[PathLike]) -> None:
        self._inputs = {identity: Path(path) for path in paths if (identity := _identity(path))}
        # Replacing the folder of a link, or the folder of its target, would also destroy the input.
        folders = {
            folder: path for path in self._inputs.values() for folder in (path.parent, real_path(path).parent)
        }
        self._ancestors = {
            _identity(ancestor): path
            for folder, path in folders.items()
            for ancestor in (folder, *real_path(folder).parents)
        }

    def replaced_by(self, output: PathLike) -> Path | None:
        """Return an input that writing `output` would destroy, or None."""
        identity = _identity(real_path(output))
        return None if identity is None else self._inputs.get(identity) or self._ancestors.get(identity)


def _identity(path: PathLike) -> tuple[int, int] | None:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def refuse_existing(path: PathLike) -> None:
    """Raise if there is anything at `path` but an empty folder."""
    real = real_path(path)
    if is_folder(real) and all(entry.name.startswith(PARTIAL_PREFIX) for entry in real.iterdir()):
        return
    if _identity(real) or os.path.lexists(path):  # a link may lead to a disk that is not mounted
        fix = f"Choose another output, or pass {option('overwrite', True)} to replace it."
        raise UserError(f"{path} already exists. {fix}")


def matches_signature(path: Path, signature: bytes, offset: int = 0) -> bool:
    """Return whether the file has `signature` at `offset`, or could have had it before a crash.

    A crash can leave a file empty, filled with zeros, or cut within the signature.
    """
    try:
        with path.open("rb") as file:
            head = file.read(offset + len(signature))
    except OSError:
        return False
    return not any(head) or (len(head) > offset and signature.startswith(head[offset:]))


@contextmanager
def lock_output(path: PathLike) -> Iterator[None]:
    """Lock `path`, or raise `UserError` if another process has. A process that dies releases its lock."""
    real = real_path(path)
    folder, name = (real, "") if is_folder(real) else (real.parent, real.name)
    lock_file = folder / f"{PARTIAL_PREFIX}{zlib.crc32(os.fsencode(name)):08x}.lock"
    # A soft lock is only a file, which would outlive a job that is killed on another machine.
    lock = filelock.FileLock(lock_file, timeout=0, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another job is writing {path}. Wait for it, or choose another output.") from None
    except OSError:
        pass  # some clusters' file systems have no locks; any other problem shows in the first write
    try:
        yield
    finally:
        _remove(lock_file)  # before releasing it, or this could remove the next process's lock
        lock.release()


@contextmanager
def atomic_output(path: PathLike) -> Iterator[Path]:
    """Write a file or folder so that it appears whole or not at all.

    Yields:
        A hidden path beside `path` to write to. On success it is synced and renamed to `path`. On an error
        it is removed, and an `OSError` becomes a `UserError`. A folder keeps its entries of other names.

    Example:
        >>> with atomic_output("scores.json") as partial:
        ...     partial.write_text("{}")
        2
        >>> Path("scores.json").read_text()
        '{}'
    """
    path = Path(path)
    # The suffix stays, since writers choose their format by it.
    partial = path.with_name(f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        with write_errors(path):
            # Look before making the parents: `new/../old` exists only afterwards, and must not be replaced.
            was_folder = path.is_dir()
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial
            for written in (*partial.rglob("*"), partial):
                _flush(written)
            if was_folder and partial.is_dir():
                _replace_folder(partial, path)
            else:
                partial.replace(path)
            _flush(path.parent)
    finally:
        _remove(partial)


@contextmanager
def atomic_files(folder: Path, replaced: Callable[[], Iterable[Path]]) -> Iterator[Path]:
    """Write files to a folder so that they appear all together or not at all.

    A new folder appears by one rename. One that exists stays in place with its other files, and the new
    ones are renamed into it, which an error undoes.

    Args:
        replaced: Lists the folder's files that give way to the new ones.

    Yields:
        A hidden folder to write to.
    """
    place = folder if is_folder(folder) else folder.parent  # on the same disk
    partial = place / f"{PARTIAL_PREFIX}{uuid.uuid4().hex[:12]}"
    try:
        with write_errors(folder):
            if os.path.lexists(folder) and not is_folder(folder):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            partial.mkdir(parents=True)
            yield partial
            for written in (*partial.iterdir(), partial):
                _flush(written)
            if is_folder(folder):
                _exchange_files(partial, folder, replaced())
                _flush(folder)
            else:
                partial.rename(folder)
                _flush(place)
    finally:
        _remove(partial)


def _exchange_files(source: Path, target: Path, replaced: Iterable[Path]) -> None:
    displaced = target / f"{source.name}.old"
    # The first name leaves first and arrives last, so a kill leaves no part that looks like a whole.
    moves = [(file, displaced / file.name) for file in replaced]
    moves += [(file, target / file.name) for file in sorted(source.iterdir(), reverse=True)]
    displaced.mkdir()
    with ExitStack() as undo:
        undo.callback(displaced.rmdir)
        for old, new in moves:
            old.rename(new)
            undo.callback(new.rename, old)
        undo.pop_all()
    _remove(displaced)


@contextmanager
def write_errors(path: PathLike) -> Iterator[None]:
    """Re-raise an `OSError` as a `UserError` that says `path` cannot be written."""
    try:
        yield
    except OSError as error:
        fix = _WRITE_FIXES.get(error.errno, "Check the path")
        raise UserError(f"Cannot write {path}: {error.strerror or error}. {fix} and run again.") from error


def _replace_folder(source: Path, target: Path) -> None:
    # A rename cannot replace a folder that has contents.
    displaced = target.rename(source.with_name(f"{source.name}.old"))
    try:
        source.rename(target)
    except BaseException:
        displaced.rename(target)
        raise
    for entry in list(displaced.iterdir()):
        if not os.path.lexists(target / entry.name):  # the user's, such as a note
            entry.rename(target / entry.name)
    _remove(displaced)


def _flush(path: Path) -> None:
    # Windows syncs only what is open for writing, and cannot open a folder.
    if path.is_dir() and not hasattr(os, "O_DIRECTORY"):
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()

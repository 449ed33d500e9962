"""A VAE's folder on the Hugging Face Hub. Files are asked for by name, since some mirrors cannot list any."""

from contextlib import suppress
from http import HTTPStatus
from itertools import chain
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from sgm.errors import UserError
from vae_modules.weights.folders import CONFIG_NAME, PLACES, Folder, weight_names

_USUAL_VARIANTS = ("fp16", "bf16")


class HubFolder(Folder):
    """A Hub repository. Only the VAE's files are downloaded: a pipeline's other models are large."""

    def __init__(self, source: str, subfolder: str = "", revision: str | None = None) -> None:
        self._revision = revision
        self._snapshot: Path | None = None  # the commit's folder in the cache, once a file has shown it
        self._failure: BaseException | None = None  # why a file did not come, other than that there is none
        self.source = source
        for config in (Path(subfolder, place, CONFIG_NAME) for place in PLACES):
            if isinstance(self._cached(config), str) and self._has(config):
                break  # which fixes the commit, and the cache knows which files a commit lacks
        super().__init__(source, subfolder)

    @property
    def _root(self) -> Path:
        return self._snapshot or Path(self.source)

    @property
    def _commit(self) -> str | None:
        """What to ask for, since a branch may move between two files."""
        return self._snapshot.name if self._snapshot else self._revision

    def _has(self, file: Path) -> bool:
        # Without a network, the client tries for half a minute for each file that it has not cached.
        is_known_missing = self._snapshot and self._cached(file) is hub._CACHED_NO_EXIST
        asks = not (is_known_missing or _is_unreachable(self._failure))
        path = (asks and self._download(file)) or self._cached(file)
        if isinstance(path, str):
            self._snapshot = Path(path).parents[len(file.parts) - 1]
        return isinstance(path, str)

    def _cached(self, file: Path) -> object:
        try:
            return hub.try_to_load_from_cache(self.source, file.as_posix(), revision=self._commit)
        except ValueError as error:
            raise UserError(f"{self.source} does not exist, and is not valid on the Hub: {error}") from error

    def _download(self, file: Path) -> str | None:
        try:
            return str(hub.hf_hub_download(self.source, file.as_posix(), revision=self._commit))
        except Exception as error:  # the Hub's errors and its HTTP client's share no narrower base
            cause = (error.__cause__ or error) if isinstance(error, errors.LocalEntryNotFoundError) else error
            if not _is_missing_file(cause):
                self._failure = cause
            return None

    def _no_model(self, subfolder: str, names: list[str]) -> UserError:
        if isinstance(self._failure, errors.RevisionNotFoundError):
            return UserError(
                f"{self.source} has no branch, tag or commit {self._revision}. Check the revision."
            )
        if self._failure is None and self._snapshot is not None:
            return super()._no_model(subfolder, names)
        reason = (
            _explain(self._failure)
            if self._failure
            else "it has no VAE's file there. Check the path or the id."
        )
        return UserError(
            f"{self.source} does not exist as a file or folder, and could not be fetched from the Hugging "
            f"Face Hub: {reason}"
        )

    def _advice_on_weights(self) -> str:
        if self._failure is not None:
            return f"It could not be fetched: {_explain(self._failure)}"
        variants = {*self._variants(), *filter(self._offers, _USUAL_VARIANTS)}
        return self._choose_from(sorted(variants))

    def _offers(self, variant: str) -> bool:
        """Whether the repository has this variant. It downloads nothing."""
        for name in chain.from_iterable(weight_names(variant)):
            url = hub.hf_hub_url(self.source, (self._subfolder / name).as_posix(), revision=self._commit)
            with suppress(Exception):  # this only adds to the message of another error
                hub.get_hf_file_metadata(url)
                return True
        return False


def _status(error: BaseException | None) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None


def _is_missing_file(error: BaseException) -> bool:
    """A mirror answers 404 without the Hub's code for what is missing."""
    if isinstance(
        error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError | errors.LocalEntryNotFoundError
    ):
        return False
    return isinstance(error, errors.EntryNotFoundError) or _status(error) == HTTPStatus.NOT_FOUND


def _is_unreachable(error: BaseException | None) -> bool:
    """A mirror may forbid the files that it lacks and serve the others."""
    return error is not None and _status(error) != HTTPStatus.FORBIDDEN


def _explain(error: BaseException) -> str:
    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"the repository is gated. Accept its terms on its page, and {log_in}."
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"there is no such repository, or it is private. Check the path or the id, or {log_in}."
    if status := _status(error):
        return f"the Hub answered with status {status}, and the cache lacks the files. Check your access."
    if isinstance(error, OSError) and error.errno:  # of the cache's disk
        return f"{error}. Check the cache's folder, or set HF_HOME to another."
    return (
        f"you are offline or the Hub is down ({type(error).__name__}), and the cache lacks the files. "
        "Check the path, or your connection and HF_HUB_OFFLINE."
    )

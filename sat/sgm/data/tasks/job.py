"""The one way to run a task over files and ranks: prepare a job, and then run it.

    prepare   list the inputs; name, check and lock the outputs. It needs no model, so mistakes show at once
    run       keep what an earlier run finished, deal the other files to the replicas, and gather the results

A task fills in the steps that `Job` leaves open. An earlier result is kept only on proof that the same model
and settings made it of the same source. A latent holds that proof itself, and `JournaledJob` records it for
results that cannot.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar, Generic, Self, TypeVar

import torch
from torch.utils.checkpoint import get_device_states, set_device_states

from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.bars import file_bar
from sgm.data.tasks.outputs import Reservation, output_path
from sgm.data.tasks.results import FileResults, Tally
from sgm.data.video.alpha import check_channels
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.recovery import shared_by, within_less_if_need_be
from sgm.inference.replica import Replica
from sgm.io.archives import file_size
from sgm.io.digests import weights_digest
from sgm.io.files import PathLike
from sgm.parallel.agreement import check_job_agreement
from sgm.parallel.distributed import world_rank, world_size
from sgm.parallel.grid import Grid
from sgm.parallel.world import run_once

logger = logging.getLogger(__name__)

T = TypeVar("T")
Result = TypeVar("Result")


@dataclass(kw_only=True, eq=False)
class Job(ABC, Generic[T]):
    """A task over files, with a result of type `T` for each. Every rank makes the same calls.

    Attributes:
        overwrite: Whether outputs that exist may be replaced.
        timestep: For a decoder that takes one, in place of its own.
        progress: Whether to show progress bars.
        files: The inputs, once it is prepared.

    Example:
        >>> from sgm.data import EncodeJob
        >>> with EncodeJob("clips", "latents").prepare() as job:
        ...     results = job.run(load_vae("model"))
        >>> [file.name for file in results.done]
        ['a.mp4', 'b.mp4']
    """

    overwrite: bool = False
    timestep: float | None = None
    progress: bool = False

    # Most jobs change what `prepare` has found at their outputs, so a second run would go by old findings.
    _runs_once: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.files: list[InputFile] = []
        self._is_prepared = False
        self._has_run = False
        self._replica: Replica | None = None

    @contextmanager
    def prepare(self, protect: Iterable[Path] = ()) -> Iterator[Self]:
        """List the inputs, refuse outputs that may not be written, and keep other jobs off them meanwhile.

        Args:
            protect: Files besides the inputs that must never be replaced, such as the model's.
        """
        with Reservation(protect, self.overwrite) as self._reservation:
            self._prepare()
            self._is_prepared = True
            self._has_run = False
            try:
                yield self
            finally:
                self._is_prepared = False

    def run(self, vae: Autoencoder) -> FileResults[T]:
        """Do the files that no earlier run has finished.

        Args:
            vae: The same model on every rank. Its plan says which ranks form a replica.

        Returns:
            The results of all files, on every rank. A file fails by a `UserError`, or if no schedule fits
            in the GPU. The failure of a file that the user named alone is raised instead.
        """
        video_channels(vae)  # here, or each file would fail of it
        if world_size() > 1:  # one machine may hold a stale copy
            check_job_agreement(model_facts(vae), vae.runner.effective_plan, vae.device)
        return self._run(Replica(vae, self.timestep))

    @abstractmethod
    def _prepare(self) -> None:
        """On every rank: set `files`, and have rank 0 reserve the outputs."""

    def _resume(self) -> dict[InputFile, T]:
        """On every rank: check the model, and return the earlier results that are still right."""
        return {}

    def _process(self, file: InputFile) -> T:
        """On a replica's leader: do one file. A task defines this, or else `_process_share`."""
        raise NotImplementedError

    def _process_share(self, files: list[InputFile], tally: Tally[T]) -> None:
        """On a replica's leader: do all of its files."""
        for file in files:
            try:
                tally.finish(file, self._within_memory(partial(self._process, file), file))
            except UserError as error:
                tally.fail(file, error)

    def _conclude(self, results: FileResults[T]) -> None:
        """On every rank: act on the results of all."""

    @property
    def replica(self) -> Replica:
        """This rank's, while the job runs a model."""
        assert self._replica is not None
        return self._replica

    @property
    def vae(self) -> Autoencoder:
        return self.replica.vae

    @property
    def channels(self) -> int:
        """Those of the videos that the model takes and gives."""
        return video_channels(self.vae)

    @torch.no_grad()
    def _run(self, replica: Replica | None) -> FileResults[T]:
        """Without a replica no model runs, and each rank takes files of its own."""
        if not self._is_prepared or (self._has_run and self._runs_once):
            raise RuntimeError("Run a job once, within `with job.prepare():`.")
        self._replica = replica
        try:
            kept = {file: result for file, result in self._resume().items() if not file.problem}
            results = self._share([file for file in self.files if file not in kept]).gather(self.files, kept)
            self._conclude(results)
        finally:
            self._replica = None  # so that the model can be freed before the next is loaded
        self._has_run = True
        return results

    def _share(self, files: list[InputFile]) -> Tally[T]:
        """Do this rank's part of `files`."""
        replica = self._replica
        share, shares = (
            (replica.grid.replica, replica.grid.replicas) if replica else (world_rank(), world_size())
        )
        if replica and files and len(self.files) == 1 and shares > 1:
            _warn_of_idle_ranks(replica)
        # Dealt out largest first, the shares take about as long as each other.
        order = run_once(lambda: sorted(range(len(files)), key=lambda index: -_size(files[index])))
        mine = [files[index] for index in order[share::shares]]
        tally = Tally[T](file_bar(mine, shares, self.progress))
        if replica and not replica.is_leader:
            replica.follow()
            return tally
        for file in mine:
            if file.problem:
                tally.fail(file, UserError(file.problem))
        if readable := [file for file in mine if not file.problem]:
            self._process_share(readable, tally)
        if replica:
            replica.release()
        return tally

    def _prepare_without_input(self, output: PathLike) -> None:
        """Reserve one output, which also stands for the job's only file."""
        path = output_path(output)
        run_once(lambda: self._reservation.claim(path))
        self.files = [InputFile(path, path.name, root=path, alone=True)]

    def _within_memory(self, work: Callable[[], Result], file: InputFile) -> Result:
        """Start `work` again within less if the GPU runs out. At last that is a failure of this file."""
        grid = self._replica.grid if self._replica else Grid()
        on_cpu = torch.get_rng_state()
        on_devices = get_device_states(self.vae.last_layer if self._replica else None)

        def rewind() -> None:  # so that a decoder draws the same noise again
            torch.set_rng_state(on_cpu)
            set_device_states(*on_devices)

        try:
            return within_less_if_need_be(work, grid, rewind)
        except shared_by(grid):
            raise UserError(
                f"The device ran out of memory on {file.path}. Free some, or share each frame among ranks."
            ) from None


def video_channels(vae: Autoencoder) -> int:
    """3 for a model of RGB, and 4 for one with alpha. Any other is refused, since no file fits it."""
    taken = vae.encoder.in_channels
    given = vae.decoder.out_channels
    if taken != given:
        raise UserError(
            f"The encoder takes {taken} channels, and the decoder gives {given}. Make their params agree."
        )
    check_channels(taken, "To work on video files, a model's image channels")
    return taken


def model_facts(vae: Autoencoder) -> dict[str, object]:
    """What tells one model from another of the same architecture."""
    return {
        "the checksum of the model's weights": weights_digest(vae.state_dict()),
        "the model's norm window": vae.norm_window,
        "the model's latent scale": vae.latent_scale,
    }


def _warn_of_idle_ranks(replica: Replica) -> None:
    ranks = world_size()
    logger.warning(
        "There is one video, so %d of %d ranks are idle replicas. To share it, use a plan that covers "
        "them all, such as plan.time=%d.",
        ranks - replica.grid.size,
        ranks,
        ranks,
    )


def _size(file: InputFile) -> int:
    try:
        return file_size(file.path)
    except OSError:  # reading it reports why
        return 0

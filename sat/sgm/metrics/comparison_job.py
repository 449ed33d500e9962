"""The job that scores several models and codecs, and writes their table."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from sgm.data.tasks.job import video_channels
from sgm.data.tasks.journaled import digest
from sgm.data.tasks.outputs import output_path
from sgm.data.video.alpha import RGB
from sgm.data.video.discovery import walk
from sgm.errors import UserError, option
from sgm.inference.autoencoder import Autoencoder
from sgm.io.files import PathLike, is_folder, real_path, user_path
from sgm.io.journal import Journal
from sgm.metrics.comparison import Comparison, strip_paths
from sgm.metrics.evaluation import EvaluationJob
from sgm.metrics.frechet import FeatureExtractor
from sgm.metrics.latent_plots import check_can_plot, plot_path
from sgm.metrics.perceptual import PerceptualDistance
from sgm.parallel.world import run_once

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class ComparisonJob(EvaluationJob):
    """An evaluation with a row for each model and codec. With an `output`, it goes on after a kill.

    Attributes:
        models: Their names.
        reconstructions: A folder for each other codec, as for `evaluate_reconstructions`.
        output: The table's file, as for `Comparison.save`, or a folder for an evaluation.json.
        strips: Whether each row gets a strip of frames beside the table.
        latents: Whether to take the models' `latent_measures` too, and plot them beside the table.

    Example:
        >>> with ComparisonJob("clips", models=["model"], output="table.md").prepare() as job:
        ...     comparison = job.compare(load_vae)
        ...     [path.name for path in job.save(comparison)]
        ['table.md', 'table.1-model.png']
    """

    models: Sequence[str] = ()
    reconstructions: Sequence[str] = ()
    output: PathLike | None = None
    strips: bool = True

    @contextmanager
    def prepare(self, protect: Iterable[Path] = ()) -> Iterator[Self]:
        with super().prepare(itertools.chain(self._reconstructed_files(), protect)):
            yield self

    def compare(
        self,
        load: Callable[[str], Autoencoder],
        device: torch.device | str = "cpu",
        perceptual: PerceptualDistance | None = None,
        features: Sequence[FeatureExtractor] = (),
    ) -> Comparison:
        """Score every row. `load` gives the model of a name, so that only one is in memory at a time.

        All rows are scored on the first model's channels.

        Args:
            device: Where the codecs are scored. The models, `perceptual` and `features` must be on it too.
        """
        loaded = {name: load(name) for name in self.models[:1]}
        channels = next(map(video_channels, loaded.values()), RGB)

        def model(name: str) -> Autoencoder:
            vae = loaded.pop(name) if name in loaded else load(name)
            if (own := video_channels(vae)) != channels:
                raise UserError(
                    f"{self.models[0]} has {channels} image channels and {name} has {own}, so their scores "
                    "do not compare. Evaluate them one at a time."
                )
            return vae

        codecs = {
            folder: self.run_on_reconstructions(folder, device, perceptual, features, channels)
            for folder in self.reconstructions
        }
        models = {name: self.run(model(name), perceptual, features) for name in self.models}
        return Comparison(models | codecs, perceptual.name if perceptual else "")

    def save(self, comparison: Comparison, **details: Any) -> list[Path]:
        """Write the table and its pictures, and return their paths. `details` go to `Comparison.save`."""
        if (table := self._table) is None:
            return []
        return run_once(
            lambda: comparison.save(table, strips=self._has_strips, plots=self.latents, **details)
        )

    def _prepare(self) -> None:
        if self.latents and not self.models:
            raise UserError(
                f"Only a model has latents to measure. Name one, or leave out {option('latents')}."
            )
        super()._prepare()
        self._table: Path | None = None
        if (output := self.output) is None:
            return
        self._table, self._has_strips = run_once(lambda: self._reserve(output_path(output)))
        if self._journal is None and not self.inputs[0].alone:
            self._journal = Journal(self._table.parent, f"receipts-{digest(self._table.name)}")

    def _reserve(self, output: Path) -> tuple[Path, bool]:
        """Return the table's path, and whether strips go beside it."""
        table = output / "evaluation.json" if is_folder(output) or not output.suffix else output
        source = self.inputs[0].root
        is_among_inputs = real_path(source) in real_path(table).parents
        if self.latents:
            check_can_plot()
            if is_among_inputs:
                raise UserError(
                    f"The latents' plots would count as an input inside {source}. Choose an "
                    f"{option('output')} outside it."
                )
            self._reservation.claim(plot_path(table), self.inputs)
        has_strips = self.strips
        if has_strips and is_among_inputs:
            logger.warning("No strips are written inside %s, where they would count as inputs.", source)
            has_strips = False
        strips = strip_paths(table, [*self.models, *self.reconstructions]) if has_strips else []
        for path in (table, *strips):
            self._reservation.claim(path, self.inputs)
        return table, has_strips

    def _reconstructed_files(self) -> Iterator[Path]:
        for path in map(user_path, self.reconstructions):
            yield from map(Path, walk(path, frame_folders=False)) if is_folder(path) else [path]

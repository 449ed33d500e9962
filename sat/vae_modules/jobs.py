"""Where jobs meet saved models: the files to protect, the fingerprint, and the job that exports one."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from sgm.data.latents.file import is_own_latent
from sgm.data.latents.manifest import MANIFEST_FORMAT
from sgm.data.latents.recipes import encoder_fingerprint
from sgm.data.sources.inputs import InputFile
from sgm.data.tasks.job import Job
from sgm.data.tasks.outputs import output_path
from sgm.data.tasks.results import FileResults
from sgm.data.video.discovery import MEDIA_SUFFIXES
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.archives import on_disk
from sgm.io.files import PathLike, is_folder, real_path, user_path
from sgm.io.reports import is_report
from sgm.metrics.comparison import COMPARISON_FORMAT
from sgm.metrics.scores import EVALUATION_FORMAT
from sgm.parallel.world import run_once
from vae_modules.loading import model_files
from vae_modules.weights.export import SINGLE_FILE_SUFFIXES, export_model
from vae_modules.weights.replacing import check_not_pipeline

_REPORT_FORMATS = (MANIFEST_FORMAT, EVALUATION_FORMAT, COMPARISON_FORMAT)


def files_to_protect(source: str) -> Iterator[Path]:
    """A saved model's, for `Job.prepare`. Earlier results that are kept among them may be replaced."""
    yield real_path(user_path(source))
    for file in model_files(source):
        if not (
            file.suffix.lower() in MEDIA_SUFFIXES or is_own_latent(file) or is_report(file, _REPORT_FORMATS)
        ):
            yield file


def load_with_fingerprint(
    load: Callable[[torch.dtype, str], Autoencoder], dtype: torch.dtype, device: torch.device
) -> tuple[Autoencoder, list[str]]:
    """A model, and its encoder's fingerprint from before `dtype` has rounded the weights.

    Args:
        load: Gives the model in a type and on a device, as `partial(load_vae, source)` does.
    """
    vae = load(torch.promote_types(dtype, torch.float32), "cpu")
    fingerprint = run_once(lambda: encoder_fingerprint(vae))
    return vae.to(device, dtype), fingerprint


@dataclass(eq=False)
class ExportJob(Job[Path]):
    """Writes a model to `output`, as `export_model` does. Its one result is that path.

    Example:
        >>> with ExportJob("exported").prepare(files_to_protect("model")) as job:
        ...     [path.name for path in job.run(vae).done.values()]
        ['exported']
    """

    output: PathLike

    def run(self, vae: Autoencoder) -> FileResults[Path]:
        self._model = vae
        return self._run(None)  # the model does not run, so its plan forms no replicas

    def _prepare(self) -> None:
        run_once(lambda: _check_target(output_path(self.output)))
        self._prepare_without_input(self.output)

    def _process(self, file: InputFile) -> Path:
        path = on_disk(file.path)
        export_model(self._model, path)
        return path


def _check_target(path: Path) -> None:
    if os.path.lexists(path) and not is_folder(path) and path.suffix.lower() not in SINGLE_FILE_SUFFIXES:
        kinds = ", ".join(SINGLE_FILE_SUFFIXES)
        raise UserError(f"{path} names a file. Give a folder for diffusers, or one of: {kinds}.")
    check_not_pipeline(path)

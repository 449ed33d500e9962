"""A job's progress bars. Only rank 0 shows any."""

from collections.abc import Sequence

from tqdm import tqdm

from sgm.data.sources.inputs import InputFile
from sgm.parallel.distributed import is_first_rank
from sgm.parallel.world import QUIET_SECONDS


def file_bar(files: Sequence[InputFile], replicas: int, progress: bool) -> tqdm:
    """Progress through one replica's files."""
    shown = progress and is_first_rank() and files and not files[0].alone
    label = "Files" if replicas == 1 else f"Files of replica 1/{replicas}"
    # Batches finish in bursts, so the rate and the time left come from the whole run.
    return tqdm(desc=label, total=len(files), unit="file", smoothing=0, disable=not shown)


def frame_bar(file: InputFile, total: int | None, progress: bool) -> tqdm:
    """Progress through one video. For one of many, it shows only on a terminal, and only if it takes long."""
    if not (progress and is_first_rank()):
        return tqdm(disable=True)
    if file.alone:
        return tqdm(desc=file.name, total=total, unit="frame")
    return tqdm(desc=file.name, total=total, unit="frame", leave=False, delay=QUIET_SECONDS, disable=None)

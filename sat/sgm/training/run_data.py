"""The data sets of a run, and what its checkpoints record of them so that a resume takes the same samples."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from sgm.config import instantiate_from_config, load_partial_from_config
from sgm.data import ClipDataset, synthetic
from sgm.data.clips.catalog import without_weight
from sgm.data.clips.holdout import Mark, choose_videos, find_rows
from sgm.data.dataset import TrainingSet
from sgm.data.video.alpha import RGB
from sgm.data.video.frames import parse_rate
from sgm.errors import UserError
from sgm.io.files import real_path, user_path
from sgm.parallel.distributed import on_first_rank
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint
from sgm.runs.folder import CLIPS_FOLDER, VALIDATION_FOLDER
from sgm.training.places import Place, is_at, place_of

logger = logging.getLogger(__name__)

CLIP_DATASET = "sgm.data.ClipDataset"

_SYNTHETIC_CLIPS = {"train": 32, "valid": 4}
_SPARE_FRAMES = 16  # so that a clip can start at many places


@dataclass(frozen=True)
class DataRecord:
    """What decides a run's samples, besides the config's `data` section and the seed.

    Attributes:
        train, valid: The places of `args.train_data` and `args.valid_data`.
        held_out: The videos of the training data that are kept for validation.
        uses_stills: Whether stills get a share of the steps if the config does not state one.
    """

    train: list[Place]
    valid: list[Place]
    held_out: list[Mark] = field(default_factory=list)
    uses_stills: bool = False

    @classmethod
    def of(cls, args: TrainArgs, uses_stills: bool = False) -> Self:
        """The record of the data that `args` names, with nothing held out."""
        run = args.run_folder
        return cls(_places(args.train_data, run), _places(args.valid_data, run), uses_stills=uses_stills)

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """The record in `checkpoint`."""
        record = checkpoint.record()
        if saved := record.get("data"):
            return cls(**saved | {"held_out": [(name, size) for name, size in saved["held_out"]]})
        # Format 1 has the paths themselves.
        train, valid = (source_names(record["config"], key) for key in ("train_data", "valid_data"))
        run = checkpoint.folder.parent
        return cls(_places(train, run), _places(valid, run))

    @classmethod
    def continued(cls, checkpoint: Checkpoint) -> Self | None:
        """The record in `checkpoint`, unless its run has neither taken a step nor chosen any videos."""
        record = cls.read(checkpoint)
        return record if record.train or checkpoint.record()["progress"]["step"] > 0 else None

    def has_training_data(self, args: TrainArgs) -> bool:
        """Whether `args` names the same. Other weights, or respelt paths, are no change."""
        return _are_at(args.train_data, self.train, args.run_folder)

    def has_validation_data(self, args: TrainArgs) -> bool:
        """Whether `args` names the same, or again names none and the same training data."""
        is_same = _are_at(args.valid_data, self.valid, args.run_folder)
        return is_same and (bool(self.valid) or self.has_training_data(args))


@dataclass(frozen=True)
class RunData:
    """The clips to train on and to score.

    Attributes:
        is_validation: Whether training never sees the videos that are scored.
    """

    train: TrainingSet
    valid: TrainingSet
    is_validation: bool
    record: DataRecord


def open_data(
    config: dict[str, Any], args: TrainArgs, earlier: DataRecord | None, channels: int = RGB
) -> RunData:
    """Open `args.train_data` and `args.valid_data`. All ranks must call it.

    Args:
        config: The `data` section.
        earlier: The record of a run that goes on. Its choices hold.
        channels: The model's.
    """
    record = DataRecord.of(args, uses_stills=earlier is None or earlier.uses_stills)
    build = _builder(config, args, channels)
    is_share_open = config["target"] == CLIP_DATASET and "image_share" not in (config.get("params") or {})
    if record.uses_stills and is_share_open:
        build = partial(build, image_share="auto")

    train = build(sources=args.train_data)
    rows: list[int] = []
    if isinstance(train, ClipDataset):
        _leave_out_own_videos(train, args)
        marks = earlier.held_out if earlier else []
        if earlier is None and not args.valid_data:
            marks = on_first_rank(partial(choose_videos, train, args.eval_iters))
        elif earlier and marks and not on_first_rank(partial(earlier.has_training_data, args)):
            marks = on_first_rank(partial(choose_videos, train, args.eval_iters, marks))
        record = replace(record, held_out=marks)
        if rows := on_first_rank(partial(find_rows, train, marks)):
            train.hold_out(rows)

    if args.valid_data:
        return RunData(train, build(sources=args.valid_data), is_validation=True, record=record)
    if rows:
        logger.info(
            "There is no args.valid_data, so %d of the videos are held out for validation.", len(rows)
        )
    else:
        logger.info("There is no args.valid_data, so the scores and `best` are those of training videos.")
    return RunData(train, train, is_validation=bool(rows), record=record)


def open_synthetic_data(config: dict[str, Any], args: TrainArgs, channels: int) -> RunData:
    """The quick run's clips, drawn in its folder. All ranks must call it."""
    params = load_partial_from_config(config).keywords
    build = _builder(config, args, channels)
    train, valid = on_first_rank(partial(_draw_clips, args.run_folder / CLIPS_FOLDER, params, channels))
    return RunData(
        build(sources=train),
        build(sources=args.valid_data or valid),
        is_validation=True,
        record=DataRecord.of(args),
    )


def open_validation_data(config: dict[str, Any], args: TrainArgs, channels: int) -> RunData | None:
    """The data of a loaded model that takes no step."""
    if not args.valid_data:
        return None
    valid = _builder(config, args, channels)(sources=args.valid_data)
    return RunData(valid, valid, is_validation=True, record=DataRecord.of(args))


def source_names(config: dict[str, Any], key: str) -> list[str]:
    """The sources under a key of `args`. A config may give one in place of a list."""
    value = (config.get("args") or {}).get(key)
    if value is None:
        return []
    return [str(name) for name in (value if isinstance(value, list) else [value])]


def _builder(config: dict[str, Any], args: TrainArgs, channels: int) -> Callable[..., Any]:
    """What makes a data set of `sources`. One that is no `ClipDataset` sees to its channels itself."""
    build = partial(instantiate_from_config, config, seed=args.seed)
    stated = load_partial_from_config(config)
    if not (isinstance(stated.func, type) and issubclass(stated.func, ClipDataset)):
        return build
    if stated.keywords.get("channels", channels) != channels:
        raise UserError(f"data.params.channels differs from the model's {channels} channels. Leave it out.")
    return build if channels == RGB else partial(build, channels=channels)  # a subclass may not take it


def _draw_clips(folder: Path, data_params: dict[str, Any], channels: int) -> list[list[str]]:
    """Synthetic videos to train on and to validate on, long enough for the clips that the config asks for."""
    logger.info("There is no args.train_data, so training takes synthetic clips, drawn in %s.", folder)
    seconds = data_params.get("num_frames", 17) / float(parse_rate(data_params.get("fps") or synthetic.FPS))
    frames = math.ceil(seconds * synthetic.FPS) + _SPARE_FRAMES
    return [
        [str(path) for path in synthetic.write_clips(folder / name, count, seed, frames, channels=channels)]
        for seed, (name, count) in enumerate(_SYNTHETIC_CLIPS.items())
    ]


def _leave_out_own_videos(dataset: ClipDataset, args: TrainArgs) -> None:
    """A run inside a folder of its data would resume on its own side-by-side videos too."""
    own = real_path(args.run_folder / VALIDATION_FOLDER)
    if any(own.is_relative_to(real_path(user_path(without_weight(name)))) for name in args.train_data):
        resolve = cache(real_path)
        files = (Path(dataset.paths.entry(row).file) for row in range(len(dataset.paths)))
        dataset.paths.leave_out([row for row, file in enumerate(files) if resolve(file.parent) == own])


def _places(names: list[str], run: Path) -> list[Place]:
    return [place_of(name, run) for name in names]


def _are_at(names: list[str], places: list[Place], run: Path) -> bool:
    """Whether each name is at one of the places, and each place has a name."""
    if _places(names, run) == places:  # the usual case, which need not compare all pairs
        return True
    found = [{index for index, place in enumerate(places) if is_at(name, place, run)} for name in names]
    return all(found) and len(set().union(*found)) == len(places)

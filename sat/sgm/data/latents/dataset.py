"""Training on a folder of latents: a data set, and a sampler whose batches hold one shape."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Sampler

from sgm.data.latents.file import LatentReader, Recipe
from sgm.data.latents.manifest import MANIFEST_NAME, Manifest, read_latent_manifest
from sgm.errors import UserError, option
from sgm.inference.latent_scale import LatentScale
from sgm.inference.regularizers import LOG_VARIANCE_RANGE
from sgm.io.files import PathLike, user_path
from sgm.io.packed import PackedList
from sgm.parallel import distributed
from sgm.parallel.timeline import Timeline
from sgm.volumes.boxes import ceil_div


class LatentDataset(Dataset[dict[str, Any]]):
    """The latents that `encode_videos` listed in a folder's manifest, also if its job was killed.

    An item is a dict of `latent`, `caption` ("" if it has none) and `source` (the video's name). The latent
    is float32 `[C, t, h, w]`, with the model's latent scale applied. From moments, it is drawn anew at each
    access, with PyTorch's global generator. Tokens are int64 `[t, h, w]`. Where a video was padded with its
    last frame, the last latent frame is left out, since a model would learn a frozen end from it.

    Args:
        folder: The output of `encode_videos`, in any format.
        scale: A `LatentScale` or a scaling factor, to apply instead of the one that the manifest records.
        scaled: If false, give latents as the encoder does. One of the two is needed if the scale is unknown.

    Attributes:
        buckets: The indices of the items of each latent shape, `(t, h, w)`.

    Example:
        >>> _ = encode_videos(vae, "clips", "latents")
        >>> dataset = LatentDataset("latents")
        >>> loader = torch.utils.data.DataLoader(dataset, batch_sampler=BucketSampler(dataset, 2))
        >>> next(iter(loader))["latent"].shape
        torch.Size([2, 4, 3, 2, 3])
    """

    def __init__(
        self, folder: PathLike, scale: LatentScale | float | None = None, scaled: bool = True
    ) -> None:
        self.folder = user_path(folder)
        manifest = read_latent_manifest(self.folder)
        if manifest is None or not manifest.latents:
            raise UserError(
                f"{self.folder} has no {MANIFEST_NAME} that lists latents. Encode a folder or a manifest "
                f"of videos, with this as the {option('output')}. That keeps the latents that are there."
            )
        if manifest.recipe["kind"] == "moments" and not manifest.gaussian:
            raise UserError(
                f"{self.folder} holds the moments of a model whose latent is not drawn from a Gaussian. "
                f"Encode again with {option('store', 'sample')}, or {option('store', 'tokens')}."
            )
        self._scale = _choose_scale(manifest, scale, scaled, self.folder)
        self._timeline = Timeline(manifest.time_factor, *manifest.clip_and_tail)
        self._rows = PackedList((row["latent"], row["caption"], row["source"]) for row in manifest.latents)
        indices = defaultdict(list)
        for index, row in enumerate(manifest.latents):
            indices[self._length(row["frames"]), *row["shape"][3:]].append(index)
        self.buckets: dict[tuple[int, ...], np.ndarray] = {
            key: np.array(indices[key]) for key in sorted(indices)
        }

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        name, caption, source = self._rows[index]
        reader = LatentReader(self.folder / name)
        if reader.info is None:
            raise UserError(f"{reader.path} has been replaced by another program's file. Encode it again.")
        (stored,) = reader.chunks(reader.shape[2])
        whole = stored[:, :, : self._length(reader.info.video.frames)]
        latent = _draw(whole, reader.info.recipe, self._scale)[0]
        return {"latent": latent, "caption": caption, "source": source}

    def _length(self, frames: int) -> int:
        """The latent frames that stand for no padding."""
        return self._timeline.latents(self._timeline.trimmed(frames))


def _choose_scale(
    manifest: Manifest, given: LatentScale | float | None, scaled: bool, folder: Path
) -> LatentScale:
    if not scaled or manifest.recipe["kind"] == "tokens":
        if given is not None:
            raise UserError("Neither tokens nor the latents of scaled=False have a scale. Leave out `scale`.")
        return LatentScale()
    if given is None:
        given = LatentScale.from_record(manifest.latent_scale)
    elif not isinstance(given, LatentScale):
        if not 0 < given < math.inf:
            raise UserError(f"scale is {given}. Give a positive factor, or a LatentScale.")
        given = LatentScale(given)
    if not given.is_known:
        raise UserError(
            f"The latent scale of the model that encoded {folder} is unknown. Give the one that your "
            "diffusion model expects, as in LatentDataset(folder, scale=0.7), or pass scaled=False for "
            "unscaled latents."
        )
    return given


def _draw(stored: Tensor, recipe: Recipe, scale: LatentScale) -> Tensor:
    if recipe.kind == "tokens":
        return stored[:, 0].long()
    applied = recipe.applied_scale
    values = stored.float()
    if recipe.kind != "moments":
        return values if applied == scale else scale.apply(applied.remove(values))
    mean, log_variance = (applied.remove_from_moments(values) if recipe.scaled else values).chunk(2, dim=1)
    return scale.apply(mean + (log_variance.clamp(*LOG_VARIANCE_RANGE) / 2).exp() * torch.randn_like(mean))


class BucketSampler(Sampler[list[int]]):
    """A `DataLoader`'s `batch_sampler` for a `LatentDataset`. Each batch holds latents of one shape.

    Under DDP, all ranks get the same number of batches, and at each step batches of the same size and shape,
    so none waits for another. As with `DistributedSampler`, call `set_epoch` before each epoch.

    Args:
        dataset: The latents.
        batch_size: The items in one rank's batch.
        shuffle: Draw the order of the items and of the batches from `seed` and the epoch.
        seed: The same on every rank.
        drop_last: Leave out each shape's last step if it is not full. Otherwise that step is smaller, and
            repeats up to `num_replicas - 1` items so that the ranks get equal shares.
        num_replicas, rank: The number of data-parallel ranks, and this one. By default, the world's.
    """

    def __init__(
        self,
        dataset: LatentDataset,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        num_replicas: int | None = None,
        rank: int | None = None,
    ) -> None:
        self._replicas = distributed.world_size() if num_replicas is None else num_replicas
        self._rank = distributed.world_rank() if rank is None else rank
        if batch_size < 1 or seed < 0 or not 0 <= self._rank < self._replicas:
            raise UserError(
                "A sampler needs a batch_size of at least 1, a seed of at least 0 and a rank below "
                f"num_replicas, not {batch_size}, {seed} and {self._rank} of {self._replicas}."
            )
        self._buckets = list(dataset.buckets.values())
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = 0
        self._step_size = batch_size * self._replicas
        smallest_step = self._step_size if drop_last else 1
        # Each step's bucket, and the place of its first item there.
        self._steps = [
            (bucket, start)
            for bucket, indices in enumerate(self._buckets)
            for start in range(0, len(indices) - smallest_step + 1, self._step_size)
        ]
        if not self._steps:
            raise UserError(
                f"No shape has the {self._step_size} latents of a full step. "
                "Lower batch_size, or unset drop_last."
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the order of the next pass."""
        self._epoch = epoch

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self._seed, self._epoch])
        arrange = random.permutation if self._shuffle else np.asarray
        buckets = [arrange(indices) for indices in self._buckets]
        for step in arrange(np.arange(len(self))):
            bucket, start = self._steps[step]
            count = min(self._step_size, len(buckets[bucket]) - start)
            places = start + self._rank + self._replicas * np.arange(ceil_div(count, self._replicas))
            yield buckets[bucket].take(places, mode="wrap").tolist()

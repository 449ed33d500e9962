"""What a student learns from in a distillation, and how it gets more steps out of its teacher's work."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sgm.inference.autoencoder import Autoencoder
from sgm.io.transfers import upload
from sgm.runs.args import TrainArgs
from sgm.training.losses import Terms
from sgm.training.precision import MixedPrecision
from sgm.volumes.boxes import ceil_div

_ORDER, _CROP = 20, 21  # streams of random numbers


@dataclass(frozen=True)
class Lesson:
    """A micro-batch as the teacher has worked it.

    Attributes:
        latent: `[B, C, t, h, w]`, as the teacher's regulariser gave it, with these `terms`.
        pictures: What the teacher decodes that to, `[B, 3, T, H, W]`.
        clips: What was encoded, if the student has an encoder to train.
        samples: Each clip's place in the run, from which the step's random numbers follow.
    """

    latent: Tensor
    terms: Terms
    pictures: Tensor
    clips: Tensor | None
    samples: Sequence[int]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The lesson with `function` applied to its latent and its videos."""
        clips = None if self.clips is None else function(self.clips)
        return replace(self, latent=function(self.latent), pictures=function(self.pictures), clips=clips)


@torch.no_grad()
def teacher_pictures(
    teacher: Autoencoder, latent: Tensor, clips: Tensor, precision: MixedPrecision
) -> Tensor:
    """What `teacher` decodes the `latent` `[B, C, t, h, w]` of `clips` to, in their shape and type."""
    frames, height, width = clips.shape[2:]
    with precision.autocast():
        return teacher.decode(latent.detach())[:, :, :frames, :height, :width].to(clips.dtype)


class Rounds:
    """Which step of the data set each step of the run takes.

    A round takes the next `args.teacher_pool` clips, as whole steps: first in order, and then shuffled, until
    each has been used `args.teacher_reuse` times. So a replica meets only its own clips again, and a step
    depends on nothing but its number, on any ranks and after any resume.

    Args:
        args: The `args` section.
        step_size: The clips in a step, over all replicas.
        done: The clips that the run has trained on so far.

    Attributes:
        first_sample: Where the data set must begin, for the round that is under way.
    """

    def __init__(self, args: TrainArgs, step_size: int, done: int) -> None:
        self._seed = args.seed
        self._reuse = args.teacher_reuse
        self._step_size = step_size
        self._length = ceil_div(args.teacher_pool, step_size) if self._reuse > 1 else 1
        self._step, self._offset = divmod(done, step_size)  # an offset is left if the batch size has changed
        self.first_sample = (
            self._step // (self._length * self._reuse) * self._length * step_size + self._offset
        )

    def lessons(
        self, taught: Iterator[Lesson], turns: int, device: torch.device
    ) -> Generator[Lesson, None, None]:
        """This replica's micro-batches, `turns` in a step, from those `taught` from `first_sample` on."""
        if self._reuse == 1:
            yield from taught
        pool: list[list[Lesson]] = []
        while True:
            sweep, place = divmod(self._step, self._length)
            if place == 0 and sweep % self._reuse == 0:
                pool.clear()
            needed = place + 1
            if sweep % self._reuse:
                place = np.random.default_rng([self._seed, _ORDER, sweep]).permutation(self._length)[place]
                needed = self._length  # after a resume too, or the next round would begin with what was left
            while len(pool) < needed:
                pool.append([lesson.mapped(Tensor.cpu) for lesson in islice(taught, turns)])
            for lesson in pool[place]:
                start = self._step * self._step_size + self._offset
                samples = [start + (index - self._offset) % self._step_size for index in lesson.samples]
                yield replace(lesson.mapped(partial(upload, device=device)), samples=samples)
            self._step += 1


def cropped(lesson: Lesson, side: int, student: Autoencoder, seed: int) -> Lesson:
    """A random square of each clip, of `side` pixels rounded up to whole latents, with its latents."""
    patch = student.latent_scale.patch_side(student.latent_channels)
    cell = patch * student.decoder.out_scale.space  # statistics by place in a patch must keep their places
    cells = [length // cell for length in lesson.pictures.shape[3:]]
    if min(cells) == 0:
        return lesson
    size = np.minimum(cells, ceil_div(side, cell))
    randoms = (np.random.default_rng([seed, _CROP, index]) for index in lesson.samples)
    corners = [random.integers(np.array(cells) - size + 1, size=2).tolist() for random in randoms]

    def crop(x: Tensor) -> Tensor:
        unit = patch if x is lesson.latent else cell
        rows, columns = (unit * size).tolist()
        parts = (
            clip.narrow(2, unit * top, rows).narrow(3, unit * left, columns)
            for clip, (top, left) in zip(x, corners, strict=True)
        )
        return torch.stack([*parts])

    return lesson.mapped(crop)


def encoder_error(student: Autoencoder, lesson: Lesson, precision: MixedPrecision) -> Tensor:
    """The mean squared error of the latents of its `student_encoder`, in the diffusion model's units."""
    assert student.student_encoder is not None and lesson.clips is not None
    with precision.autocast():
        moments = student.runner(
            student.student_encoder, lesson.clips, checkpoint=student.checkpoint_activations
        )
    latents = moments[:, : student.latent_channels], lesson.latent
    ours, theirs = (student.latent_scale.apply(z.to(lesson.clips.dtype)) for z in latents)
    return F.mse_loss(ours, theirs)

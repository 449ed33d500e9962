"""One training step, and the state that it updates: weights, optimizers, EMA and loss scale."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple, TypeVar, cast

import torch
from torch import nn

from sgm.data.video.zooming import shrink
from sgm.inference.autoencoder import Autoencoder
from sgm.io.tensor_files import Tensors
from sgm.parallel.distributed import average, is_first_rank
from sgm.runs.args import TrainArgs
from sgm.runs.checkpoint import Checkpoint, under
from sgm.training.ema import EMA
from sgm.training.engine import Engine
from sgm.training.latent_noise import with_noise
from sgm.training.losses import AutoencoderLoss, LossContext, Terms
from sgm.training.parts import TrainedParameters, discriminator_settings
from sgm.training.precision import LossScale, MixedPrecision
from sgm.training.repeatability import derive_seed, seed_global_generators
from sgm.training.settings import BatchShape, DeepSpeedSettings
from sgm.training.teacher import Lesson, cropped, encoder_error, teacher_pictures
from sgm.training.validation import CodeUsage
from sgm.volumes.boxes import Box

T = TypeVar("T")

MicroBatch = tuple[torch.Tensor, Sequence[int]]
"""A micro-batch of clips `[B, 3, T, H, W]`, and each clip's sample index in the data set."""

_MODEL, _DISCRIMINATOR, _LOSS = "model", "discriminator", "loss"
_ENCODER = "student_encoder"


class _Pass(NamedTuple):
    """What the model made of a micro-batch, and the `target` that it should have made."""

    target: torch.Tensor
    latent: torch.Tensor
    reconstruction: torch.Tensor
    reg_log: Terms


class TrainState:
    """Everything that a training step updates.

    The model, the discriminator and a student's own encoder each have a DeepSpeed engine. A step updates
    all that take part in it, or none. The loss's own parameters are in the model's engine.

    Args:
        model: The autoencoder, on its device and with its plan.
        loss: The loss, which holds the discriminator if there is one.
        args: The `args` section.
        settings: The `deepspeed` section.
        batch: How a step's clips are divided into micro-batches and among replicas.
        resume: The checkpoint to load the state from, if any.
        teacher: A model with the same encoder. The losses then get its pictures in place of the clips.

    Attributes:
        trained: The parameters that train. All others are frozen.
        codes: The tokens that the steps have used, if the regulariser is a quantiser.
    """

    def __init__(
        self,
        model: Autoencoder,
        loss: AutoencoderLoss,
        args: TrainArgs,
        settings: DeepSpeedSettings,
        batch: BatchShape,
        resume: Checkpoint | None = None,
        teacher: Autoencoder | None = None,
    ) -> None:
        self.model = model
        self.teacher = teacher
        self.loss = loss.to(model.device)
        self.precision = MixedPrecision(settings, model.device)
        self._args = args
        self._weights = [batch.weight(turn, model.grid.replica) for turn in range(batch.accumulation)]
        model.checkpoint_activations = args.checkpoint_activations
        self.codes = CodeUsage(model.regularizer)
        self.trained = trained = TrainedParameters.select(model, loss, args)
        self._loss_names = list(loss.own_state())  # before freezing, which would hide some
        kept = {*trained.model.values(), *trained.loss.values(), *trained.discriminator.values()}
        for _, parameter in (*model.named_parameters(), *loss.named_parameters()):
            parameter.requires_grad_(parameter in kept)
        self._set_training()

        saved = resume.training_state() if resume else {}
        if resume:
            model.load_state_dict(resume.weights(ema=False))
        if loss.adversarial and (adversary_state := under("adversarial", saved)):
            loss.adversarial.load_state_dict(adversary_state)
        loss.load_state_dict(under(_LOSS, saved), strict=False)  # its terms may have changed
        self._frozen_regularizer: Tensors = {}
        if not trained.changes_latents and isinstance(model.regularizer, nn.Module):
            self._frozen_regularizer = copy.deepcopy(model.regularizer.state_dict())

        grid = model.grid
        regularizer = [p for name, p in trained.model.items() if name.startswith("regularizer.")]
        for parameter in (*regularizer, *loss.replicated_parameters()):
            # Every rank of the grid computes this gradient in full, and the engine sums over those ranks.
            parameter.register_hook(lambda gradient: gradient / grid.size)
        build = partial(Engine, args=args, batch=batch, grid=grid, saved_name=_saved_name)
        # An engine clears the gradients of its whole module.
        parts = nn.ModuleList(part for part in model.children() if part is not model.student_encoder)
        apart = trained.student_encoder
        of_parts = {name: parameter for name, parameter in trained.model.items() if name not in apart}
        self._engines = {_MODEL: build(parts, of_parts | trained.loss, settings=settings)}
        if apart:
            self._engines[_ENCODER] = build(cast(nn.Module, model.student_encoder), apart, settings=settings)
        if adversary := loss.adversarial:
            own = discriminator_settings(loss, settings)
            self._engines[_DISCRIMINATOR] = build(
                adversary, trained.discriminator, settings=own, rate_factor=adversary.rate_factor
            )
        self._ema = EMA(trained.model, args.ema_decay)

        if resume:
            self._ema.load(resume.weights(ema=True))
            self.precision.restore(LossScale(**resume.record()["loss_scale"]))
            for name, engine in self._engines.items():
                engine.load_optimizer_state(under(f"{name}_optimizer", saved))

    def step(self, batches: Iterator[MicroBatch | Lesson], done: int) -> tuple[dict[str, float], bool]:
        """Take one step. If a loss or a gradient is not finite on any rank, all ranks skip the update.

        Args:
            batches: This replica's micro-batches, or a student's lessons. Each accumulation step takes one.
            done: The number of steps before this one.

        Returns:
            The step's metrics, averaged over the ranks, and whether the update was applied.
        """
        adversary = self.loss.adversary_at(done)
        takes_part = {_MODEL: True, _DISCRIMINATOR: adversary, _ENCODER: self._trains_encoder_at(done)}
        engines = {name: engine for name, engine in self._engines.items() if takes_part[name]}
        context = LossContext(self.model, self.precision, done)
        scale = self.precision.loss_scale.value

        passes = [
            self._accumulate(next(batches), dataclasses.replace(context, weight=weight))
            for weight in self._weights
        ]
        terms = {name: torch.stack([each[name] for each in passes]).mean() for name in passes[0]}
        norms = {f"{name}_gradient_norm": engine.gradient_norm() / scale for name, engine in engines.items()}
        metrics = average(terms | norms)

        finite = all(map(math.isfinite, metrics.values()))
        for name, engine in engines.items():
            engine.set_step(done)
            if finite:
                engine.step(metrics[f"{name}_gradient_norm"], scale)
            else:
                engine.skip()
        if finite:
            self._ema.update(done)
            if adversary:
                adversary.observe(metrics)
        self.precision.update(finite)
        return {**metrics, "learning_rate": engines[_MODEL].learning_rate, "loss_scale": scale}, finite

    @torch.no_grad()
    def teach(self, batch: MicroBatch) -> Lesson:
        """The teacher's work on a micro-batch. No step changes it, so it may serve for many."""
        assert self.teacher is not None
        clips, samples = batch
        seeds = self._seed(samples)
        seen = shrink(clips, self.model.upscale)
        with self.precision.autocast():
            latent, terms = self.model.encode(seen, return_reg_log=True, seeds=seeds)
        self._restore_regularizer()
        pictures = teacher_pictures(self.teacher, latent, clips, self.precision)
        return Lesson(latent, terms, pictures, clips if _ENCODER in self._engines else None, samples)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Within this context the model is as sampling loads it: EMA weights, eval mode, no gradients."""
        self.model.train(False)
        try:
            with self._ema.applied(), torch.no_grad():
                yield
        finally:
            self._set_training()

    def snapshot(self) -> tuple[dict[str, object], Tensors, Tensors, Tensors]:
        """The arguments of `Checkpoint.write` on rank 0, and empty ones elsewhere. All ranks must call it."""
        training: Tensors = {}
        for name, engine in self._engines.items():
            training |= _prefixed(f"{name}_optimizer", engine.optimizer_state())
        if not is_first_rank():
            return {}, {}, {}, {}
        state = self.loss.state_dict()
        training |= _prefixed(_LOSS, _copied({name: state[name] for name in self._loss_names}))
        if self.loss.adversarial:
            training |= _prefixed("adversarial", _copied(self.loss.adversarial.state_dict()))
        weights = _copied(self.model.state_dict())
        record: dict[str, object] = {
            "architecture": self.model.architecture,
            "latent_scale": self.model.latent_scale.to_record(),
            "source_config": self.model.source_config,
            "loss_scale": dataclasses.asdict(self.precision.loss_scale),
        }
        if self.teacher is not None:
            record["teacher_architecture"] = self.teacher.architecture
        raw_weights = {name: weights[name] for name in self._ema.weights}
        return record, weights | _copied(self._ema.weights), raw_weights, training

    def close(self) -> None:
        """Let go of the engines, and with them of the weights' and the optimizers' memory."""
        for engine in self._engines.values():
            engine.close()

    def _accumulate(self, batch: MicroBatch | Lesson, context: LossContext) -> Terms:
        factor = self.precision.loss_scale.value * context.weight
        if isinstance(batch, Lesson) and self._args.student_crop:
            batch = cropped(batch, self._args.student_crop, self.model, self._args.seed)
        passed = self._study(batch) if isinstance(batch, Lesson) else self._reconstruct(batch)
        clips = passed.target
        reconstruction = Box.of(clips.shape).crop(passed.reconstruction).to(clips.dtype)  # it was padded
        context = dataclasses.replace(context, latent=passed.latent.to(clips.dtype))
        self.codes.update(passed.latent)

        with self._discriminator_frozen():
            loss, terms = self.loss(clips, reconstruction, passed.reg_log, context)
            self._engines[_MODEL].backward(factor * loss)
        terms = {"loss": loss, **terms, "magnitude": reconstruction.detach().abs().mean()}
        if adversary := self.loss.adversary_at(context.step):
            loss, own_terms = adversary.discriminator_loss(clips, reconstruction, context)
            self._engines[_DISCRIMINATOR].backward(factor * loss)
            terms |= own_terms
        if isinstance(batch, Lesson) and self._trains_encoder_at(context.step):
            terms[_ENCODER] = encoder_error(self.model, batch, self.precision)
            self._engines[_ENCODER].backward(factor * terms[_ENCODER])
        self._restore_regularizer()
        return {name: context.weight * term.detach() for name, term in terms.items()}

    def _reconstruct(self, batch: MicroBatch) -> _Pass:
        clips, samples = batch
        seeds = self._seed(samples)
        noise = {"perturb": partial(self._with_noise, seeds=seeds)} if self._args.latent_noise else {}
        seen = shrink(clips, self.model.upscale)
        with self.precision.autocast():
            latent, reconstruction, reg_log = self.model(seen, seeds=seeds, **noise)
        return _Pass(clips, latent, reconstruction, reg_log)

    def _study(self, lesson: Lesson) -> _Pass:
        seeds = self._seed(lesson.samples)
        latent = self._with_noise(lesson.latent, seeds) if self._args.latent_noise else lesson.latent
        with self.precision.autocast():
            reconstruction = self.model.decode(latent)
        return _Pass(lesson.pictures, lesson.latent, reconstruction, lesson.terms)

    def _with_noise(self, latent: torch.Tensor, seeds: Sequence[int]) -> torch.Tensor:
        return with_noise(latent, seeds, self._args.latent_noise)

    def _trains_encoder_at(self, step: int) -> bool:
        return _ENCODER in self._engines and step % self._args.student_encoder_interval == 0

    def _seed(self, samples: Sequence[int]) -> list[int]:
        """Return each clip's seed, and seed the global generators for a user's own layers and losses.

        All randomness follows from the seed and the sample index, so no generator's state needs saving.
        """
        seed_global_generators(derive_seed(self._args.seed, samples[0], 1), self.model.device)
        return [derive_seed(self._args.seed, i) for i in samples]

    def _restore_regularizer(self) -> None:
        if self._frozen_regularizer:  # a codebook's running means, say, would move the latents
            self.model.regularizer.load_state_dict(self._frozen_regularizer)

    def _discriminator_frozen(self) -> AbstractContextManager[None]:
        engine = self._engines.get(_DISCRIMINATOR)
        return _frozen(list(engine.parameters.values())) if engine else nullcontext()

    def _set_training(self) -> None:
        self.model.train()
        if not self.trained.changes_latents:  # or its running statistics still would
            self.model.encoder.eval()


@contextmanager
def _frozen(parameters: list[nn.Parameter]) -> Iterator[None]:
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def _saved_name(name: str) -> str:
    """A checkpoint's name for the optimizer state of one of the `TrainedParameters`."""
    return (
        name.replace(".", "/", 1) if name.startswith(f"{_LOSS}.") else name.removeprefix(f"{_DISCRIMINATOR}.")
    )


def _copied(tensors: Tensors) -> Tensors:
    """Copies on the CPU, each with its own storage. Under ZeRO the originals are views of one buffer."""
    return {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}


def _prefixed(prefix: str, tensors: dict[str, T]) -> dict[str, T]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}

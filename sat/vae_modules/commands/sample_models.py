"""The models that a command line of `sample_video.py` names."""

import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import torch

from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.files import user_path
from sgm.metrics import FrameFeatures, I3DFeatures
from sgm.metrics.frechet import FeatureExtractor
from sgm.metrics.perceptual import PerceptualDistance
from sgm.parallel import Plan
from sgm.runs.folder import is_run
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.commands.sample_args import SampleArgs
from vae_modules.jobs import files_to_protect, load_with_fingerprint
from vae_modules.loading import describe_model, load_vae
from vae_modules.settings import Settings
from vae_modules.weights.sources import is_weight_file

logger = logging.getLogger(__name__)


class NamedModels:
    """Loads the VAEs, and the networks that score them, as the flags and the config say.

    Attributes:
        sources: Those of the VAEs.
    """

    def __init__(self, settings: Settings[SampleArgs]) -> None:
        self._args = args = settings.args
        self._model = settings.model
        self._ckpt_path = settings.model.params.get("ckpt_path")
        self.sources = args.all_of("load") or ([self._ckpt_path] if self._ckpt_path else [])
        self.plan = settings.plan or Plan()
        self.dtype: torch.dtype = getattr(torch, args.dtype)
        on_cuda = args.device == "cuda" or (args.device == "auto" and torch.cuda.is_available())
        self.device = torch.device("cuda" if on_cuda else "cpu")

    def refuse_missing_weights(self, typed: Collection[str]) -> None:
        """Refuse a `typed` choice of weights that no model offers. A config's may be meant for another."""
        args = self._args
        names = ", ".join(self.sources)
        runs = [source for source in self.sources if is_run(user_path(source) / (args.subfolder or ""))]
        folders = [source for source in self.sources if source not in runs and not is_weight_file(source)]
        if names and "ema" in typed and not args.ema and not runs:
            raise UserError(f"--no-ema takes a run's raw weights, and {names} is not a run. Leave it out.")
        if names and "variant" in typed and args.variant and not folders:
            raise UserError(f"--variant is for a diffusers folder, and {names} is not one. Leave it out.")

    def files(self) -> Iterator[Path]:
        """Those that no output may replace."""
        args = self._args
        models = [*self.sources, self._ckpt_path, args.perceptual_weights, args.frechet_weights, args.i3d]
        if args.subfolder:
            models += [f"{source}/{args.subfolder}" for source in self.sources]
        for model in filter(None, models):
            yield from files_to_protect(model)

    def load(
        self,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
        plan: Plan | None = None,
        source: str | None = None,
    ) -> VideoAutoencoder:
        """Load a VAE. What is left out is as the command line says."""
        args = self._args
        config = self._model.autoencoder
        if device != "meta" or config is None or args.load:  # A dry run can do with a config alone.
            source = source or (self.sources[-1] if self.sources else args.require("load"))
        torch.manual_seed(args.seed)  # ranks must agree on the weights that `ignore_keys` leaves out
        vae = load_vae(
            source,
            dtype or self.dtype,
            device or self.device,
            plan or self.plan,
            config=config,
            ema=args.ema,
            variant=args.variant or None,
            revision=args.revision or None,
            subfolder=args.subfolder or None,
        )
        if self._model.scale_factor is not None:
            vae.set_scaling_factor(self._model.scale_factor)
        return vae.requires_grad_(False)

    def load_to_run(self, source: str | None = None) -> Autoencoder:
        """As `load`, and say what was loaded."""
        return _announced(self.load(source=source))

    def load_for_latents(self) -> tuple[Autoencoder, list[str]]:
        """As `load_to_run`, with the encoder's fingerprint."""
        vae, fingerprint = load_with_fingerprint(self.load, self.dtype, self.device)
        return _announced(vae), fingerprint

    def load_perceptual(self) -> PerceptualDistance | None:
        backbone = self._args.perceptual
        if backbone == "none":
            return None
        try:
            return PerceptualDistance(backbone, self._args.perceptual_weights).to(self.device)
        except UserError as error:
            other = "vgg" if backbone == "resnet18" else "resnet18"
            raise UserError(
                f"{error}\nName the weights with --perceptual-weights, choose another backbone with "
                f"--perceptual {other}, or leave the distance out with --perceptual none."
            ) from error

    def load_features(self) -> list[FeatureExtractor]:
        """The networks of the Fréchet distances."""
        features: list[FeatureExtractor] = []
        if self._args.i3d:
            features.append(I3DFeatures(self._args.i3d).to(self.device))
        if self._args.frechet != "none":
            features.append(FrameFeatures(self._args.frechet_weights).to(self.device))
        return features


def _announced(vae: Autoencoder) -> Autoencoder:
    logger.info("Loaded %s", describe_model(vae))
    return vae

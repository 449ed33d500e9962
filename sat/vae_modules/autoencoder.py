"""The autoencoder of every family: built from a config, with weights from any source."""

from collections.abc import Mapping, Sequence
from typing import Any

from sgm.config import instantiate_from_config
from sgm.config.schema import plain
from sgm.config.targets import target_of
from sgm.inference.autoencoder import Autoencoder
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.io.files import PathLike
from sgm.parallel import Plan
from vae_modules.image_vae import ImageDecoder, ImageEncoder, asks_for_float32
from vae_modules.regularizers import DiagonalGaussianRegularizer
from vae_modules.tiny import TinyDecoder
from vae_modules.weights.export import export_model
from vae_modules.weights.registry import family_of_encoder
from vae_modules.weights.sources import open_source

_GAUSSIAN = {"target": "vae_modules.regularizers.DiagonalGaussianRegularizer"}


class VideoAutoencoder(Autoencoder):
    """An `Autoencoder` that takes CogVideoX's `first_stage_config`, and loads and exports other tools' files.

    Args:
        encoder_config: The `target` and `params` of the encoder, an `sgm.layers.Network`.
        decoder_config: The same for the decoder.
        regularizer_config: The same for the regulariser. The default is a diagonal Gaussian.
        loss_config: The same for the loss. It is only stored, for the trainer.
        ckpt_path: Weights to load, from any source on disk or on the Hub that `load_vae` takes.
        ignore_keys: Prefixes of the weights that are not loaded from `ckpt_path`.
        cp_size: CogVideoX's spelling of `plan=Plan(time=cp_size)`.
        plan: The ranks, chunks and memory to use. With None, a context-parallel group splits time.
        latent_scale: The fields of a `LatentScale`, for weights whose source states none.

    Example:
        >>> params = {"base_dim": 4, "z_dim": 4, "num_res_blocks": 1}
        >>> vae = VideoAutoencoder(
        ...     encoder_config={"target": "vae_modules.wan.WanEncoder", "params": params},
        ...     decoder_config={"target": "vae_modules.wan.WanDecoder", "params": params},
        ...     ckpt_path="model",
        ... )
        >>> vae.time_factor, vae.space_factor, vae.latent_channels
        (4, 8, 4)
    """

    def __init__(
        self,
        encoder_config: Mapping[str, Any],
        decoder_config: Mapping[str, Any],
        regularizer_config: Mapping[str, Any] | None = None,
        loss_config: Mapping[str, Any] | None = None,
        ckpt_path: str | None = None,
        ignore_keys: Sequence[str] = (),
        cp_size: int | None = None,
        plan: Plan | None = None,
        latent_scale: Mapping[str, Any] | None = None,
    ) -> None:
        source = None if ckpt_path is None else open_source(ckpt_path)
        networks = plain({"encoder_config": encoder_config, "decoder_config": decoder_config})
        if source is not None:
            networks = source.complete({"params": networks})["params"]
        super().__init__(
            networks["encoder_config"],
            networks["decoder_config"],
            plain(regularizer_config or _GAUSSIAN),
            Plan(time=cp_size) if plan is None and cp_size else plan,
        )
        if isinstance(self.decoder, TinyDecoder):
            self.student_encoder = self.decoder.own_encoder()
        self.loss_config = None if loss_config is None else plain(loss_config)
        if latent_scale is not None:
            self.latent_scale = self.stated_scale = _read_scale(latent_scale)
        if source is not None:
            source.load_into(self, ignore_keys)

    @property
    def source_config(self) -> dict[str, Any]:
        """The diffusers config that the model was loaded from, kept for export and for its `force_upcast`."""
        return self._source_config

    @source_config.setter
    def source_config(self, config: dict[str, Any]) -> None:
        self._source_config = config
        for network in (self.encoder, self.decoder):
            if isinstance(network, ImageEncoder | ImageDecoder) and type(network).overflows_float16:
                network.overflows_float16 = asks_for_float32(config)

    @property
    def samples_gaussian(self) -> bool:
        """Whether the regulariser is the default one, which samples a diagonal Gaussian."""
        return type(self.regularizer) is DiagonalGaussianRegularizer and self.regularizer.sample

    @property
    def other_tools(self) -> OtherTools:
        """What ComfyUI and musubi-tuner do with its latents. The encoder decides, whatever the decoder."""
        family = family_of_encoder(self.encoder)
        return family.other_tools if family else OtherTools()

    def save_pretrained(self, folder: PathLike) -> None:
        """Write a diffusers folder, or the family's single file to a .safetensors, .pth or .pt path.

        Call it on one rank only.
        """
        export_model(self, folder)


VideoAutoencoderInferenceWrapper = VideoAutoencoder
"""The name in CogVideoX's configs."""


def _read_scale(fields: Mapping[str, Any]) -> LatentScale:
    scale: LatentScale = instantiate_from_config(
        {"target": target_of(LatentScale()), "params": plain(fields)}
    )
    return scale

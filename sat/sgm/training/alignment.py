"""A loss term that aligns the latent with the features of a frozen DINOv2."""

from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sgm.config.checks import check_setting
from sgm.data.video.alpha import composite
from sgm.errors import UserError
from sgm.inference.autoencoder import Autoencoder
from sgm.io.files import user_path
from sgm.metrics.perceptual import IMAGENET_SCALE, IMAGENET_SHIFT
from sgm.parallel import shard, unshard
from sgm.training.losses import LossContext

DINOV2_SMALL = "facebook/dinov2-small"

_MODEL_TYPES = ("dinov2", "dinov2_with_registers")


class PatchFeatures(nn.Module):
    """A frozen DINOv2's last features of each patch. `weights` is a Hugging Face id, or a folder like one."""

    shift: Tensor
    scale: Tensor

    def __init__(self, weights: str = DINOV2_SMALL) -> None:
        super().__init__()
        from transformers import AutoModel  # here, since it takes seconds to import

        folder = user_path(weights)
        try:
            self.network, report = AutoModel.from_pretrained(
                folder if folder.is_dir() else weights,
                dtype=torch.float32,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # the hub, the network and the files each raise types of their own
            raise UserError(
                f"Cannot load DINOv2 from {weights} ({type(error).__name__}). Check the name and the "
                "network, or give a folder with its config.json and model.safetensors as `weights`."
            ) from error
        if self.network.config.model_type not in _MODEL_TYPES or report["missing_keys"]:
            raise UserError(
                f"{weights} is not a whole DINOv2. Give one as `weights`, such as {DINOV2_SMALL}."
            )
        self.width: int = self.network.config.hidden_size
        self.register_buffer("shift", torch.tensor(IMAGENET_SHIFT).view(3, 1, 1), persistent=False)
        self.register_buffer("scale", torch.tensor(IMAGENET_SCALE).view(3, 1, 1), persistent=False)
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, so that nothing is dropped out."""
        return super().train(False)

    def forward(self, images: Tensor, rows: int, columns: int) -> Tensor:
        """`[N, rows * columns, width]`, for images `[N, 3, H, W]` in [-1, 1] resized to that many patches."""
        if not len(images):
            return self.shift.new_zeros(0, rows * columns, self.width)
        patch = self.network.config.patch_size
        images = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear", antialias=True)
        tokens = self.network((images - self.shift) / self.scale).last_hidden_state
        return tokens[:, -rows * columns :].to(self.shift.dtype)  # the class token and registers come first


class AlignmentLoss(nn.Module):
    """VA-VAE's VF loss (Yao et al., 2025): the latent should resemble DINOv2's features of the same places.

    It is the sum of two hinges. One is on the cosine between each feature and a learnt linear map of the
    latent. The other is on the difference between two positions' cosine in the latent and in the features.
    Each latent frame is held to the middle one of its video frames. The ranks that share the clips each run
    DINOv2 on some of those.

    Args:
        weights: DINOv2's Hugging Face id, or a folder with its `config.json` and `model.safetensors`.
        cosine_margin: How far below 1 the first cosine may be at no cost.
        similarity_margin: How far the other two may differ at no cost.
        frames_at_once: The most frames for DINOv2 to run together.
    """

    needs_encoder = True

    def __init__(
        self,
        weights: str = DINOV2_SMALL,
        cosine_margin: float = 0.5,
        similarity_margin: float = 0.25,
        frames_at_once: int = 16,
    ) -> None:
        super().__init__()
        for name, margin in (("cosine_margin", cosine_margin), ("similarity_margin", similarity_margin)):
            check_setting(0 <= margin < 2, f"The alignment's {name}", margin, "in [0, 2)")
        check_setting(frames_at_once >= 1, "frames_at_once", frames_at_once, "at least 1")
        self.cosine_margin = cosine_margin
        self.similarity_margin = similarity_margin
        self.frames_at_once = frames_at_once
        self.features = PatchFeatures(weights)

    def build(self, model: Autoencoder) -> None:
        """Make the projection from the model's latent channels."""
        self.projection = nn.Linear(model.latent_channels, self.features.width, bias=False)
        # A cosine ignores the scale. The default, for so few inputs, is too large for a VAE's rate to turn.
        nn.init.normal_(self.projection.weight, std=0.02)

    def forward(self, clips: Tensor, reconstruction: Tensor, context: LossContext) -> Tensor:
        """Return the scalar loss for `clips`, `[B, C, T, H, W]`, and their `context.latent`."""
        assert context.latent is not None
        latents = context.latent.permute(0, 2, 3, 4, 1).flatten(2, 3).flatten(0, 1)  # [B * t, h * w, C]
        pairs = zip(latents, self._targets(clips, context), strict=True)
        # A frame's similarities grow with the square of its area, so only one frame's are held at a time.
        return torch.stack(
            [checkpoint(self._frame_loss, *pair, use_reentrant=False) for pair in pairs]
        ).mean()

    @torch.no_grad()
    def _targets(self, clips: Tensor, context: LossContext) -> Tensor:
        """The features of each latent position, `[B * t, h * w, width]`."""
        assert context.latent is not None
        grid = context.model.grid
        scale = context.model.decoder.out_scale
        length, rows, columns = context.latent.shape[2:]
        frames, height, width = clips.shape[2:]
        edges = torch.tensor([*map(context.model.timeline.frames, range(length + 1))], device=clips.device)
        middles = (edges[:-1] + edges[1:]) // 2
        chosen = composite(clips[:, :, middles.clamp(0, frames - 1)].transpose(0, 1))  # [3, B, t, H, W]
        images = shard(chosen.flatten(1, 2).transpose(0, 1), 0, grid)
        padding = (0, columns * scale.space - width, 0, rows * scale.space - height)  # as the encoder pads
        parts = F.pad(images, padding, "replicate").split(self.frames_at_once)
        with context.precision.autocast():
            features = torch.cat([self.features(part, rows, columns) for part in parts])
        return unshard(features, 0, grid)

    def _frame_loss(self, latent: Tensor, features: Tensor) -> Tensor:
        cosines = F.cosine_similarity(self.projection(latent), features, dim=1)
        ours, theirs = (F.normalize(vectors, dim=1, eps=1e-6) for vectors in (latent, features))
        gaps = (ours @ ours.T - theirs @ theirs.T).abs()
        return F.relu(1 - self.cosine_margin - cosines).mean() + F.relu(gaps - self.similarity_margin).mean()

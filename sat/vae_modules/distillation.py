"""Build the student of a distillation: a teacher's encoder and latent scale, with a smaller decoder."""

from collections.abc import Mapping
from typing import Any

from sgm.config import instantiate_from_config
from sgm.config.targets import target_of
from sgm.errors import UserError
from vae_modules.autoencoder import VideoAutoencoder
from vae_modules.compact import CompactDecoder
from vae_modules.tiny import TinyDecoder, TinyNetwork
from vae_modules.tiny_students import TARGETS, fitted_params

# What the families call the param that sets a decoder's width.
_WIDTH_PARAMS = ("ch", "base_dim", "block_out_channels", "num_heads")
_COMPACT = f"{CompactDecoder.__module__}.{CompactDecoder.__qualname__}"


def build_student(
    teacher: VideoAutoencoder, decoder_config: Mapping[str, Any] | str | None = None, width: float = 0.25
) -> VideoAutoencoder:
    """Return a model that shares the teacher's encoder and regulariser, and has an untrained decoder.

    Args:
        teacher: The model to learn from. The student takes its device, type, plan and latent scale.
        decoder_config: The `target` and `params` of the student's decoder. If it is of the teacher's class,
            the params that it leaves out are the teacher's. A compact or tiny one is fitted to the
            latent. "taesd" and "taehv" stand for those, as their authors size them.
        width: Without a `decoder_config`, take the teacher's decoder with this share of its channels.

    Example:
        >>> student = build_student(vae, width=0.5)
        >>> student.decoder.params["base_dim"] / vae.decoder.params["base_dim"]
        0.5
    """
    architecture = teacher.architecture
    own = architecture["params"]["decoder_config"]
    if isinstance(decoder_config, str):
        if decoder_config not in TARGETS:
            raise UserError(f"No student is named {decoder_config!r}. Choose {' or '.join(TARGETS)}.")
        decoder_config = {"target": TARGETS[decoder_config]}
    block = decoder_config or {"target": own["target"], "params": _narrowed(teacher, width)}
    defaults: dict[str, Any] = {}
    if block["target"] == own["target"]:
        defaults = own["params"]
    elif block["target"] == _COMPACT:
        defaults = {
            "z_channels": teacher.latent_channels,
            "patch_size": [teacher.time_factor, teacher.space_factor],
            "image_channels": teacher.decoder.out_channels * teacher.upscale**2,
        }
    decoder = {"target": block["target"], "params": defaults | (block.get("params") or {})}
    try:
        if decoder["target"] in TARGETS.values():
            decoder["params"] = fitted_params(teacher, decoder["target"], decoder["params"])
        student = instantiate_from_config(architecture, decoder_config=decoder, plan=teacher.plan)
    except UserError as error:
        raise UserError(f"Cannot build the student's decoder for this teacher. {error}") from error
    if student.upscale != teacher.upscale:
        raise UserError(
            f"The teacher's decoder upscales {teacher.upscale} times, and the student's {student.upscale}. "
            "Their pictures must have one size: convert the other with args.upscale=2 first."
        )
    student.encoder = teacher.encoder
    student.regularizer = teacher.regularizer
    student.latent_scale = teacher.latent_scale
    student.source_config = teacher.source_config
    return student.to(teacher.device, teacher.dtype).eval()


def student_from(teacher: VideoAutoencoder, start: VideoAutoencoder) -> VideoAutoencoder:
    """Return a student whose decoder is a copy of that of `start`, as is its own encoder if that is tiny."""
    config = start.architecture["params"]["decoder_config"]
    encoder = start.encoder if start.student_encoder is None else start.student_encoder
    has_encoder = (
        isinstance(start.decoder, TinyDecoder)
        and isinstance(encoder, TinyNetwork)
        and not encoder.params.get("is_absent")
    )
    if has_encoder:
        config["params"]["student_encoder"] = encoder.params
    student = build_student(teacher, config)
    student.decoder.load_state_dict(start.decoder.state_dict())
    if has_encoder and student.student_encoder is not None:
        student.student_encoder.load_state_dict(encoder.state_dict())
    return student


def _narrowed(teacher: VideoAutoencoder, width: float) -> dict[str, Any]:
    params = teacher.decoder.params
    name = next((name for name in _WIDTH_PARAMS if name in params), None)
    if name is None:
        raise UserError(
            f"It is not known how to narrow {target_of(teacher.decoder)}. Describe the student's decoder in "
            "model.params.decoder_config."
        )
    multiple = params.get("norm_groups", 2)  # Wan, which has no groups, halves its widths

    def scaled(channels: int) -> int:
        return max(1, round(channels * width / multiple)) * multiple

    return {name: scaled(params[name]) if isinstance(params[name], int) else [*map(scaled, params[name])]}

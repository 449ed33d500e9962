"""Encoding a data set to latent files, and keeping them up to date."""

import hashlib
import json
import logging
import os
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import asdict
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import torch

from sgm.data.inputs import AS_RECORDED, InputFile, ReadOptions, TimedVideoReader, list_videos
from sgm.data.latents import (
    LATENT_SUFFIX,
    LatentInfo,
    LatentReader,
    Recipe,
    SourceInfo,
    VideoSpec,
    is_own_latent,
    read_latent_info,
    relative_path,
    write_latent,
)
from sgm.data.outputs import (
    Outputs,
    is_own_report,
    name_outputs,
    output_path,
    read_report,
    refuse_inputs,
    reserve,
    write_report,
)
from sgm.data.sharing import FileResults, frame_bar, map_files, run_once, weights_checksum
from sgm.errors import UserError
from sgm.inference.replica import Chunks, Replica, StreamingVAE
from sgm.io.files import PathLike, lock_output, real_path, refuse_existing
from sgm.io.tensor_files import check_safetensors_path

logger = logging.getLogger(__name__)

MANIFEST_NAME = "manifest.json"

_MANIFEST_FORMAT = "halo-vae-latents"
_PRECISIONS = (torch.float32, torch.float16, torch.bfloat16)


class CachedLatent(NamedTuple):
    """A latent file that is up to date."""

    path: Path
    shape: tuple[int, ...]
    video: VideoSpec  # what the encoder saw
    was_encoded: bool  # by this call


def encode_videos(
    vae: StreamingVAE,
    source: PathLike,
    output: PathLike | Outputs,
    read: ReadOptions = AS_RECORDED,
    *,
    store: str = "moments",
    scaled: bool = False,
    seed: int = 0,
    verify: bool = False,
    overwrite: bool = False,
    fingerprint: list[str] | None = None,
    progress: bool = False,
) -> FileResults[CachedLatent]:
    """Encode the videos whose latent files are missing or stale. Every rank must call it.

    Args:
        source: A video, a folder or a list file.
        output: A .safetensors file for one video; otherwise a folder, which also gets a manifest.json.
        store: "moments" for the mean and log-variance, `[1, 2C, t, h, w]`, or "sample", `[1, C, t, h, w]`.
        scaled: Apply the model's latent scale.
        seed: With each file's name, it fixes the noise of a sample.
        verify: Also read the latents that look up to date, and encode the damaged ones again.
        overwrite: Encode everything anew, and replace whatever is in the way.
        fingerprint: The encoder's, if it was taken before the model was cast to half precision.

    Returns:
        On every rank, each video's latent or the reason why it failed.

    Example:
        >>> results = encode_videos(vae, "clips", "latents", ReadOptions(size=256), scaled=True)
        >>> [latent.path for latent in results.done.values()]
    """
    with reserve_latents(lambda: list_videos(source, read.frame_folders), output, overwrite) as outputs:
        paths = outputs.paths
        recipe = run_once(lambda: _recipe(vae, read, store, scaled, seed, fingerprint))
        reusable = {} if outputs.overwrite else paths
        current = run_once(lambda: {file for file in reusable if _is_up_to_date(file, paths[file], recipe)})

        def update(replica: Replica, file: InputFile) -> bool:
            if stale := not (file in current and _is_intact(paths[file])):
                _encode(replica, file, paths[file], recipe, read, progress)
            return stale

        encoded = map_files(vae, [file for file in paths if verify or file not in current], update, progress)
        results = run_once(lambda: _collect(outputs, encoded))
        if not outputs.first.alone:
            run_once(
                lambda: _write_manifest(outputs.root / MANIFEST_NAME, outputs.first.root, recipe, results)
            )
        return results


def reserve_latents(
    list_files: Callable[[], list[InputFile]],
    output: PathLike | Outputs,
    overwrite: bool = False,
    protect: Iterable[Path] = (),
) -> AbstractContextManager[Outputs]:
    """As `reserve_videos`, for latents. Those of the same sources may be replaced without `overwrite`."""

    def check(output: PathLike, locks: ExitStack) -> Outputs:
        check_safetensors_path(output_path(output))
        outputs = name_outputs(list_files(), output, _latent_name, overwrite)
        manifest = [] if outputs.first.alone else [outputs.root / MANIFEST_NAME]
        refuse_inputs([*outputs.paths.values(), *manifest], outputs.paths, protect)
        # Any two jobs on a folder would both write its manifest, so that is the one lock they need.
        locks.enter_context(lock_output(manifest[0] if manifest else outputs.paths[outputs.first]))
        if (path := outputs.paths[outputs.first]).suffix != LATENT_SUFFIX:
            raise UserError(f"A latent is a safetensors file. End the name {path} in {LATENT_SUFFIX}.")
        if not overwrite:
            ours = _refuse_other_latents(outputs.paths)
            if manifest:
                _refuse_other_manifest(manifest[0], outputs.first.root, ours)
        return outputs

    return reserve(output, check)


def encoder_fingerprint(vae: StreamingVAE) -> list[str]:
    """Digests of the encoder's weights in float32, rounded to float16, and rounded to bfloat16.

    The decoder is left out, so that a decoder-only fine-tune still decodes the original's latents.
    """
    digests = [hashlib.sha256() for _ in _PRECISIONS]
    for name, weight in sorted(vae.encoder.state_dict().items()):
        for digest, precision in zip(digests, _PRECISIONS, strict=True):
            digest.update(f"{name}{list(weight.shape)}".encode())
            digest.update(weight.to("cpu", precision).float().flatten().numpy().data)
    return [digest.hexdigest()[:16] for digest in digests]


def is_same_encoder(a: Sequence[str], b: Sequence[str]) -> bool:
    """Whether two fingerprints are of equal weights, or of weights and their half-precision copy."""
    return bool({*a[:1]} & {*b} or {*b[:1]} & {*a})


def _recipe(
    vae: StreamingVAE, read: ReadOptions, store: str, scaled: bool, seed: int, fingerprint: list[str] | None
) -> Recipe:
    if store not in ("moments", "sample"):
        raise UserError(f"store is {store!r}. Choose moments or sample.")
    if scaled and not vae.has_latent_scale:
        raise UserError(
            "--scaled has nothing to apply: the model records no latent scale. "
            "Give the one that its diffusion model expects, as model.scale_factor=..."
        )
    options: dict[str, Any] = {
        "size": read.size,
        "fps": None if read.fps is None else float(Fraction(read.fps)),
        "frames": read.max_frames,
        "dtype": str(vae.dtype).removeprefix("torch."),
        "seed": seed if store == "sample" else None,
        "tiles": vae.plan.tiles if vae.plan else None,
    }
    if store == "sample" and not vae.samples_gaussian:
        is_module = isinstance(vae.regularizer, torch.nn.Module)
        checksum = weights_checksum(vae.regularizer.state_dict()) if is_module else None
        options["regularizer"] = {**vae.regularizer_config, "checksum": checksum}
    # Through JSON, so that it compares equal to a recipe read from a file.
    scale, options = json.loads(json.dumps([asdict(vae.latent_scale), options]))
    return Recipe(store, fingerprint or encoder_fingerprint(vae), vae.norm_window, scale, scaled, options)


def _is_up_to_date(file: InputFile, latent: Path, recipe: Recipe) -> bool:
    info = read_latent_info(latent)
    return info is not None and info.recipe == recipe and _is_unchanged(info.source, file, latent)


def _is_unchanged(recorded: SourceInfo, file: InputFile, latent: Path) -> bool:
    with suppress(UserError):  # encoding it reports why it cannot be read
        return recorded == SourceInfo.of(file.path, file.name, latent)
    return False


def _is_intact(latent: Path) -> bool:
    try:
        for _ in LatentReader(latent).chunks():
            pass
    except UserError:
        logger.warning("%s is damaged, and is encoded again.", latent)
        return False
    return True


def _encode(
    replica: Replica, file: InputFile, path: Path, recipe: Recipe, read: ReadOptions, progress: bool
) -> None:
    source = SourceInfo.of(file.path, file.name, path)  # first, so that a change meanwhile leaves it stale
    seed = None
    if recipe.kind == "sample":  # Each file has its own noise, whichever replica takes it.
        seed = zlib.crc32(f"{recipe.options['seed']}/{file.name}".encode(errors="replace"))

    def frames() -> Chunks:
        for chunk in reader.chunks():
            yield chunk[None]
            bar.update(chunk.shape[1])

    with (
        TimedVideoReader(file.path, read) as reader,
        frame_bar(file, reader.info.frames, progress) as bar,
        replica.encode(frames(), seed) as latents,
    ):
        if recipe.scaled:
            scale = replica.vae.latent_scale
            apply = scale.apply if recipe.kind == "sample" else scale.apply_to_moments
            latents = (apply(chunk.double()).to(chunk.dtype) for chunk in latents)
        write_latent(
            path, latents, lambda: LatentInfo(source, recipe, VideoSpec.of(reader.info, reader.timestamps))
        )


def _collect(outputs: Outputs, encoded: FileResults[bool]) -> FileResults[CachedLatent]:
    """Describe every latent that is now up to date. `encoded` covers those that were written or verified."""
    results, unchecked = FileResults[CachedLatent]({}, encoded.failed), 0
    for file, path in outputs.paths.items():
        if file not in encoded.failed:
            latent = LatentReader(path)
            assert latent.info is not None
            results.done[file] = CachedLatent(
                path, latent.shape, latent.info.video, encoded.done.get(file, False)
            )
            unchecked += file in encoded.done and not latent.has_checksum
    if unchecked:
        logger.warning(
            "%d latents are from a version that wrote no checksum, so they were checked only for NaN and "
            "infinity. --overwrite encodes all anew.",
            unchecked,
        )
    return results


def _write_manifest(path: Path, source: Path, recipe: Recipe, results: FileResults[CachedLatent]) -> None:
    latents = [
        {"source": file.name, "latent": _latent_name(file), "shape": latent.shape}
        | {key: getattr(latent.video, key) for key in ("frames", "height", "width", "fps")}
        for file, latent in results.done.items()
    ]
    content = {"input": relative_path(source, path), "recipe": asdict(recipe), "latents": latents}
    write_report(path, _MANIFEST_FORMAT, content | {"failed": results.failure_records()})


def _latent_name(file: InputFile) -> str:
    """Bytes that are not UTF-8 are spelled as in a URL, since safetensors opens no path that has them."""
    name = os.fsencode(file.name).decode(errors="surrogateescape")
    return re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:X}", name) + LATENT_SUFFIX


def _refuse_other_latents(paths: dict[InputFile, Path]) -> set[str]:
    """Raise if anything but these videos' own latents is in the way. Returns the names that have one."""
    sources = {file: info.source for file, path in paths.items() if (info := read_latent_info(path))}
    ours = {file for file, source in sources.items() if _is_same_source(source, file, paths[file])}
    for file, path in paths.items():
        source = sources.get(file)
        if source is None and not is_own_latent(path):
            refuse_existing(path)
        if source is not None and file not in ours:
            earlier = path.parent / (source.path or source.name)
            # A video that has both moved and changed still counts, if others of its data set are recognised.
            if source.name != file.name or os.path.lexists(earlier) or not ours:
                raise _another_source(path, earlier)
    return {file.name for file in ours}


def _is_same_source(recorded: SourceInfo, file: InputFile, latent: Path) -> bool:
    """Whether `file` is where the latent's source was, or is that same video in a new place."""
    in_place = recorded.name == file.name and recorded.path in (None, relative_path(file.path, latent))
    return in_place or _is_unchanged(recorded, file, latent)


def _refuse_other_manifest(manifest: Path, source: Path, ours: set[str]) -> None:
    content = read_report(manifest, _MANIFEST_FORMAT)
    if content is None and not is_own_report(manifest, _MANIFEST_FORMAT):
        refuse_existing(manifest)
    if content and content.get("latents") and content.get("input") != relative_path(source, manifest):
        listed = {entry["source"] for entry in content["latents"]}
        if not ours & listed:
            raise _another_source(manifest, manifest.parent / content.get("input", ""))


def _another_source(path: Path, source: Path) -> UserError:
    return UserError(
        f"{path} was made from another source, {real_path(source)}. "
        "Choose another output, or pass --overwrite to replace it."
    )

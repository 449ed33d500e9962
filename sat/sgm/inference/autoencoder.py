"""The autoencoder: an encoder, a regulariser and a decoder, run under a plan."""

import functools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sgm.config import instantiate_from_config
from sgm.config.schema import plain
from sgm.config.targets import target_of
from sgm.errors import UserError
from sgm.inference.budgets import free_memory
from sgm.inference.calls import Options, check_input, check_layout
from sgm.inference.conditions import Noise, Timestep
from sgm.inference.latent_scale import LatentScale
from sgm.inference.other_tools import OtherTools
from sgm.inference.parts import build_network, fit_together
from sgm.inference.regularizers import draw_seeds, without_sampling
from sgm.inference.runner import Runner
from sgm.inference.schedule import describe
from sgm.inference.sessions import Session
from sgm.inference.workload import Workload
from sgm.layers.network import Network
from sgm.parallel import Grid, Plan
from sgm.parallel.agreement import check_agreement, tensor_facts
from sgm.parallel.eager import eager
from sgm.parallel.execution import Execution
from sgm.parallel.region import Region, Scale
from sgm.parallel.sharding import join, take
from sgm.parallel.timeline import Timeline
from sgm.parallel.windows import CLIP
from sgm.volumes.boxes import Box, ceil_div
from sgm.volumes.volume import default_slice_bytes


class Autoencoder(nn.Module, ABC):
    """A video VAE whose result does not depend on how a video is split across ranks or into chunks.

    Videos are `[B, 3, T, H, W]` in [-1, 1]. Latents are `[B, C, t, h, w]`, with no latent scale applied:
    `t = 1 + ceil((T - 1) / time_factor)`, `h = ceil(H / space_factor)`, and `w` likewise. A model that
    works in clips has other lengths, which its `timeline` gives. An image model's whole calls also take
    `[B, C, H, W]`, and then return that rank.

    A decoder that is built with 12 channels for an encoder's 3, or 16 for 4, ends with a pixel shuffle. Its
    pictures, and so reconstructions, are then `upscale` times as high and wide.

    Under a plan, every rank passes the whole tensor and gets the whole result. If the ranks' calls differ by
    more than rounding, all raise `UserError`. After each rank calls `backward()` on the same loss, the
    input's gradient is whole on every rank, and the networks' gradients sum over the ranks to those of one
    process. The regulariser's gradients are whole on every rank: divide them by `grid.size` before summing.

    Args:
        encoder_config: The `target` and `params` of the encoder, an `sgm.layers.Network`.
        decoder_config: The same for the decoder.
        regularizer_config: The same for the regulariser.
        plan: The ranks, chunks and memory to use. With None, a context-parallel group splits time.

    Attributes:
        latent_scale: The `LatentScale` that the model's diffusion model expects. It may be unknown.
        stated_scale: The one that its config gives, if any, for weights whose source states none.
        source_config: The config that came with its weights, kept for export.
        is_loaded: Whether its weights came from a saved model, and not from its config alone.
        student_encoder: A small encoder that learns the latents of `encoder` in a distillation, or None. The
            model never runs it: an export holds it in place of the teacher's.
        checkpoint_activations: Whether the backward pass recomputes activations to save memory.
    """

    def __init__(
        self,
        encoder_config: Mapping[str, Any],
        decoder_config: Mapping[str, Any],
        regularizer_config: Mapping[str, Any],
        plan: Plan | None = None,
    ) -> None:
        super().__init__()
        self.runner = Runner(plan)
        self.encoder = build_network(encoder_config)
        self.decoder = build_network(decoder_config)
        self.student_encoder: Network | None = None
        self.regularizer_config = plain(regularizer_config)
        self.regularizer = instantiate_from_config(self.regularizer_config)
        fit_together(self.encoder, self.regularizer, self.decoder)
        self.latent_scale = LatentScale.unknown()
        self.stated_scale: LatentScale | None = None
        self.source_config: dict[str, Any] = {}
        self.is_loaded = False
        self.checkpoint_activations = False
        self._open_sessions: dict[int, Session] = {}  # by thread, from `clear_fake_cp_cache=False`

    @property
    def plan(self) -> Plan | None:
        """How the model runs. Assigning a plan is a collective call."""
        return self.runner.plan

    @plan.setter
    def plan(self, plan: Plan | None) -> None:
        self.runner = Runner(plan)
        self._open_sessions = {}

    @property
    def grid(self) -> Grid:
        """The ranks that share each clip with this one."""
        return self.runner.grid

    @property
    def last_layer(self) -> Tensor:
        """The weight of the decoder's last convolution."""
        return self.decoder.last_layer

    @property
    def device(self) -> torch.device:
        return self.last_layer.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of its results. A model that would overflow float16 keeps its weights in float32."""
        return self.decoder.result_dtype

    @property
    def time_factor(self) -> int:
        """Video frames for each latent frame after the first."""
        return self.encoder.in_scale.time

    @property
    def timeline(self) -> Timeline:
        """How many frames its latents stand for, and which lengths it takes without padding."""
        return self.encoder.timeline

    @property
    def space_factor(self) -> int:
        """Pixels for each latent position, along the height and along the width."""
        return self.encoder.in_scale.space

    @property
    def upscale(self) -> int:
        """How many times as high and wide the decoder's pictures are as the encoder's. As a rule, 1."""
        return self.decoder.out_scale.space // self.space_factor

    @property
    def latent_channels(self) -> int:
        return self.decoder.in_channels

    @property
    def norm_window(self) -> str | int:
        """Which frames share the encoder's norm statistics: "frame", "clip" or a number of frames."""
        latents = self.encoder.window.latents
        return "clip" if latents is None else latents * self.time_factor or "frame"

    @property
    def has_latent_scale(self) -> bool:
        """Whether the model's source or the user gave a latent scale, even of 1."""
        return self.latent_scale.is_known

    def set_scaling_factor(self, factor: float) -> None:
        """Replace the `scaling_factor` of `latent_scale`, as a config's `model.scale_factor` does."""
        if not 0 < factor < math.inf:
            raise UserError(f"The latent's scaling factor is {factor}. Give a positive, finite number.")
        self.latent_scale = replace(self.latent_scale, scaling_factor=factor, is_measured=False)

    @property
    @abstractmethod
    def samples_gaussian(self) -> bool:
        """Whether the regulariser is the default one, which samples a diagonal Gaussian."""

    @property
    @abstractmethod
    def other_tools(self) -> OtherTools:
        """What ComfyUI and musubi-tuner do with its latents."""

    @property
    def architecture(self) -> dict[str, Any]:
        """A config that rebuilds this model, with every default written out."""
        params = {
            f"{name}_config": {"target": target_of(network), "params": plain(network.params)}
            for name, network in (("encoder", self.encoder), ("decoder", self.decoder))
        }
        return {
            "target": target_of(self),
            "params": {**params, "regularizer_config": plain(self.regularizer_config)},
        }

    @eager
    def encode(
        self,
        x: Tensor,
        return_reg_log: bool = False,
        unregularized: bool = False,
        input_cp: bool = False,
        output_cp: bool = False,
        use_cp: bool = True,
        seeds: Sequence[int] | None = None,
        sample: bool = True,
    ) -> Any:
        """Encode videos to latents. A size that the model does not take is padded by repeating the edge.

        Args:
            x: Videos, `[B, 3, T, H, W]` in [-1, 1].
            return_reg_log: Also return the regulariser's loss terms.
            unregularized: Skip the regulariser, and return the posterior's moments.
            input_cp: `x` is this rank's shard, not the whole video.
            output_cp: Return this rank's shard, not the whole latent.
            use_cp: Ignored, since the number of ranks never changes the result.
            seeds: One seed for each clip's noise. By default they come from rank 0's global generator.
            sample: If false, add no noise: return a Gaussian's mean, or a quantiser's value.

        Returns:
            The latent `z`, `[B, C, t, h, w]`. With `return_reg_log`, `(z, terms)`. With `unregularized`,
            `(moments, {})`, where `moments` is `[B, 2C, t, h, w]`: the mean, then the log-variance.
        """
        options = {
            "the method": "encode",
            "output_cp": output_cp,
            **_sampling_options(unregularized, sample, seeds),
        }
        x, in_rank = self._as_video(x, in_shards=input_cp or output_cp)
        x = self._from_shards(self.encoder, x) if input_cp else x
        z = self.runner(self.encoder, x, **self._settings(options))
        terms: dict[str, Tensor] = {}
        if not unregularized:
            z, terms = self._regularize(z, self._seeds(len(z), seeds) if sample else None)
        z = in_rank(self._to_shard(z, Scale()) if output_cp else z)
        return (z, terms) if return_reg_log or unregularized else z

    def regularize(self, moments: Tensor, start: int = 0) -> Tensor:
        """Turn stored moments into the latent that `encode(sample=False)` returns.

        Args:
            moments: `[B, 2C, t, h, w]`, with no latent scale applied.
            start: The index of their first latent frame, if they are a later part of a video.

        Returns:
            The latent, `[B, C, t, h, w]`.
        """
        moments, in_rank = self._as_video(moments)
        return in_rank(self._regularize(moments, None, start)[0])

    @eager
    def decode(
        self,
        z: Tensor,
        input_cp: bool = False,
        output_cp: bool = False,
        clear_fake_cp_cache: bool = True,
        use_cp: bool = True,
        *,
        timestep: Timestep = None,
        noise: Noise = True,
    ) -> Tensor:
        """Decode latents to videos. In eval mode, those of a decoder that `clamps` are within [-1, 1].

        Args:
            z: Latents, `[B, C, t, h, w]`, with no latent scale applied.
            input_cp: `z` is this rank's shard, not the whole latent.
            output_cp: Return this rank's shard, not the whole video.
            clear_fake_cp_cache: If false, the next call continues this video, and returns `time_factor * t`
                frames. `z` must then end a norm window; `decode_stream` has no such limit.
            use_cp: Ignored, since the number of ranks never changes the result.
            timestep: For a decoder that takes one: a number, or `[B]`. By default `decoder.timestep`.
            noise: For a decoder that injects noise: False for none, or each layer's `[H, W]` picture. By
                default it is drawn from rank 0's global generator.

        Returns:
            Videos, `[B, 3, time_factor * (t - 1) + 1, H, W]`, where `H = upscale * space_factor * h`.
        """
        options = {"the method": "decode", "output_cp": output_cp}
        z, in_rank = self._as_video(z, in_shards=input_cp or output_cp)
        z = self._from_shards(self.decoder, z) if input_cp else z
        session = self._open_session()
        start = 0 if session is None else session.position
        if session is None and clear_fake_cp_cache:
            x = self.runner(self.decoder, z, timestep=timestep, noise=noise, **self._settings(options))
            x = self._clamped(x)
        else:
            session = session or self._decoding(options, timestep, noise)
            session.settings["options"] = options
            x = self._decode_next(session, z, last=clear_fake_cp_cache)
        return in_rank(self._to_shard(x, self.decoder.out_scale, start) if output_cp else x)

    @eager
    def forward(
        self, x: Tensor, seeds: Sequence[int] | None = None, perturb: Callable[[Tensor], Tensor] | None = None
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Encode videos `[B, 3, T, H, W]`, sample the posterior with `seeds` as in `encode`, and decode.

        Args:
            perturb: Turns the latent into what is decoded, such as by adding noise. Every rank calls it.

        Returns:
            The latent `[B, C, t, h, w]`, the reconstruction cropped to the shape of `x` (at
            `upscale` times its size), and the regulariser's loss terms, such as `kl_loss`.
        """
        options = {
            "the method": "forward",
            **_sampling_options(unregularized=False, sample=True, seeds=seeds),
        }
        settings = self._settings(options, together=(self.encoder, self.decoder))
        x, in_rank = self._as_video(x)
        moments = self.runner(self.encoder, x, **settings)
        z, terms = self._regularize(moments, self._seeds(len(x), seeds))
        reconstruction = self._clamped(self.runner(self.decoder, perturb(z) if perturb else z, **settings))
        return in_rank(z), in_rank(self.cropped(reconstruction, x.shape[2:])), terms

    def cropped(self, decoded: Tensor, size: Sequence[int]) -> Tensor:
        """`decoded` without what the encoder padded to an input of `size`: its frames, height and width."""
        frames, height, width = size
        return Box.of((frames, self.upscale * height, self.upscale * width)).crop(decoded).contiguous()

    def encode_stream(
        self,
        chunks: Iterable[Tensor],
        unregularized: bool = False,
        seeds: Sequence[int] | None = None,
        sample: bool = True,
    ) -> Iterator[Tensor]:
        """Encode a video of any length in bounded memory. The other arguments are those of `encode`.

        Args:
            chunks: Consecutive pieces of the video, each `[B, 3, T_i, H, W]` with any `T_i`.

        Yields:
            Latents `[B, C, t_i, h, w]`, or moments `[B, 2C, t_i, h, w]`. Their lengths need not follow the
            chunks'. Joined in time, they equal `encode` of the whole video.

        Example:
            >>> with VideoReader("in.mp4") as reader, torch.no_grad():
            ...     chunks = (frames[None] for frames in reader.chunks(8))
            ...     z = torch.cat(list(vae.encode_stream(chunks)), dim=2)
        """
        return self._encoding("encode_stream", unregularized, seeds, sample).stream(chunks)

    def decode_stream(
        self, chunks: Iterable[Tensor], *, timestep: Timestep = None, noise: Noise = True
    ) -> Iterator[Tensor]:
        """Decode a latent of any length in bounded memory. The other arguments are those of `decode`.

        Args:
            chunks: Consecutive pieces of the latent, each `[B, C, t_i, h, w]` with any `t_i`.

        Yields:
            Frames `[B, 3, T_i, H, W]`. Joined in time, they equal `decode` of the whole latent. Those of a
            decoder that looks ahead are late by `decoder.lag_latents`.
        """
        return self._decoding({"the method": "decode_stream"}, timestep, noise).stream(chunks)

    def encode_session(
        self, unregularized: bool = False, seeds: Sequence[int] | None = None, sample: bool = True
    ) -> Session:
        """A `Session` that takes frames as they come. The arguments are those of `encode`."""
        return self._encoding("encode_session", unregularized, seeds, sample)

    def decode_session(self, *, timestep: Timestep = None, noise: Noise = True) -> Session:
        """A `Session` that takes latents as they come. The arguments are those of `decode`."""
        return self._decoding({"the method": "decode_session"}, timestep, noise)

    def reconstruct_stream(
        self,
        chunks: Iterable[Tensor],
        on_latent: Callable[[Tensor], None] | None = None,
        *,
        timestep: Timestep = None,
    ) -> Iterator[Tensor]:
        """Encode with `sample=False` and decode again, in bounded memory.

        Args:
            chunks: Consecutive pieces of the video, each `[B, 3, T_i, H, W]` with any `T_i`.
            on_latent: Called with each piece of the latent, `[B, C, t_i, h, w]`, before it is decoded.
            timestep: As in `decode`.

        Yields:
            Pieces of the reconstruction. Joined in time, they have the shape of the whole input, at
            `upscale` times its size.
        """
        pending_frames = 0
        size = (0, 0)

        def counted() -> Iterator[Tensor]:
            nonlocal pending_frames, size
            for x in chunks:
                with self.runner.shared_refusal(self.encoder):
                    check_layout(self.encoder, x)
                pending_frames += x.shape[2]
                size = (x.shape[3], x.shape[4])
                yield x

        both = (self.encoder, self.decoder)

        def latents() -> Iterator[Tensor]:
            for z in self._encoding("reconstruct_stream", sample=False, together=both).stream(counted()):
                if on_latent is not None:
                    on_latent(z)
                yield z

        decoding = self._decoding({"the method": "reconstruct_stream"}, timestep, together=both)
        for x in decoding.stream(latents()):
            x = self.cropped(x, (pending_frames, *size))
            pending_frames -= x.shape[2]
            yield x

    def describe_plan(
        self,
        task: Literal["encode", "decode", "reconstruct"],
        frames: int,
        height: int,
        width: int,
        batch: int = 1,
        device: torch.device | str | None = None,
        plan: Plan | None = None,
        gradients: bool = False,
    ) -> str:
        """Describe how a video would be streamed, and what memory it would take. Needs no other rank.

        Args:
            task: Which networks run.
            frames, height, width: The video's size in pixels, also when the task is "decode". If the
                decoder upscales, that is its output's size, and for the other tasks their input's.
            batch: The number of clips.
            device, plan: Those to describe, if not the model's own.
            gradients: Describe a call on the whole clip and its backward pass instead.

        Returns:
            A few lines of text.
        """
        networks = {
            "encode": [self.encoder],
            "decode": [self.decoder],
            "reconstruct": [self.encoder, self.decoder],
        }
        plan = plan or self.runner.effective_plan
        device = torch.device(device or self.device)
        latents = self.timeline.latents(frames)
        at_once = latents if gradients or any(network.window == CLIP for network in networks[task]) else None
        space = self.decoder.out_scale.space if task == "decode" else self.space_factor
        rows, columns = (ceil_div(length, space) for length in (height, width))
        on_gpu = device.type == "cuda" and torch.cuda.is_available()
        budget = plan.memory_bytes or (free_memory(device) if on_gpu else None)
        work = Workload(
            networks[task], batch, at_once, rows, columns, self.last_layer.dtype, device, gradients
        )
        return describe(work, plan, budget, latents, gradients and self.checkpoint_activations)

    def _settings(self, options: Options, together: Sequence[Network] = ()) -> dict[str, Any]:
        """What the runner takes beside a network and its input."""
        return {"checkpoint": self.checkpoint_activations, "options": options, "together": together}

    def _encoding(
        self,
        method: str,
        unregularized: bool = False,
        seeds: Sequence[int] | None = None,
        sample: bool = True,
        together: Sequence[Network] = (),
    ) -> Session:
        options = {"the method": method, **_sampling_options(unregularized, sample, seeds)}
        settings = self._settings(options, together)
        if unregularized:
            return Session(self.runner, self.encoder, settings)
        seeds_for = functools.cache(lambda batch: self._seeds(batch, seeds))  # drawn once, also for forks

        def regularized(moments: Tensor, start: int) -> Tensor:
            return self._regularize(moments, seeds_for(len(moments)) if sample else None, start)[0]

        return Session(self.runner, self.encoder, settings, regularized, self.latent_channels)

    def _decoding(
        self, options: Options, timestep: Timestep, noise: Noise = True, together: Sequence[Network] = ()
    ) -> Session:
        settings = self._settings(options, together) | {"timestep": timestep, "noise": noise}
        return Session(self.runner, self.decoder, settings, lambda x, _: self._clamped(x))

    def _open_session(self) -> Session | None:
        """The video that this thread's next `decode` continues, if any."""
        session = self._open_sessions.get(threading.get_ident())
        if session is None and self._open_sessions:
            with self.runner.shared_refusal(self.decoder):
                raise UserError(
                    "Another thread has left a video open with clear_fake_cp_cache=False, and this call may "
                    "or may not be meant to continue it. With threads, use decode_session or decode_stream."
                )
        return session

    def _decode_next(self, session: Session, z: Tensor, last: bool) -> Tensor:
        """Decode `z` as the continuation of the previous call, and keep the session open unless `last`."""
        with self.runner.shared_refusal(self.decoder):
            check_input(self.decoder, z)
            if self.decoder.lag or self.decoder.tiles:
                raise UserError(
                    "This decoder looks ahead, so a call cannot return its latents' frames before it has the "
                    "next ones. Use decode_stream or decode_session in place of clear_fake_cp_cache=False."
                )
            stop = session.position + z.shape[2]
            if not last and not self.decoder.window.starts_at(stop):
                step = self.decoder.window.latents or 1
                raise UserError(
                    f"clear_fake_cp_cache=False after {stop} latents cuts a norm window in two. Pass "
                    f"{step + 1} latents and then {step} at a time, or any lengths to decode_stream."
                )
        thread = threading.get_ident()
        self._open_sessions.pop(thread, None)  # a failure must not leave half a history behind
        if last:
            return session.close(z)
        x = session.push(z, at_once=True)
        self._open_sessions[thread] = session
        return x

    def _as_video(self, x: Tensor, in_shards: bool = False) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """`x` with five axes if it is an image model's pictures, and what gives a result the rank of `x`."""
        if isinstance(x, Tensor) and x.ndim == 4 and self.encoder.is_for_images:
            if in_shards and self.grid.shape[0] > 1:
                with self.runner.shared_refusal(self.encoder):
                    raise UserError(
                        "The plan splits time, which shards of [B, C, H, W] lack. With input_cp or "
                        "output_cp, split the height or the width, or pass [B, C, 1, H, W]."
                    )
            return x.unsqueeze(2), lambda y: y.squeeze(2)
        return x, lambda y: y

    def _regularize(
        self, moments: Tensor, seeds: Sequence[int] | None, start: int = 0
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the latent and the regulariser's loss terms. With `seeds=None`, no noise is added."""
        position = (start,) if start else ()  # `start` is optional for regularisers that never stream
        if seeds is not None:
            return self.regularizer(moments, seeds, *position)
        return without_sampling(self.regularizer)(moments, [0] * len(moments), *position)

    def _clamped(self, x: Tensor) -> Tensor:
        return x if self.training else self.decoder.clamped(x)

    def _seeds(self, count: int, seeds: Sequence[int] | None) -> Sequence[int]:
        if seeds is not None and len(seeds) != count:
            raise UserError(f"There are {len(seeds)} seeds for {count} clips. Give one for each.")
        if seeds is not None:
            return seeds
        with self.grid.turn():
            check_agreement(self.grid, self.device, {"the call": "drawing seeds"})
            return self.grid.share(draw_seeds(count))

    def _from_shards(self, network: Network, x: Tensor) -> Tensor:
        with self.runner.shared_refusal(network):
            check_layout(network, x)
        x = x.to(self.device)
        grid = self.grid
        split = [dim for dim, ranks in enumerate(grid.shape, start=2) if ranks > 1]
        facts = {"the call": "a shard (input_cp)", "the plan's ranks": grid.shape, **tensor_facts(x, split)}
        with grid.turn():
            check_agreement(grid, x.device, facts)
            return join(x, Region.of_shards(x, grid))

    def _to_shard(self, x: Tensor, scale: Scale, start: int = 0) -> Tensor:
        if self.decoder.tiles:  # whose frames do not follow `scale`
            scale = Scale(1, scale.space)
        time = range(start, scale.latents(scale.frames(start) + x.shape[2]))
        latents = Box(time, *(range(length // scale.space) for length in x.shape[3:]))
        return take(
            x, Region.balanced(self.grid, latents, Execution(default_slice_bytes(x.device)), scale=scale)
        )


def _sampling_options(unregularized: bool, sample: bool, seeds: Sequence[int] | None) -> Options:
    """Return the arguments that decide a latent's noise, which all ranks must agree on."""
    seeds = None if seeds is None or unregularized or not sample else [int(seed) for seed in seeds]
    return {"unregularized": unregularized, "sample": sample, "seeds": seeds}

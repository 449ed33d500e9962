"""Chunks that are replayed, against the same chunks run directly."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from sgm.inference import Runner, recordings
from sgm.layers import Conv, Network, Stage
from sgm.testing import LiveBytes
from tests.helpers.marks import full
from tests.helpers.models import (
    SPILL_HISTORY,
    assert_same,
    model,
    noise,
    random_model,
    restore,
    saved,
    scheduled,
)
from tests.helpers.ranks import launch
from tests.helpers.replay import assert_replays_exactly, counting, directly
from vae_modules import Plan

_WAN = {"base_dim": 4, "z_dim": 2, "dim_mult": [1, 2], "num_res_blocks": 1, "temporal_downsample": [True]}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def replaying_model(**plan):
    """A small model, and a latent whose decoding it replays."""
    vae, z = random_model("vae_modules.wan.Wan{}", _WAN).float(), noise(1, 2, 4, 2, 2).float()
    vae.plan = Plan(**plan)
    with counting() as replays:
        for _ in range(3):
            vae.decode(z)
    assert replays
    return vae, z


def both_ways(vae, latents, batch=1):
    dtype, frames = vae.dtype, vae.encoder.in_scale.frames(latents)

    def decode(z):
        torch.manual_seed(int(z.float().abs().sum()))  # some decoders draw noise
        return vae.decode(z)

    assert_replays_exactly(decode, (batch, vae.latent_channels, latents, 2, 2), dtype)
    video = (batch, 3, frames, 2 * vae.space_factor, 2 * vae.space_factor)
    assert_replays_exactly(lambda x: vae.encode(x, sample=False), video, dtype)


@pytest.mark.parametrize(
    "case",
    [
        ("cogvideox", torch.float32, 7),
        ("wan22", torch.bfloat16, 4),
        *full(("wan21", torch.float64, 12), ("image", torch.float32, 5), ("flux2", torch.bfloat16, 3)),
        *full(("hunyuan", torch.float32, 7), ("ltx091", torch.float32, 4), ("ltx2", torch.float32, 4)),
        *full(("patched", torch.float16, 8), ("clip_norms", torch.float32, 3)),
    ],
    ids=lambda case: case[0],
)
def test_every_family_is_replayed_bit_for_bit(case):
    name, dtype, latents = case
    both_ways(model(name).to(dtype), latents)


@pytest.mark.parametrize(
    "plan",
    [Plan(micro_batch=1, chunk_frames=2), *full(Plan(kernels="plain"), Plan(tiles=2))],
    ids=["micro-batches", "plain", "tiles"],
)
@torch.inference_mode()
def test_plans_are_replayed_bit_for_bit(plan):
    vae = random_model("vae_modules.wan.Wan{}", _WAN).float()
    vae.plan = plan
    both_ways(vae, 5, batch=2)


class LookingAhead(Network):
    """Its first chunks have no output, and its history takes five latents to fill."""

    def __init__(self):
        super().__init__()
        self.in_channels = self.out_channels = 2
        self.ahead, self.behind = (
            Conv(2, 2, 3, causal=False, fill="first"),
            Conv(2, 2, (5, 1, 1), fill="first"),
        )

    def stages(self):
        return [self.ahead, self.behind]


def late_streams(plan):
    torch.manual_seed(0)
    network = LookingAhead().double()
    with torch.no_grad(), counting() as replays, mock.patch.object(LookingAhead, "__module__", "sgm.layers"):
        for length in (14, 9, 3, 14, 2, 11, 10):
            x = noise(1, 2, length, 2, 2, seed=length)
            padded = torch.nn.functional.pad(x, (0, 0, 0, 0, 1, 1), mode="replicate")
            hidden = torch.conv3d(padded, network.ahead.weight, network.ahead.bias, padding=(0, 1, 1))
            padded = torch.nn.functional.pad(hidden, (0, 0, 0, 0, 4, 0), mode="replicate")
            assert_same(Runner(plan)(network, x), torch.conv3d(padded, *network.behind.parameters()))
    assert len(replays) > 8


def test_a_recording_serves_only_chunks_at_the_same_distance_from_the_ends():
    late_streams(Plan(chunk_frames=1))


def on_two_ranks(cogvideox):
    late_streams(Plan(time=2, chunk_frames=2))
    for plan in (Plan(time=2, chunk_frames=8), Plan(height=2)):
        vae = restore(*cogvideox, plan).float()
        with torch.no_grad():
            assert_replays_exactly(vae.decode, (1, vae.latent_channels, 5, 2, 1))
            z = noise(1, vae.latent_channels, 5, 2, 1).float()
            one_replays = vae.decode(z) if vae.grid.rank else directly(vae.decode, z)
            assert torch.equal(one_replays, vae.decode(z))


def test_ranks_replay_their_exchanges():
    launch(on_two_ranks, 2, saved("patched"))


def write_through_data(vae):
    for weight in vae.parameters():
        weight.data.mul_(1.1)


def replace_a_layer(vae):
    vae.decoder.conv_out = Conv(vae.decoder.conv_out.in_channels, 3, 3, border="replicate")


CHANGES = {
    "in place": lambda vae: [weight.mul_(1.1) for weight in vae.parameters()],
    "data": write_through_data,
    "loaded": lambda vae: vae.load_state_dict({k: 1.1 * v for k, v in vae.state_dict().items()}),
    "assigned": lambda vae: vae.load_state_dict(
        {k: 1.1 * v for k, v in vae.state_dict().items()}, assign=True
    ),
    "type": lambda vae: vae.to(torch.float64),
    "layer": replace_a_layer,
    "attribute": lambda vae: setattr(vae.decoder.conv_out, "border", "replicate"),
    "bias": lambda vae: setattr(vae.decoder.conv_out, "bias", None),
    "hook": lambda vae: vae.decoder.conv_in.register_forward_hook(lambda *args: -args[-1]),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_model_is_seen(change):
    vae, z = replaying_model()
    before = vae.decode(z)
    change(vae)
    after = vae.decode(z)
    assert torch.equal(after, directly(vae.decode, z))
    assert not torch.equal(after.double(), before.double())


def test_weights_that_change_within_a_stream_are_seen():
    vae, z = replaying_model(chunk_frames=2)
    state = copy.deepcopy(vae.state_dict())

    def stream():
        def latents():
            for index in range(12):
                yield z[:, :, index % 4, None]
                if index == 6:
                    CHANGES["in place"](vae)

        vae.load_state_dict(state)
        return torch.cat(list(vae.decode_stream(latents())), 2)

    assert torch.equal(stream(), directly(stream))


@contextmanager
def one_more_thread():
    torch.set_num_threads((threads := torch.get_num_threads()) + 1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "threads": one_more_thread,
    "tf32": lambda: torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
def test_other_settings_get_recordings_of_their_own(setting):
    vae, z = replaying_model()
    with setting():
        with counting() as replays:
            vae.decode(z)
        assert not replays
        assert_replays_exactly(vae.decode, z.shape)


def test_what_watches_the_layers_or_needs_a_graph_runs_directly(tmp_path):
    vae, z = replaying_model(offload=tmp_path)
    with counting() as replays:
        for _ in range(3):
            with FlopCounterMode(display=False):
                vae.decode(z)
            with torch.enable_grad():
                assert vae.decode(z).requires_grad
            with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
                vae.decode(z)
            with scheduled(**SPILL_HISTORY):
                vae.decode(z)
    assert not replays


class Counting(Stage):
    out_channels, calls = 2, 0

    def forward(self, x, region):
        Counting.calls += 1
        return x + Counting.calls


@pytest.mark.parametrize("how", ["as a stage", "as a patch"])
def test_a_users_python_runs_for_every_chunk(how):
    vae, z = replaying_model()
    if how == "as a stage":
        vae.decoder.post_quant_conv = Counting()
    else:
        vae.decoder.post_quant_conv.forward = Counting().forward
    before = Counting.calls
    for _ in range(4):
        vae.decode(z[:, :, :1])
    assert Counting.calls == before + 4


def test_threads_share_a_model():
    vae, _ = replaying_model(chunk_frames=2)
    latents = [noise(1, 2, 6, 2, 1 + seed % 2, seed=seed).float() for seed in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(vae.decode), latents))
    assert all(torch.equal(y, directly(vae.decode, z)) for y, z in zip(results, latents, strict=True))


def test_a_model_is_copied_pickled_and_freed_as_without_recordings():
    vae, z = replaying_model()
    for other in (copy.deepcopy(vae), pickle.loads(pickle.dumps(vae))):
        assert torch.equal(other.decode(z), vae.decode(z))
    weight = weakref.ref(vae.last_layer.untyped_storage())
    vae.double()
    assert weight() is None
    weight = weakref.ref(vae.last_layer)
    del vae
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("how", ["a hook", "a patch"])
def test_a_model_that_refers_to_itself_is_freed(how):
    vae, z = replaying_model()
    if how == "a hook":
        vae.decoder.conv_in.register_forward_hook(lambda *args, owner=vae: None)
    else:
        vae.decoder.forward = vae.decoder.forward
    vae.decode(z)
    weight = weakref.ref(vae.last_layer)
    del vae
    gc.collect()
    assert weight() is None


def test_a_replay_keeps_nothing_and_does_not_raise_the_peak():
    vae, _ = replaying_model(chunk_frames=2)
    z = noise(1, 2, 6, 8, 8).float()
    for _ in range(2):
        vae.decode(z)
    with LiveBytes() as direct:
        vae.decode(z)
    watched = mock.patch.object(recordings, "_may_replay", return_value=True)
    with watched, counting() as replays, LiveBytes() as replayed:
        vae.decode(z)
    assert len(replays) == 5
    assert replayed.peak <= direct.peak
    assert not replayed.alive


@pytest.mark.parametrize(("latents", "is_recorded"), [(6, False), (12, True)])
def test_a_first_call_records_only_what_it_will_replay_often(latents, is_recorded):
    vae = random_model("vae_modules.wan.Wan{}", _WAN)
    vae.plan = Plan(chunk_frames=2)
    with mock.patch.object(recordings, "Recorder", wraps=recordings.Recorder) as recorder:
        vae.decode(noise(1, 2, latents, 1, 1))
    assert recorder.call_count == is_recorded


def test_only_so_many_kinds_are_remembered(monkeypatch):
    monkeypatch.setattr(recordings, "MAX_KINDS", 2)
    vae, z = replaying_model()
    with counting() as replays:
        for width in (1, 3, 4) * 3:
            vae.decode(z[:, :, :1, :, :1].expand(-1, -1, -1, -1, width))
        vae.decode(z)
    assert not replays

"""Stripes give one process's result, within their budget."""

import gc
import random
import re
import weakref
from contextlib import contextmanager
from fractions import Fraction
from unittest import mock

import pytest
import torch
from torch import nn

from sgm.inference import Runner, runner
from sgm.inference.striped_streams import StripedStream
from sgm.inference.stripes import Stripes, striped_runs
from sgm.layers import Conv, Head, ResidualBlock, RMSNorm, Series, Stage
from sgm.layers.blocks import Downsample, Upsample
from sgm.layers.patches import AverageDown, RepeatUp
from tests.helpers.marks import full
from tests.helpers.memory import Watch, full_size, least_budget
from tests.helpers.models import assert_same, model, noise, random_model, restore, saved, scheduled
from tests.helpers.networks import Stages, run_in_pieces
from tests.helpers.ranks import launch
from tests.helpers.reference import tiny_diffusers_model
from tests.helpers.replay import counting
from vae_modules import Plan, accelerate, wan


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@contextmanager
def in_stripes(stripes, **choices):
    """Impose stripes, and check that some ran."""
    spy = mock.patch.object(
        StripedStream, "_run_stripe", autospec=True, side_effect=StripedStream._run_stripe
    )
    with scheduled(stripes=stripes, **choices), spy as runs:
        yield
    assert runs.call_count


def block(draw, causal=True):
    def conv():
        border = draw.choice(["zeros", "replicate", "reflect"])
        return Conv(
            2,
            2,
            draw.choice([3, (1, 3, 3), (3, 1, 1)]),
            fill=draw.choice(["zeros", "first"]),
            border=border,
            causal=causal,
        )

    return ResidualBlock(RMSNorm(2), conv(), RMSNorm(2), conv(), None)


def random_network(seed):
    """An encoder or a decoder of two or three levels, with attention at its coarse end."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    is_encoder = seed % 2
    stages = []
    for _ in range(draw.randint(1, 2)):
        time = draw.choice([1, 2])
        if is_encoder:
            step, shortcut = (
                draw.choice([Downsample, wan.Downsample])(2, time),
                AverageDown(2, time, 2, "cthw", "zeros"),
            )
        else:
            step = Upsample(2, time) if draw.random() < 0.5 else wan.Upsample(2, 2, time)
            shortcut = RepeatUp(2, 2, time, 2, "cthw")
        if draw.random() < 0.5:
            stages.append(Series(block(draw), step, shortcut=shortcut))
        else:
            stages += [block(draw, is_encoder or draw.random() < 0.5), step]
            if stages[-2].lag:
                stages.pop()
                stages.append(Upsample(2, time))
    coarse = [wan.Attention(2), block(draw, draw.random() < 0.5)]
    if is_encoder:
        return Stages(Conv(2, 2, 3), *stages, *coarse)
    return Stages(Conv(2, 2, 3), *reversed(coarse), *stages, Head(RMSNorm(2), Conv(2, 2, 3)))


@pytest.mark.parametrize("seed", [*range(10), *full(*range(10, 60))])
def test_any_network_in_any_stripes_equals_whole_frames(seed):
    network = random_network(seed)
    draw = random.Random(seed)
    scale = network.in_scale
    frames = draw.randint(scale.frames(9), scale.frames(14))
    x = noise(draw.randint(1, 2), 2, frames, 14 * scale.space - draw.randrange(scale.space), 2 * scale.space)
    runner = Runner(Plan(micro_batch=1, kernels=draw.choice(["auto", "plain"])))
    expected = runner(network, x)
    stripes = Stripes(draw.randint(2, 3), draw.randint(3, 6), draw.randrange(3))
    with in_stripes(stripes, chunk=draw.randint(1, 3)):
        assert_same(runner(network, x), expected)
        assert_same(run_in_pieces(runner, network, x, draw.randint(1, 7)), expected)


@pytest.mark.parametrize("stripes", [Stripes(2, 3, 2), *full(Stripes(3, 9))], ids=str)
@pytest.mark.parametrize(
    "name", ["wan22", *full("wan21", "qwen", "qwen21", "hunyuan", "ltx2", "ltx090", "ltx091")]
)
def test_every_family_with_local_norms_runs_in_stripes(name, stripes):
    vae = model(name)
    frames = 1 if name == "qwen" else 5 * vae.time_factor - 2
    rows = (5 if stripes.whole_levels else 21) * vae.space_factor - 3
    x = noise(1, vae.encoder.in_channels, frames, rows, vae.space_factor + 1)
    z = vae.encode(x, sample=False)
    torch.manual_seed(0)  # LTX's noise
    video = vae.decode(z)
    with in_stripes(stripes):
        assert_same(vae.encode(x, sample=False), z)
    with in_stripes(stripes):
        torch.manual_seed(0)
        assert_same(torch.cat(list(vae.decode_stream(z.split(2, dim=2))), dim=2), video)


def test_stripes_equal_diffusers_through_accelerate():
    reference = tiny_diffusers_model("wan21")
    z = noise(1, 4, 3, 12, 2).float()
    expected = reference.decode(z).sample
    with in_stripes(Stripes(3, None, 1)):
        assert_same(accelerate(reference).decode(z).sample, expected, 1e-5)


def test_an_open_video_gives_each_calls_frames_at_once():
    vae, z = model("wan21"), noise(1, 4, 4, 4, 1)
    expected = vae.decode(z)
    with in_stripes(Stripes(2, 8, 3)):
        first = vae.decode(z[:, :, :3], clear_fake_cp_cache=False)
        assert_same(first, expected[:, :, :9])
        assert_same(vae.decode(z[:, :, 3:]), expected[:, :, 9:])


def test_a_stripes_chunks_are_replayed():
    network = wan.WanDecoder(
        base_dim=2, z_dim=2, dim_mult=[1, 1], num_res_blocks=1, temporal_downsample=[True]
    ).double()
    z = noise(1, 2, 30, 9, 2)
    expected = Runner()(network, z)
    with in_stripes(Stripes(2, 15, 1), chunk=1), counting() as replays:
        assert_same(Runner()(network, z), expected)
    assert len(replays) > 2 * 15


def on_ranks(state, x, plans):
    results = []
    with torch.no_grad():
        for plan in plans:
            vae = restore(*state, plan)
            with in_stripes(Stripes(4, 2, 2)):
                z = vae.encode(x, sample=False)
                results.append((z, torch.cat(list(vae.decode_stream(z.split(1, dim=2))), dim=2)))
    return results


def test_ranks_share_the_stripes():
    vae, x = model("wan21"), noise(1, 3, 13, 40, 16)
    z = vae.encode(x, sample=False)
    video = vae.decode(z)
    for results in launch(on_ranks, 2, saved("wan21"), x, [Plan(time=2), Plan(width=2)]):
        for ours, frames in results:
            assert_same(ours, z)
            assert_same(frames, video)


def with_a_hook_on_rank_0(state, z):
    vae = restore(*state, Plan(height=2, memory="1GiB"))
    if vae.grid.rank == 0:
        vae.decoder.register_forward_hook(lambda *_: None)
    with torch.no_grad(), scheduled(stripes=Stripes(2)):
        return vae.decode(z)


@pytest.mark.full
def test_a_hook_on_one_rank_rules_stripes_out_on_all():
    z = noise(1, 4, 2, 4, 2)
    for video in launch(with_a_hook_on_rank_0, 2, saved("wan21"), z):
        assert_same(video, model("wan21").decode(z))


class Own(Stage):
    def __init__(self, function):
        super().__init__()
        self.out_channels = 2
        self.conv = Conv(2, 2, (3, 5, 3))
        self.plain = nn.Conv3d(2, 2, (1, 3, 3), padding=(0, 1, 1))
        self.gain = nn.Parameter(torch.zeros(()))
        self.function = function

    def forward(self, x, region):
        return self.conv(x, region) + self.gain * self.function(self, x, region)


OWN = {
    "pointwise": (lambda stage, x, region: x.tanh(), Fraction(2)),
    "by its place": (lambda stage, x, region: torch.tensor(region.box.rows).to(x)[:, None], Fraction(2)),
    "a frame's mean": (lambda stage, x, region: x.mean(3, keepdim=True), None),
    "by its own size": (lambda stage, x, region: torch.arange(x.shape[3]).to(x)[:, None], None),
    "wider than it asks": (lambda stage, x, region: stage.plain(stage.plain(stage.plain(x))), None),
}


@pytest.mark.parametrize("name", OWN)
def test_a_users_stage_runs_in_stripes_only_if_it_is_local(name):
    function, margin = OWN[name]
    network = Stages(Own(function), Upsample(2))
    first = striped_runs(network)[0].links[0]
    assert (first.place, first.margin.rows) == ((1, 1) if margin is None else (0, margin + 1))
    network.layers[0].gain.fill_(1)  # the verdict came while this was 0
    z = noise(1, 2, 3, 12, 2)
    expected = Runner()(network, z)
    with in_stripes(Stripes(3)):
        assert_same(Runner()(network, z), expected)


def running_sum(stage, x, region):
    history = region.execution.history
    y = x.cumsum(2) + history.past.pop("total", 0)
    history.keep("total", y[:, :, -1:].clone())
    return y


def test_a_stage_with_a_history_of_its_own_runs_on_whole_frames():
    network = Stages(Own(running_sum), Upsample(2))
    network.layers[0].gain.fill_(1)
    z = noise(1, 2, 9, 6, 2)
    expected = Runner()(network, z)
    with in_stripes(Stripes(2, 2), chunk=2):
        assert_same(Runner()(network, z), expected)


def test_a_users_stage_is_tried_again_when_it_changes():
    def first_striped():
        return striped_runs(network)[0].places.start

    network = Stages(Own(OWN["a frame's mean"][0]), Upsample(2))
    own = network.layers[0]
    weights = network.state_dict()
    network.to("meta")
    assert first_striped() == 0  # nothing can be tried there
    network.load_state_dict(weights, assign=True)
    assert first_striped() == 1
    own.function = OWN["pointwise"][0]
    assert first_striped() == 0
    own.train()
    assert first_striped() == 1


def test_a_new_forward_on_one_of_our_stages_is_tried_too():
    conv = Conv(2, 2, 3)
    conv.forward = lambda x, region: Conv.forward(conv, x - x.mean(3, keepdim=True), region)
    assert striped_runs(Stages(conv, Upsample(2)))[0].places.start == 1


def test_a_survey_does_not_keep_a_network_alive():
    network = Stages(Conv(2, 2, 3), Upsample(2))
    network.layers[0].register_forward_hook(lambda *_, owner=network: None)
    assert striped_runs(network)
    alive = weakref.ref(network)
    del network
    gc.collect()
    assert alive() is None


def test_an_open_video_in_stripes_has_autocasts_type():
    vae, z = model("wan21").float(), noise(1, 4, 2, 4, 1).float()
    with torch.autocast("cpu", torch.bfloat16):
        expected = vae.decode(z).dtype
        with in_stripes(Stripes(2, 8, 3)):
            assert vae.decode(z, clear_fake_cp_cache=False).dtype == expected


def test_group_norms_and_a_networks_hooks_rule_stripes_out():
    assert not striped_runs(model("cogvideox").decoder)
    assert not striped_runs(model("image").encoder)
    decoder = model("wan21").decoder
    assert striped_runs(decoder)
    decoder.register_forward_hook(lambda module, inputs, y: y - y.mean())
    assert not striped_runs(decoder)


def wide_wan():
    params = {
        "base_dim": 16,
        "z_dim": 2,
        "dim_mult": [1, 1],
        "num_res_blocks": 1,
        "temporal_downsample": [True],
    }
    return random_model("vae_modules.wan.Wan{}", params).float()


@pytest.mark.full
def test_stripes_alone_meet_a_budget_and_a_streams_memory_is_flat():
    vae = wide_wan().to("meta", torch.bfloat16)

    latent = torch.empty(1, 2, 1, 128, 64, device="meta")

    def stream(length):
        with Watch() as watch:
            frames = sum(part.shape[2] for part in vae.decode_stream(latent for _ in range(length)))
        assert frames == 2 * length - 1
        return watch.peak

    vae.plan = Plan(memory=int(1.2 * least_budget(vae, lambda: stream(1), offload=False)), offload=False)
    assert "Stripes" in vae.describe_plan("decode", 99, 256, 128)
    short, long = stream(80), stream(144)  # both are over two segments
    assert long <= 1.01 * short
    assert long <= vae.plan.memory


def peak_in_stripes(state, z):
    vae = restore(*state).float()
    with torch.no_grad():
        least = least_budget(vae, lambda: vae.decode(z), height=2, offload=False)
        vae.plan = Plan(height=2, memory=int(1.1 * least), offload=False)
        with Watch() as watch, mock.patch.object(runner, "OpenCall", wraps=runner.OpenCall) as opened:
            vae.decode(z)
    return watch.peak / vae.plan.memory, opened.call_args.args[1]


@pytest.mark.full
def test_each_rank_keeps_to_its_budget_in_stripes():
    vae = wide_wan()
    state = vae.architecture, vae.state_dict()
    for share, chosen in launch(peak_in_stripes, 2, state, noise(1, 2, 3, 128, 64).float()):
        assert chosen.stripes
        assert share <= 1


def test_the_description_states_the_stripes_and_the_slowdown():
    text = full_size("wan").describe_plan("decode", 121, 704, 1280, plan=Plan(memory="6GiB"))
    assert re.search(r"Stripes: +\d+ of up to \d+ rows, each through \d+ frames at a time; \d+% more", text)
    assert 1 < float(re.search(r"Slowdown: +about ([\d.]+) times", text)[1]) < 2
    assert "Spilled" not in text

"""MiniMax-H3, and with it the tiles and clips that define a model's result."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from sgm.data import LatentDataset, encode_videos, read_video, write_video
from sgm.errors import UserError
from sgm.inference.schedule import OverBudgetError
from sgm.testing import LiveBytes
from tests.helpers.minimax import (
    MEAN,
    PUBLISHED_SHAPE,
    STD,
    TINY,
    reference_of,
    their_moments,
    their_pictures,
)
from tests.helpers.ranks import launch
from tests.helpers.reference import random_diffusers_model, relative_error
from tests.helpers.training import SMALL_DATA, train
from vae_modules import Plan, accelerate, load_vae
from vae_modules.conversions.alpha import add_alpha
from vae_modules.conversions.upscaling import upscale_decoder
from vae_modules.distillation import build_student


def small_tiles(**changes):
    """diffusers' model and ours, with tiles of 4x4 latents."""
    reference = reference_of(**TINY | changes)
    reference.enable_tiling(16, 16, 4, 4)
    config = load_vae(reference).architecture
    for name in ("encoder_config", "decoder_config"):
        config["params"][name]["params"] |= {"tile_size": 16, "tile_overlap": 4}
    return reference, load_vae(reference, config=config)


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=dtype)


@pytest.fixture(scope="module")
def pair():
    return small_tiles()


@torch.no_grad()
@pytest.mark.parametrize("size", [(1, 20, 16), (5, 8, 8), (20, 16, 32), (39, 20, 44)])
def test_it_encodes_as_diffusers_does(pair, size):
    reference, vae = pair
    x = noise(2, 3, *size)
    assert relative_error(vae.encode(x, unregularized=True)[0], their_moments(reference, x)) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("size", [(3, 2, 2), (7, 5, 11), (10, 4, 5), (11, 2, 2), (17, 8, 5)])
def test_it_decodes_as_diffusers_does(pair, size):
    reference, vae = pair
    z = noise(2, 4, *size)
    assert relative_error(vae.decode(z), their_pictures(reference, z)) < 1e-5


@torch.no_grad()
@pytest.mark.parametrize("drop", [0, 1, 4])
def test_other_clips_follow_diffusers_too(drop):
    reference, _ = small_tiles(token_drop=drop, spatial_padding_mode="constant")
    fast = accelerate(reference)
    for frames in (9, 34, 40):
        x = noise(1, 3, frames, 8, 8)
        assert relative_error(*(each.encode(x).latent_dist.parameters for each in (fast, reference))) < 1e-5
    for latents in (5, 9, 11):
        z = noise(1, 4, latents, 2, 2)
        assert relative_error(*(each.decode(z).sample for each in (fast, reference))) < 1e-5


@torch.no_grad()
def test_no_frame_is_dropped_and_short_videos_decode(pair):
    reference, vae = pair
    for frames, latents in {1: 1, 3: 2, 6: 7, 17: 7, 23: 12}.items():
        x = noise(1, 3, frames, 8, 10)
        z, reconstruction, _ = vae(x)
        assert (z.shape[2], reconstruction.shape) == (latents, x.shape)
    x = noise(1, 3, 17, 8, 8)
    held = torch.cat([x, *[x[:, :, -1:]] * 5], dim=2)
    assert relative_error(vae.encode(x, unregularized=True)[0], their_moments(reference, held)) < 1e-5
    z = noise(1, 4, 1, 2, 2)
    still = reference._decode_clip(z.expand(-1, -1, 5, -1, -1))[:, :, 3:4]
    assert relative_error(vae.decode(z), 2 * (still * STD + MEAN) - 1) < 1e-5


def test_gradients_are_those_of_diffusers():
    reference, vae = small_tiles()
    reference.requires_grad_()
    x = noise(1, 3, 39, 8, 20).requires_grad_()
    ours = vae.decode(vae.encode(x, sample=False))
    theirs = their_pictures(reference, their_moments(reference, x)[:, :4])
    weights = (
        [x, vae.encoder.conv_in.weight, vae.decoder.embedding.register_tokens],
        [x, reference.encoder.conv_in.weight, reference.decoder.register_tokens],
    )
    found, expected = map(torch.autograd.grad, (ours.square().sum(), theirs.square().sum()), weights)
    assert max(map(relative_error, found, expected)) < 1e-4


@torch.no_grad()
@pytest.mark.parametrize("lengths", [[1] * 12, [0, 7, 0, 5], [3, 11], [2], [1]])
def test_streams_and_sessions_give_the_whole_call(pair, lengths):
    vae = pair[1]
    z = noise(2, 4, sum(lengths), 5, 2)
    x = noise(2, 3, 4 * sum(lengths) - 3, 20, 8)
    cases = (
        (z, z.split(lengths, 2), vae.decode, vae.decode_stream, vae.decode_session),
        (
            x,
            x.split(max(lengths), 2),
            lambda x: vae.encode(x, sample=False),
            lambda chunks: vae.encode_stream(chunks, sample=False),
            lambda: vae.encode_session(sample=False),
        ),
    )
    for given, chunks, whole, stream, open_session in cases:
        session = open_session()
        pushed = [*map(session.push, chunks)]
        for parts in ([*stream(chunks)], [*pushed, session.fork().close()], [*pushed, session.close()]):
            assert relative_error(torch.cat(parts, dim=2), whole(given)) < 1e-6
    assert torch.cat([*vae.reconstruct_stream(x.split(7, 2))], dim=2).shape == x.shape


@torch.no_grad()
def test_a_session_gives_a_clip_as_soon_as_it_has_its_latents(pair):
    session = pair[1].decode_session()
    lengths = [session.push(z).shape[2] for z in noise(1, 4, 12, 2, 2).split(1, 2)]
    assert (lengths, session.close().shape[2]) == ([0] * 6 + [17] + [0] * 4 + [17], 5)


def results_under(vae, plan, x):
    vae = copy.deepcopy(vae)
    vae.plan = plan
    x = x.clone().requires_grad_()
    y = vae(x, seeds=range(len(x)))[1]
    x_gradient, *shares = torch.autograd.grad(y.square().sum(), [x, *vae.parameters()])
    with torch.no_grad():
        streamed = torch.cat([*vae.reconstruct_stream(x.split(9, 2))], dim=2)
    return y, streamed, x_gradient, vae.grid.sum(torch.cat([share.flatten() for share in shares]))


def least_memory(vae, x):
    with pytest.raises(OverBudgetError) as refusal:
        results_under(vae, Plan(memory=1), x)
    return refusal.value.least


def check_plans(vae, ranks):
    vae = copy.deepcopy(vae).double()
    for shape in [(2, 3, 23, 8, 20), (1, 3, 5, 8, 8)]:  # the second has fewer tiles than ranks
        x = noise(*shape, dtype=torch.float64)
        expected = results_under(vae, Plan(), x)
        for settings in ({}, {"chunk_frames": 1, "micro_batch": 1}, {"memory": least_memory(vae, x)}):
            found = results_under(vae, Plan(**ranks, **settings), x)
            assert max(map(relative_error, found, expected)) < 1e-10


def check_ranks(vae):
    check_plans(vae, {"time": 2})
    with torch.no_grad():
        z = noise(1, 4, 12, 2, 5)
        expected = vae.decode(z)
        vae.plan = Plan(time=2)
        runs = []
        vae.decoder.embedding.register_forward_hook(lambda *_: runs.append(1))
        shard = vae.decode(z, output_cp=True)
    assert len(runs) == 2  # of four tiles
    assert relative_error(shard, expected.tensor_split(2, dim=2)[vae.grid.rank]) < 1e-6


def test_every_plan_gives_one_result_and_its_gradients(pair):
    launch(check_ranks, 2, pair[1])


@pytest.mark.parametrize(
    ("gradients", "dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.bfloat16)]
)
def test_the_published_model_stays_within_its_least_budget(gradients, dtype):
    with torch.device("meta"):
        vae = load_vae(random_diffusers_model("AutoencoderKLMiniMaxH3", decoder_num_layers=4), dtype, "meta")
    z = torch.empty(1, 24, 12, 16, 20, device="meta")
    vae.plan = Plan(memory=1)
    with torch.set_grad_enabled(gradients):
        with pytest.raises(OverBudgetError, match="smaller type or size") as refusal:
            vae.decode(z)
        vae.plan = Plan(memory=refusal.value.least)
        with LiveBytes() as live:
            y = vae.decode(z)
            if gradients:
                y.sum().backward()
    assert refusal.value.least / 4 < live.peak <= refusal.value.least


def test_what_cannot_work_is_refused(pair):
    vae = copy.deepcopy(pair[1])
    z = noise(1, 4, 7, 2, 2)
    with pytest.raises(UserError, match="looks ahead"):
        vae.decode(z, clear_fake_cp_cache=False)
    vae.plan = Plan(tiles=True)
    with pytest.raises(UserError, match="tiles of its own"):
        vae.decode(z)
    config = vae.architecture
    config["params"]["decoder_config"]["params"]["token_drop"] = 0
    with pytest.raises(UserError, match="same clips"):
        load_vae(None, config=config)
    with pytest.raises(UserError, match="cannot decode 2 latent frames"):
        accelerate(pair[0]).decode(z[:, :, :2])


@torch.no_grad()
@pytest.mark.parametrize("tiles", [None, (16, 12, 4, 8)])
def test_accelerate_follows_the_tiles_that_are_set_and_odd_sizes(tiles):
    reference = reference_of(**TINY)
    fast = accelerate(reference)
    for vae in (reference, fast):
        vae.enable_tiling(*tiles) if tiles else vae.disable_tiling()
    for size in [(1, 18, 23), (17, 22, 13), (24, 20, 16)]:
        x = noise(1, 3, *size)
        assert relative_error(*(each.encode(x).latent_dist.parameters for each in (fast, reference))) < 1e-5
    z = noise(1, 4, 9, 5, 6)
    assert relative_error(*(each.decode(z).sample for each in (fast, reference))) < 1e-5
    compiled = torch.compile(lambda z: fast.decode(z).sample + 0, backend="aot_eager", fullgraph=True)
    assert relative_error(compiled(z), reference.decode(z).sample) < 1e-5


@torch.no_grad()
def test_half_precision_is_as_good_as_that_of_diffusers(tmp_path):
    reference = reference_of(**TINY)
    reference.save_pretrained(tmp_path)
    mixed = type(reference).from_pretrained(tmp_path, torch_dtype=torch.bfloat16)
    z = noise(1, 4, 7, 3, 3)
    exact = reference.decode(z).sample
    theirs, ours = (each.decode(z).sample for each in (mixed, accelerate(mixed)))
    with torch.autocast("cpu", torch.bfloat16):
        cast = accelerate(reference).decode(z).sample
    assert ours.dtype == theirs.dtype
    assert max(relative_error(each, exact) for each in (ours, cast)) < 1.5 * relative_error(theirs, exact)


@torch.no_grad()
def test_exports_load_back_and_the_single_file_has_the_publishers_layout(tmp_path):
    reference = reference_of(**TINY | PUBLISHED_SHAPE)
    vae = load_vae(reference)
    vae.save_pretrained(tmp_path / "folder")
    torch.testing.assert_close(
        type(reference).from_pretrained(tmp_path / "folder").state_dict(), reference.state_dict()
    )
    vae.save_pretrained(tmp_path / "ours.safetensors")
    tensors = load_file(tmp_path / "ours.safetensors")
    block = reference.decoder.transformer_blocks[1]
    fused = tensors["decoder.transformer_blocks.1.attn.to_qkv.weight"]
    assert torch.equal(fused[192 + 64 : 192 + 128], block.attn.to_k.weight[64:])  # the second head's key
    assert torch.equal(
        tensors["decoder.transformer_blocks.1.ff.w1.bias"][:512], block.ff.net[0].proj.bias[512:]
    )
    named = ["decoder.mask_token", "decoder.x_embedder.bias", "encoder.down.3.downsample.conv.weight"]
    assert {*named, "decoder.transformer_blocks.0.attn.to_out.bias", "quant_conv.bias"} <= tensors.keys()

    save_file(tensors, tmp_path / "bare.safetensors")
    for source in (tmp_path / "ours.safetensors", tmp_path / "bare.safetensors"):
        loaded = load_vae(source)
        assert (loaded.architecture, loaded.latent_scale) == (vae.architecture, vae.latent_scale)
        torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)
    loaded = load_vae(reference.state_dict())
    assert not loaded.has_latent_scale
    torch.testing.assert_close(loaded.state_dict(), vae.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_it_converts_to_upscale_and_to_alpha(pair):
    vae = pair[1]
    z = noise(1, 4, 7, 2, 4)  # one tile, since a larger picture fades in finer steps
    x = vae.decode(z)
    doubled = x.repeat_interleave(2, 3).repeat_interleave(2, 4)
    torch.testing.assert_close(upscale_decoder(vae).decode(z), doubled)
    torch.testing.assert_close(add_alpha(vae).decode(z), torch.cat([x, torch.ones_like(x[:, :1])], dim=1))


def test_a_data_set_leaves_out_the_latents_of_padding(pair, tmp_path):
    write_video(tmp_path / "clips" / "a.mkv", noise(3, 30, 16, 16).clamp(-1, 1), 24, lossless=True)
    encode_videos(pair[1], tmp_path / "clips", tmp_path / "latents")
    assert LatentDataset(tmp_path / "latents")[0]["latent"].shape == (4, 7, 4, 4)


@torch.no_grad()
def test_a_student_has_fewer_heads_and_the_same_clips(tmp_path):
    reference = reference_of(**TINY | {"decoder_num_attention_heads": 8})
    teacher = load_vae(reference)
    student = build_student(teacher)
    student.save_pretrained(tmp_path)
    exported = type(reference).from_pretrained(tmp_path)
    assert exported.config.decoder_num_attention_heads == 2
    z = noise(1, 4, 7, 2, 2)
    assert relative_error(student.decode(z), their_pictures(exported, z)) < 1e-5
    with pytest.raises(UserError, match="in clips of 5 latents with a tail of 2, and the decoder without"):
        build_student(teacher, {"target": "vae_modules.compact.CompactDecoder"})


@torch.no_grad()
@pytest.mark.parametrize("frames", [19, 30])
def test_comfyuis_files_hold_the_frames_that_it_keeps(pair, tmp_path, frames):
    reference, vae = pair
    write_video(clip := tmp_path / "clips" / "a.mkv", noise(3, frames, 8, 8).clamp(-1, 1), 24, lossless=True)
    encode_videos(vae, clip.parent, tmp_path / "latents", format="comfyui")
    mean = their_moments(reference, read_video(clip)[0][None])[:, :4]
    stored = load_file(tmp_path / "latents" / "a.mkv.latent")["latent_tensor"]
    torch.testing.assert_close(stored, (mean - 0.25) / 2, rtol=0, atol=1e-4)


def test_it_fine_tunes(data, tmp_path):
    reference_of(**TINY).save_pretrained(source := tmp_path / "source")
    train(tmp_path / "run", data, f"args.load={source}", "args.train_iters=2", shrink=SMALL_DATA)
    before, after = (load_vae(path, ema=False).state_dict() for path in (source, tmp_path / "run"))
    assert not [name for name in before if torch.equal(before[name], after[name])]


@pytest.mark.full
@torch.no_grad()
def test_the_published_size_equals_diffusers():
    reference = reference_of()
    fast = accelerate(reference)  # which shares the 10 GB of weights
    x, z = noise(1, 3, 5, 32, 272), noise(1, 24, 7, 1, 17)
    errors = [
        relative_error(*(each.encode(x).latent_dist.parameters for each in (fast, reference))),
        relative_error(*(each.decode(z).sample for each in (fast, reference))),
    ]
    assert max(errors) < 1e-4

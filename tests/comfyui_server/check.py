"""Our nodes against the stock loader, through the HTTP API, with full-size models of random weights."""

import functools
import os
import re
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from sgm.data import read_video, write_video
from tests.comfyui_server import stock_nodes
from tests.comfyui_server.client import NodeError, node, serving, wait_for
from tests.helpers.reference import relative_error, tiny_diffusers_model
from vae_modules import load_vae

TOLERANCE = 1e-4
TILES = {"tile_size": 64, "overlap": 0, "temporal_size": 8, "temporal_overlap": 4}
# Frames, height and width. Neither side is a whole number of latents.
SIZES = {"wan21": (10, 34, 51), "wan22": (5, 34, 51), "sd": (2, 75, 83), "flux": (1, 34, 51)}
SIZES |= {"ltx": (9, 66, 99)}


def start(folders):
    comfyui = Path(os.environ["COMFYUI"]).absolute()
    return serving(comfyui, os.environ["COMFYUI_PYTHON"], folders.mktemp("comfyui"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with start(tmp_path_factory) as server:
        system = server.request("/system_stats")["system"]
        print(f"\nComfyUI {system['comfyui_version']}, PyTorch {system['pytorch_version']}")
        yield server


@pytest.fixture
def fresh_server(tmp_path_factory):
    """Pages that earlier tests left in the allocator would hide any growth of memory."""
    with start(tmp_path_factory) as server:
        yield server


@pytest.fixture(scope="module")
def model(server):
    @functools.cache
    def written(name):
        server.run(node("WriteModel", name=name).graph())
        return f"{name}.safetensors"

    return written


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stock(file):
    return node("VAELoader", vae_name=file)


def loaded(file, memory_gib=6):
    return node("HaloVAELoader", vae_name=file, memory_gib=memory_gib, dtype="auto")


def made_exact(vae):
    return node("HaloVAEMakeExact", vae=vae, memory_gib=6)


def to_video(samples, vae, prefix):
    options = {"fps": 8, "filename_prefix": prefix, "format": "mkv", "lossless": True}
    return node("HaloVAEDecodeToVideo", samples=samples, vae=vae, **options)


def tensors_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, torch.Tensor) else []


def assert_same(what, ours, theirs):
    pairs = zip(tensors_in(ours), tensors_in(theirs), strict=True)
    error = max(relative_error(*pair) for pair in pairs)
    print(f"\n{what}: {error:.1e}", end=" ")
    assert error < TOLERANCE


@pytest.mark.parametrize("family", SIZES)
def test_both_nodes_encode_and_decode_as_the_stock_loader_does(server, model, family):
    file = model(family)
    pixels = server.give(torch.rand(*SIZES[family], 3))
    latent = server.value(node("VAEEncode", pixels=pixels, vae=stock(file)))
    samples = server.give(latent["samples"])[1]
    pictures = server.value(node("SeededDecode", samples=samples, vae=stock(file)))
    assert 0.02 < pictures.std() < 0.45, "blank or saturated pictures would hide an error"
    for name, vae in {"made exact": made_exact(stock(file)), "loaded": loaded(file)}.items():
        ours = server.value(node("VAEEncode", pixels=pixels, vae=vae))
        assert_same(f"{family}, {name}, encode", ours, latent)
        ours = server.value(node("SeededDecode", samples=samples, vae=vae))
        assert_same(f"{family}, {name}, decode", ours, pictures)


@pytest.mark.parametrize("family", SIZES)
def test_the_stock_loader_reads_our_export_as_the_file_that_it_came_from(server, model, family):
    file = model(family)
    folder = server.base / "models/vae"
    load_vae(folder / file, torch.bfloat16).save_pretrained(folder / f"exported_{file}")
    pixels = server.give(torch.rand(*SIZES[family], 3))
    results = []
    for vae in (stock(f"exported_{file}"), stock(file)):
        latent = server.value(node("VAEEncode", pixels=pixels, vae=vae))["samples"]
        results.append([latent, server.value(node("SeededDecode", samples=server.give(latent)[1], vae=vae))])
    assert_same(f"{family}, exported", *results)


def test_ltx_follows_the_header_that_it_was_built_with_and_shows_its_statistics(server, model):
    file = model("ltx")
    samples = server.give(torch.randn(1, 128, 2, 2, 2))[1]
    built = node("WithHeader", name=file, config='{"spatial_padding_mode": "zeros", "causal_decoder": true}')
    theirs = server.value(node("SeededDecode", samples=samples, vae=built))
    assert_same("header", server.value(node("SeededDecode", samples=samples, vae=made_exact(built))), theirs)
    theirs = server.value(node("Statistics", samples=samples, vae=built))
    assert_same("statistics", server.value(node("Statistics", samples=samples, vae=loaded(file))), theirs)


def test_every_stock_node_that_takes_a_vae_is_run_or_has_a_reason(server):
    run = {kind for kind, *_ in stock_nodes.CONDITIONING} | stock_nodes.WITH_TESTS_OF_THEIR_OWN
    listed = stock_nodes.taking_a_vae(server)
    print(f"\n{len(listed)} stock nodes take a VAE, and {len(run)} are run", end=" ")
    assert listed - stock_nodes.NOT_RUN.keys() == run


@pytest.mark.parametrize(("kind", "family", "frames"), stock_nodes.CONDITIONING)
def test_stock_nodes_give_what_they_give_with_the_stock_loader(server, model, kind, family, frames):
    description = server.request(f"/object_info/{kind}")[kind]
    inputs = stock_nodes.filled(server, description, family, frames)
    file = model(family)

    def results(vae):
        return [server.value(output) for output in stock_nodes.outputs_of(description, inputs | {"vae": vae})]

    steps = len(server.request("/probe")["progress"])
    ours = results(loaded(file))
    assert len(server.request("/probe")["progress"]) > steps, "the node did not run the VAE"
    theirs = results(node("NarrowWan", name=file) if family == "narrow_wan21" else stock(file))
    assert_same(f"{kind}, {family}", ours, theirs)


def test_the_tiled_nodes_are_exact_if_that_fits_and_tile_if_not(server, model):
    file = model("sd")
    pixels = server.give(torch.rand(1, 128, 128, 3))
    latent = node("VAEEncode", pixels=pixels, vae=stock(file))
    ours = server.value(node("VAEEncodeTiled", pixels=pixels, vae=loaded(file), **TILES))
    assert_same("VAEEncodeTiled", ours, server.value(latent))
    ours = server.value(node("VAEDecodeTiled", samples=latent, vae=loaded(file), **TILES))
    theirs = server.value(node("VAEDecode", samples=latent, vae=stock(file)))
    assert_same("VAEDecodeTiled", ours, theirs)

    samples = server.give(torch.randn(1, 4, 48, 48))[1]
    tight = loaded(file, memory_gib=0.25)
    with pytest.raises(NodeError, match="Raise memory_gib to") as refusal:
        server.value(node("VAEDecode", samples=samples, vae=tight))
    assert not re.search(r"plan\.", str(refusal.value))
    tiled = server.value(node("VAEDecodeTiled", samples=samples, vae=tight, **TILES | {"tile_size": 128}))
    assert tiled.shape == (1, 384, 384, 3)
    assert tiled.std() > 0.02


def test_a_checkpoints_vae_is_made_exact_and_saved(server, model):
    file = model("wan21")
    checkpoint = node("CheckpointLoaderSimple", ckpt_name=model("checkpoint"))
    samples = server.give(torch.randn(1, 16, 2, 4, 4))[1]
    theirs = server.value(node("VAEDecode", samples=samples, vae=checkpoint[2]))
    ours = server.value(node("VAEDecode", samples=samples, vae=made_exact(checkpoint[2])))
    assert_same("a checkpoint's", ours, theirs)

    weights = load_file(server.base / "models" / "vae" / file)
    for name, vae in {"made": made_exact(checkpoint[2]), "loaded": loaded(file)}.items():
        server.run(node("VAESave", vae=vae, filename_prefix=f"{name}_vae").graph())
        parts = {"model": checkpoint[0], "clip": checkpoint[1], "vae": vae}
        server.run(node("CheckpointSave", **parts, filename_prefix=f"{name}_all").graph())
        parts = {"model": checkpoint[0], "clip_vision": stock_nodes.stand_in("CLIP_VISION"), "vae": vae}
        server.run(node("ImageOnlyCheckpointSave", **parts, filename_prefix=f"{name}_image").graph())
        for stem, prefix in {f"{name}_vae": "", f"{name}_all": "vae.", f"{name}_image": "vae."}.items():
            path = server.base / "output" / f"{stem}_00001_.safetensors"
            saved = load_file(path)
            assert all(torch.equal(saved[prefix + key].bfloat16(), weights[key]) for key in weights)
            del saved
            path.unlink()


def test_what_cannot_work_is_refused(server, model):
    vae = loaded(model("sd"))
    with pytest.raises(NodeError, match="at least 8x8"):
        server.value(node("VAEEncode", pixels=server.give(torch.rand(1, 5, 5, 3)), vae=vae))
    with pytest.raises(NodeError, match="has 3 frames"):
        server.value(node("VAEDecode", samples=server.give(torch.rand(1, 4, 3, 2, 2))[1], vae=vae))
    with pytest.raises(NodeError, match="cannot be made exact"):
        server.value(made_exact(stock("pixel_space")))


# The weight by which ComfyUI knows each, and its shape.
UNSUPPORTED = {
    "cosmos": ("decoder.unpatcher3d.wavelets", [2]),
    "stable_cascade": ("backbone.1.0.block.0.1.num_batches_tracked", []),
    "stable_video_diffusion": ("decoder.mid.block_1.mix_factor", [1]),
    "stable_audio": ("decoder.layers.1.layers.0.beta", [2048]),
}


@pytest.mark.parametrize("family", UNSUPPORTED)
def test_the_vaes_of_other_families_are_refused(server, family):
    key, shape = UNSUPPORTED[family]
    with pytest.raises(NodeError, match="cannot be made exact"):
        server.value(made_exact(node("KnownBy", key=key, shape=str(shape))))


def test_a_video_file_holds_the_stock_decode_and_the_bar_follows_it(server, model):
    file = model("wan21")
    samples = server.give(torch.randn(1, 16, 4, 4, 6))[1]
    prompt = server.post(to_video(samples, loaded(file), "whole").graph())
    server.outcome(prompt)
    steps = server.progress(prompt)
    assert steps == sorted(set(steps))
    assert len(steps) > 50
    assert steps[-2:] == [99, 100]
    frames, fps = read_video(server.base / "output" / "whole_00001_.mkv")
    theirs = server.value(node("VAEDecode", samples=samples, vae=stock(file)))
    assert fps == 8
    assert (frames.movedim(0, -1) / 2 + 0.5 - theirs).abs().max() < 0.5 / 255 + TOLERANCE


def test_an_interrupt_stops_a_decode_and_leaves_no_file(server, model):
    samples = server.give(torch.randn(1, 16, 100, 8, 8))[1]
    prompt = server.post(to_video(samples, loaded(model("wan21")), "stopped/video").graph())
    wait_for(lambda: len(server.progress(prompt)) > 2)
    start = time.monotonic()
    server.request("/interrupt", {})
    assert server.outcome(prompt)["status"]["messages"][-1][0] == "execution_interrupted"
    print(f"\nstopped in {time.monotonic() - start:.2f} s", end=" ")
    assert server.progress(prompt)[-1] < 50
    assert not any((server.base / "output" / "stopped").iterdir())


def test_comfyui_lists_the_model_unloads_it_and_loads_it_again(server, model):
    vae = loaded(model("sd"))
    z = torch.randn(1, 4, 4, 4)
    before = server.value(node("VAEDecode", samples=server.give(z)[1], vae=vae))
    assert "HaloVAE" in server.request("/probe")["loaded"]
    server.request("/free", {"unload_models": True})
    wait_for(lambda: not server.request("/probe")["loaded"])
    assert torch.equal(server.value(node("VAEDecode", samples=server.give(z)[1], vae=vae)), before)
    assert server.request("/probe")["loaded"] == ["HaloVAE"]


def test_the_memory_of_a_video_file_is_flat_in_its_length(fresh_server):
    server = fresh_server
    # A narrow model, so that the frames are most of the memory. Only our loader takes it.
    tiny = load_vae(tiny_diffusers_model("wan21"))
    tiny.save_pretrained(server.base / "models" / "vae" / "narrow.safetensors")
    vae = loaded("narrow.safetensors")
    process = psutil.Process(server.process.pid)

    def peak(latents, whole=False):
        samples = server.give(torch.randn(1, 4, latents, 24, 24))[1]
        pictures = node("Write", value=node("VAEDecode", samples=samples, vae=vae), name="long.pt")
        prompt = server.post((pictures if whole else to_video(samples, vae, "long")).graph())
        readings = []
        wait_for(lambda: readings.append(process.memory_info().rss) or server.request(f"/history/{prompt}"))
        assert server.outcome(prompt)["status"]["completed"]
        return max(readings) / 2**20

    peak(25)  # long enough to fill the codec's look-ahead, and the allocator's pools
    short = peak(25)
    long = peak(250)
    frames = 900 * 3 * 192**2 * 4 / 2**20
    print(f"\n97 frames: {short:.0f} MiB; 997: {long:.0f} MiB, for {frames:.0f} MiB more of frames", end=" ")
    assert long - short < frames / 8
    held = peak(250, whole=True)
    print(f"\nVAE Decode of 997 frames: {held:.0f} MiB", end=" ")
    assert held - long > frames / 2, "the readings would not show growth"


def test_the_example_workflow_is_listed_and_runs(server, model):
    (name,) = server.request("/workflow_templates")["halo_vae"]
    workflow = server.request(f"/api/workflow_templates/halo_vae/{name}.json")
    vaes = server.base / "models" / "vae"
    (vaes / "wan_2.1_vae.safetensors").hardlink_to(vaes / model("wan21"))
    write_video(server.base / "input" / "clip.mp4", torch.rand(3, 5, 32, 48) * 2 - 1, 12)
    links = {number: [str(origin), slot] for number, origin, slot, *_ in workflow["links"]}
    graph = {}
    for each in workflow["nodes"]:
        kind = each["type"]
        sockets = {socket["name"] for socket in each["inputs"] if "widget" not in socket}
        names = server.request(f"/object_info/{kind}")[kind]["input_order"]["required"]
        widgets = [name for name in names if name not in sockets]
        inputs = dict(zip(widgets, each["widgets_values"], strict=True))
        inputs |= {socket["name"]: links[socket["link"]] for socket in each["inputs"]}
        graph[str(each["id"])] = {"class_type": kind, "inputs": inputs}
    (path,) = server.run(graph)
    frames, fps = read_video(path)
    assert (frames.shape, fps) == ((3, 5, 32, 48), 12)

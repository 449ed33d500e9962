"""Custom nodes for the check, which run inside the server: random models, and tensors to and from files."""

import json
from pathlib import Path
from types import SimpleNamespace

import comfy.ops
import folder_paths
import torch
from aiohttp import web
from comfy import latent_formats, model_management, sd
from comfy.controlnet import ControlNet
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL
from comfy.ldm.wan import vae as wan21
from comfy.ldm.wan import vae2_2 as wan22
from comfy.ldm.wan.model import WanModel
from comfy.model_patcher import ModelPatcher
from safetensors.torch import load_file, save_file
from server import PromptServer

SERVER = PromptServer.instance
CPU = torch.device("cpu")
WAN = {"dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "temperal_downsample": [False, True, True]}
IMAGE = {"double_z": True, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 128}
IMAGE |= {"ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": []}
MODELS = {
    "wan21": lambda: wan21.WanVAE(dim=96, z_dim=16, **WAN),
    "narrow_wan21": lambda: wan21.WanVAE(dim=8, z_dim=16, **WAN),
    "wan22": lambda: wan22.WanVAE(dim=160, z_dim=48, **WAN),
    "sd": lambda: AutoencoderKL(ddconfig=IMAGE | {"z_channels": 4}, embed_dim=4),
    "flux": lambda: AutoencoderKL(ddconfig=IMAGE | {"z_channels": 16}, embed_dim=16),
    "ltx": lambda: VideoVAE(version=1),  # 0.9.1, which has a timestep and both kinds of noise
}


def random_weights(model):
    """ComfyUI's layers start uninitialised."""
    torch.manual_seed(0)
    weights = {}
    for name, tensor in model.state_dict().items():
        value = torch.randn(tensor.shape)
        if name.endswith("timestep_scale_multiplier"):
            value.fill_(1000)
        elif name.endswith(("gamma", "std-of-means")) or (name.endswith("weight") and value.ndim == 1):
            value.mul_(0.1).add_(1)
        elif name.endswith("weight"):
            value.mul_(0.7 * value[0].numel() ** -0.5)
        else:
            value.mul_(0.1)
        weights[name] = value.bfloat16()
    return weights


def write_model(name):
    with torch.device("meta"):
        if name == "checkpoint":
            operations = comfy.ops.disable_weight_init
            model = WanModel(dim=128, ffn_dim=128, num_heads=1, num_layers=1, operations=operations)
        else:
            model = MODELS[name]()
    weights = random_weights(model)
    models = Path(folder_paths.models_dir)
    if name == "flux":
        weights = {key: value for key, value in weights.items() if "quant_conv" not in key}
    if name == "checkpoint":
        weights = {f"model.diffusion_model.{key}": value for key, value in weights.items()}
        weights |= {f"vae.{key}": value for key, value in load_file(models / "vae/wan21.safetensors").items()}
    save_file(weights, models / ("checkpoints" if name == "checkpoint" else "vae") / f"{name}.safetensors")
    return ()


def read(name):
    tensor = torch.load(Path(folder_paths.get_input_directory(), name))
    return tensor, {"samples": tensor}, tensor[..., 0], [[torch.zeros(1, 4, 4096), {}]]


def write(value, name):
    torch.save(value, Path(folder_paths.get_output_directory(), name))
    return ()


def seeded_decode(vae, samples):
    torch.manual_seed(0)
    return (vae.decode(samples["samples"]),)


def statistics(vae, samples):
    """What LTX's latent upsampler, which is newer than some servers, asks of a VAE."""
    return (vae.first_stage_model.per_channel_statistics.un_normalize(samples["samples"]),)


def with_header(name, config):
    """As a checkpoint's loader builds a VAE. The stock Load VAE drops the header."""
    weights = load_file(folder_paths.get_full_path("vae", name))
    with torch.device("meta"):
        guessed = VideoVAE(version=1).guess_config(1)
    header = json.dumps({"vae": guessed | json.loads(config)})
    return (sd.VAE(sd=weights, metadata={"config": header}),)


def known_by(key, shape):
    """The stock VAE of the family that ComfyUI knows by this key, with weights of no use."""
    return (sd.VAE(sd={key: torch.ones(json.loads(shape))}),)


def narrow_wan(name):
    """The stock VAE, round a narrow network. Its loader builds Wan at full width whatever the file holds."""
    weights = load_file(folder_paths.get_full_path("vae", name))
    vae = sd.VAE(sd={"decoder.middle.0.residual.0.gamma": torch.ones(384, 1, 1, 1)})  # by which it knows Wan
    vae.first_stage_model = MODELS["narrow_wan21"]().eval()
    vae.first_stage_model.load_state_dict(weights)
    vae.patcher = ModelPatcher(vae.first_stage_model, CPU, CPU)
    return (vae,)


class HintEcho(torch.nn.Module):
    dtype = torch.float32

    def forward(self, hint, **_):
        return {"output": [hint.clone()]}


def stand_ins():
    """Models that hand on what the VAE gave them, inside ComfyUI's own ControlNet and patcher."""
    clip = SimpleNamespace(
        tokenize=lambda prompt, **_: prompt,
        encode_from_tokens_scheduled=lambda tokens: [[torch.zeros(1, 4, 8), {}]],
    )
    clip_vision = SimpleNamespace(
        encode_image=lambda image: SimpleNamespace(image_embeds=torch.ones(1, 8)), get_sd=dict
    )
    control_net = ControlNet(
        HintEcho(), compression_ratio=1, latent_format=latent_formats.SD3(), load_device=CPU, concat_mask=True
    )
    patch = SimpleNamespace(
        additional_in_dim=4,
        process_input_latent_image=lambda latent: latent.flatten(2).mT,
        control_block=lambda tokens, hint, index: hint,
    )
    model = ModelPatcher(torch.nn.Identity(), CPU, CPU)
    return clip, clip_vision, control_net, model, SimpleNamespace(model=patch)


# Both steps sample at another size than the hint's, which is then scaled by the VAE's compression.
def control_step(conditioning):
    control = conditioning[0][1]["control"]
    sampling = SimpleNamespace(timestep=lambda sigma: sigma, calculate_input=lambda sigma, x: x)
    control.pre_run(SimpleNamespace(model_sampling=sampling), lambda percent: 1 - percent)
    x = torch.zeros(1, 16, 6, 10)
    result = control.get_control(x, torch.tensor([0.5]), {"c_crossattn": conditioning[0][0]}, 1, {})
    control.cleanup()
    return (result,)


def patch_step(model):
    (patch,) = model.model_options["transformer_options"]["patches"]["double_block"]
    step = {"x": torch.zeros(1, 16, 1, 6, 10), "img": torch.zeros(1, 60, 17), "block_index": 0}
    return (patch(step)["img"],)


class Anything(str):
    def __ne__(self, other):
        return False


def node(function, returns, **inputs):
    class Node:
        RETURN_TYPES = returns
        FUNCTION = "run"
        OUTPUT_NODE = not returns
        run = staticmethod(function)

        @staticmethod
        def INPUT_TYPES():
            return {"required": {name: (kind,) for name, kind in inputs.items()}}

    return Node


NODE_CLASS_MAPPINGS = {
    "WriteModel": node(write_model, (), name="STRING"),
    "Read": node(read, ("IMAGE", "LATENT", "MASK", "CONDITIONING"), name="STRING"),
    "Write": node(write, (), value=Anything("*"), name="STRING"),
    "SeededDecode": node(seeded_decode, ("IMAGE",), vae="VAE", samples="LATENT"),
    "Statistics": node(statistics, ("IMAGE",), vae="VAE", samples="LATENT"),
    "WithHeader": node(with_header, ("VAE",), name="STRING", config="STRING"),
    "KnownBy": node(known_by, ("VAE",), key="STRING", shape="STRING"),
    "NarrowWan": node(narrow_wan, ("VAE",), name="STRING"),
    "StandIns": node(stand_ins, ("CLIP", "CLIP_VISION", "CONTROL_NET", "MODEL", "MODEL_PATCH")),
    "ControlStep": node(control_step, ("*",), conditioning="CONDITIONING"),
    "PatchStep": node(patch_step, ("*",), model="MODEL"),
}

# The server sends progress only over a websocket, so this keeps a copy.
progress = []
send = SERVER.send_sync


def send_and_keep(event, data, sid=None):
    if event == "progress":
        progress.append(data)
    send(event, data, sid)


SERVER.send_sync = send_and_keep


@SERVER.routes.get("/probe")
async def report(request):
    loaded = [type(patcher.model).__name__ for patcher in model_management.loaded_models() if patcher]
    return web.json_response({"progress": progress, "loaded": loaded})

"""The stock nodes that take a VAE, and how to run each."""

import json

import torch

from tests.comfyui_server.client import node

# A node, the model that it is run on, and its frames.
CONDITIONING = [
    ("VAEEncodeForInpaint", "sd", 1),
    ("InpaintModelConditioning", "sd", 1),
    ("InstructPixToPixConditioning", "sd", 1),
    ("WanImageToVideo", "wan21", 5),
    ("WanFunControlToVideo", "wan21", 5),
    ("Wan22FunControlToVideo", "wan21", 5),
    ("WanFirstLastFrameToVideo", "wan21", 5),
    ("WanFunInpaintToVideo", "wan21", 5),
    ("WanVaceToVideo", "wan21", 5),
    ("WanCameraImageToVideo", "wan21", 5),
    ("WanPhantomSubjectToVideo", "wan21", 1),
    ("WanHuMoImageToVideo", "wan21", 1),
    ("WanAnimateToVideo", "wan21", 5),
    ("WanSoundImageToVideo", "wan21", 5),
    ("HunyuanImageToVideo", "wan21", 5),
    ("CosmosPredict2ImageToVideoLatent", "wan21", 1),
    ("Wan22ImageToVideoLatent", "wan22", 5),
    ("LTXVImgToVideo", "ltx", 9),
    ("LTXVAddGuide", "ltx", 9),
    ("WanSoundImageToVideoExtend", "wan21", 5),
    ("WanTrackToVideo", "wan21", 5),
    ("ControlNetApplyAdvanced", "flux", 1),
    ("ControlNetApplySD3", "flux", 1),
    ("ControlNetInpaintingAliMamaApply", "flux", 1),
    ("ControlNetInpaintingAliMamaApply", "wan21", 1),  # as for Qwen-Image, whose hint has a time axis
    ("QwenImageDiffsynthControlnet", "wan21", 1),
    ("SVD_img2vid_Conditioning", "sd", 1),
    ("SV3D_Conditioning", "sd", 1),
    ("StableZero123_Conditioning", "sd", 1),
    ("StableZero123_Conditioning_Batched", "sd", 1),
    # These scale every picture to a megapixel.
    ("TextEncodeQwenImageEdit", "narrow_wan21", 1),
    ("TextEncodeQwenImageEditPlus", "narrow_wan21", 1),
    # The VAEs that these were made for are refused, but they take others.
    ("CosmosImageToVideoLatent", "wan21", 1),
    ("StableCascade_StageC_VAEEncode", "sd", 1),
    ("StableCascade_SuperResolutionControlnet", "sd", 1),
]
WITH_TESTS_OF_THEIR_OWN = {
    "VAEEncode",
    "VAEDecode",
    "VAEEncodeTiled",
    "VAEDecodeTiled",
    "VAESave",
    "CheckpointSave",
    "ImageOnlyCheckpointSave",
}
NOT_RUN = {
    "VAEEncodeAudio": "takes an audio VAE",
    "VAEDecodeAudio": "takes an audio VAE",
    "VAEDecodeHunyuan3D": "takes a VAE of 3D shapes",
}

_STAND_INS = ("CLIP", "CLIP_VISION", "CONTROL_NET", "MODEL", "MODEL_PATCH")
_TRACKS = [[{"x": x + step / 8, "y": 24} for step in range(121)] for x in (8, 32)]


def _inputs_of(description):
    return description["input"].get("required", {}) | description["input"].get("optional", {})


def taking_a_vae(server):
    return {
        kind
        for kind, description in server.request("/object_info").items()
        if not description["python_module"].startswith("custom_nodes")
        and any(of_type == "VAE" for of_type, *_ in _inputs_of(description).values())
    }


def stand_in(of_type):
    return node("StandIns")[_STAND_INS.index(of_type)]


def filled(server, description, family, frames):
    """A node's inputs, but for its VAE: small pictures and masks, stand-ins for models, and its defaults."""
    given = server.give(torch.rand(frames, 64, 64, 3))
    linked = {"IMAGE": given[0], "MASK": given[2], "CONDITIONING": given[3]}
    linked["LATENT"] = server.give(torch.randn((1, 128, 3, 2, 2) if family == "ltx" else (1, 16, 2, 8, 8)))[1]
    linked |= {of_type: stand_in(of_type) for of_type in _STAND_INS}
    chosen = {"width": 64, "height": 64, "length": frames, "compression": 16}
    chosen |= {"prompt": "", "tracks": json.dumps(_TRACKS)}
    inputs = {}
    for name, (of_type, *options) in _inputs_of(description).items():
        if name in chosen:
            inputs[name] = chosen[name]
        elif isinstance(of_type, list):  # of choices
            inputs[name] = of_type[0]
        elif of_type in linked:
            inputs[name] = linked[of_type]
        elif name in description["input"]["required"] and of_type != "VAE":
            inputs[name] = options[0].get("default")
    return inputs


def outputs_of(description, inputs):
    """A ControlNet or a patched model keeps the VAE and calls it while sampling, so those take a step."""
    made = node(description["name"], **inputs)
    outputs = [made[slot] for slot in range(len(description["output"]))]
    if "control_net" in inputs:
        return [node("ControlStep", conditioning=output) for output in outputs]
    if "model_patch" in inputs:
        return [node("PatchStep", model=output) for output in outputs]
    return outputs

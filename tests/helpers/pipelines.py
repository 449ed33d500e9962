"""diffusers' own pipelines, tiny and random. Prompts come as embeddings, so they need no text encoder."""

import inspect

import diffusers
import torch
from diffusers.pipelines.ltx2.vocoder import LTX2Vocoder

from tests.helpers.reference import tiny_diffusers_model

SIZE = {"height": 32, "width": 48}
LTX_SIZE = {"height": 32, "width": 32}
NO_TEXT = {"tokenizer": None, "text_encoder": None}


def cogvideox(image_to_video=False):
    vae = tiny_diffusers_model("cogvideox")
    transformer = diffusers.CogVideoXTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=16,
        in_channels=8 if image_to_video else 4,
        out_channels=4,
        time_embed_dim=4,
        text_embed_dim=8,
        num_layers=1,
        sample_height=4,
        sample_width=6,
        sample_frames=9,
        max_text_seq_length=4,
    ).eval()
    pipeline = diffusers.CogVideoXImageToVideoPipeline if image_to_video else diffusers.CogVideoXPipeline
    pipe = pipeline(vae=vae, transformer=transformer, scheduler=diffusers.CogVideoXDDIMScheduler(), **NO_TEXT)
    inputs = {"prompt_embeds": torch.randn(1, 4, 8), "num_frames": 9, **SIZE}
    return pipe, inputs | ({"image": torch.rand(1, 3, 32, 48)} if image_to_video else {})


def wan(family):
    vae = tiny_diffusers_model(family)
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=8,
        freq_dim=8,
        ffn_dim=8,
        num_layers=1,
        rope_max_seq_len=32,
    ).eval()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(vae=vae, transformer=transformer, scheduler=scheduler, **NO_TEXT)
    return pipe, {"prompt_embeds": torch.randn(1, 4, 8), "num_frames": 9, "height": 64, "width": 32}


def sdxl_image_to_image():
    vae = tiny_diffusers_model("image")
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8,),
        down_block_types=("CrossAttnDownBlock2D",),
        up_block_types=("CrossAttnUpBlock2D",),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        cross_attention_dim=8,
        addition_embed_type="text_time",
        addition_time_embed_dim=2,
        projection_class_embeddings_input_dim=6 * 2 + 8,
        sample_size=4,
    ).eval()
    pipe = diffusers.StableDiffusionXLImg2ImgPipeline(
        vae=vae,
        unet=unet,
        scheduler=diffusers.DDIMScheduler(),
        tokenizer_2=None,
        text_encoder_2=None,
        add_watermarker=False,
        **NO_TEXT,
    )
    embeddings = {"prompt_embeds": torch.randn(1, 4, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    return pipe, {"image": torch.rand(1, 3, 32, 48), "strength": 0.5, **embeddings}


def flow():
    return {"scheduler": diffusers.FlowMatchEulerDiscreteScheduler(), **NO_TEXT}


def text(*names, width=8):
    """Embeddings under the first name, and their mask under the second."""
    return dict(zip(names, (torch.randn(1, 4, width), torch.ones(1, 4, dtype=torch.long)), strict=False))


def qwen_image():
    vae = tiny_diffusers_model("qwen")
    transformer = diffusers.QwenImageTransformer2DModel(
        2,
        16,
        4,
        1,
        attention_head_dim=12,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(4, 4, 4),
    ).eval()
    pipe = diffusers.QwenImagePipeline(vae=vae, transformer=transformer, **flow())
    return pipe, {**text("prompt_embeds", "prompt_embeds_mask"), "true_cfg_scale": 1.0, **SIZE}


def flux2():
    vae = tiny_diffusers_model("flux2")
    transformer = diffusers.Flux2Transformer2DModel(
        patch_size=1,
        in_channels=16,
        out_channels=None,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=8,
        axes_dims_rope=(2,) * 4,
    ).eval()
    return diffusers.Flux2Pipeline(vae=vae, transformer=transformer, **flow()), text("prompt_embeds") | SIZE


def hunyuan():
    vae = tiny_diffusers_model("hunyuan")
    transformer = diffusers.HunyuanVideo15Transformer3DModel(
        in_channels=9,
        out_channels=4,
        num_attention_heads=2,
        attention_head_dim=8,
        num_layers=1,
        num_refiner_layers=1,
        text_embed_dim=8,
        text_embed_2_dim=8,
        image_embed_dim=8,
        rope_axes_dim=(2, 2, 4),
        task_type="t2v",
    ).eval()
    guider = diffusers.ClassifierFreeGuidance(guidance_scale=1.0)
    pipe = diffusers.HunyuanVideo15Pipeline(
        vae=vae, transformer=transformer, guider=guider, text_encoder_2=None, tokenizer_2=None, **flow()
    )
    embeddings = text("prompt_embeds", "prompt_embeds_mask") | text("prompt_embeds_2", "prompt_embeds_mask_2")
    return pipe, {**embeddings, "num_frames": 9, **SIZE}


def ltx_video():
    vae = tiny_diffusers_model("ltx091")
    transformer = diffusers.LTXVideoTransformer3DModel(
        4,
        4,
        num_attention_heads=2,
        attention_head_dim=6,
        cross_attention_dim=12,
        num_layers=1,
        caption_channels=8,
    ).eval()
    pipe = diffusers.LTXPipeline(vae=vae, transformer=transformer, **flow())
    return pipe, {
        **text("prompt_embeds", "prompt_attention_mask"),
        "num_frames": 9,
        "decode_timestep": 0.05,
        **LTX_SIZE,
    }


def ltx2():
    vae = tiny_diffusers_model("ltx2")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8}
    both = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 16, **sizes}
    transformer = diffusers.LTX2VideoTransformer3DModel(
        **both, **{f"audio_{name}": value for name, value in both.items()}, num_layers=1, caption_channels=16
    )
    connector = {**sizes, "num_layers": 1, "num_learnable_registers": None}
    connectors = diffusers.LTX2TextConnectors(
        caption_channels=16,
        text_proj_in_factor=1,
        **{
            f"{kind}_connector_{name}": value
            for kind in ("video", "audio")
            for name, value in connector.items()
        },
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(
        4, ch_mult=(1,), num_res_blocks=1, latent_channels=2, mel_bins=8
    )
    vocoder = LTX2Vocoder(16, 8, 2, [4], [2], [3], [[1]])
    parts = {"transformer": transformer, "connectors": connectors, "audio_vae": audio_vae, "vocoder": vocoder}
    pipe = diffusers.LTX2Pipeline(vae=vae, **{name: part.eval() for name, part in parts.items()}, **flow())
    unguided = {f"{kind}{name}_scale": 1.0 for kind in ("", "audio_") for name in ("guidance", "modality")}
    unguided |= {"stg_scale": 0.0, "audio_stg_scale": 0.0, "spatio_temporal_guidance_blocks": None}
    return pipe, {
        **text("prompt_embeds", "prompt_attention_mask", width=16),
        "num_frames": 9,
        **unguided,
        **LTX_SIZE,
    }


PIPELINES = {
    **{build.__name__: build for build in (qwen_image, flux2, hunyuan, ltx_video, ltx2)},
    "cogvideox": cogvideox,
    "cogvideox image to video": lambda: cogvideox(image_to_video=True),
    "wan21": lambda: wan("wan21"),
    "wan22": lambda: wan("wan22"),
    "sdxl image to image": sdxl_image_to_image,
}


def generate(pipe, inputs):
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    if "guidance_scale" in inspect.signature(pipe).parameters:
        inputs = {"guidance_scale": 1.0, **inputs}
    torch.manual_seed(0)  # for the noise that a decoder injects
    return pipe(**inputs, num_inference_steps=2, generator=generator, output_type="pt")[0]

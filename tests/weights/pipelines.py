"""diffusers' own pipelines, tiny and random. Prompts come as embeddings, so they need no text encoder."""

import diffusers
import torch

from tests.reference import tiny_diffusers_model

SIZE = {"height": 32, "width": 48}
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


PIPELINES = {
    "cogvideox": cogvideox,
    "cogvideox image to video": lambda: cogvideox(image_to_video=True),
    "wan21": lambda: wan("wan21"),
    "wan22": lambda: wan("wan22"),
    "sdxl image to image": sdxl_image_to_image,
}


def generate(pipe, inputs):
    pipe.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(0)
    return pipe(**inputs, num_inference_steps=2, guidance_scale=1.0, generator=generator, output_type="pt")[0]

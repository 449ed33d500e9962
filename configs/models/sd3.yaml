# The VAE of Stable Diffusion 3 and 3.5: Flux's networks, with another latent scale.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    latent_scale: {scaling_factor: 1.5305, shift_factor: 0.0609}
    encoder_config:
      target: vae_modules.image_vae.ImageEncoder
      params:
        block_out_channels: [128, 256, 512, 512]
        layers_per_block: 2
        latent_channels: 16
        norm_groups: 32
        quant_conv: false
    decoder_config:
      target: vae_modules.image_vae.ImageDecoder
      params:
        block_out_channels: ${...encoder_config.params.block_out_channels}
        layers_per_block: ${...encoder_config.params.layers_per_block}
        latent_channels: ${...encoder_config.params.latent_channels}
        norm_groups: ${...encoder_config.params.norm_groups}
        quant_conv: ${...encoder_config.params.quant_conv}

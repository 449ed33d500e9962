# HunyuanVideo 1.5's VAE at its published size: 32 channels at 4x16x16.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    latent_scale: {scaling_factor: 1.03682}
    encoder_config:
      target: vae_modules.hunyuan.HunyuanEncoder
      params:
        block_out_channels: [128, 256, 512, 1024, 1024]
        layers_per_block: 2
        latent_channels: 32
        temporal_compression: 4
    decoder_config:
      target: vae_modules.hunyuan.HunyuanDecoder
      params:
        block_out_channels: ${...encoder_config.params.block_out_channels}
        layers_per_block: ${...encoder_config.params.layers_per_block}
        latent_channels: ${...encoder_config.params.latent_channels}
        temporal_compression: ${...encoder_config.params.temporal_compression}

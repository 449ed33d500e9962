# SeedVR2's VAE at its published size: 16 channels at 4x8x8.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    latent_scale: {scaling_factor: 0.9152}
    encoder_config:
      target: vae_modules.seedvr.SeedVREncoder
      params:
        block_out_channels: [128, 256, 512, 512]
        layers_per_block: 2
        latent_channels: 16
        temporal_compression: 4
        norm_groups: 32
    decoder_config:
      target: vae_modules.seedvr.SeedVRDecoder
      params:
        block_out_channels: ${...encoder_config.params.block_out_channels}
        layers_per_block: ${...encoder_config.params.layers_per_block}
        latent_channels: ${...encoder_config.params.latent_channels}
        temporal_compression: ${...encoder_config.params.temporal_compression}
        norm_groups: ${...encoder_config.params.norm_groups}

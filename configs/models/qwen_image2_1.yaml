# Qwen-Image 2.1's VAE at its published size: RGBA to 64 channels at 1x16x16.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.wan.QwenImage21Encoder
      params:
        base_dim: 96
        z_dim: 64
        dim_mult: [1, 2, 4, 8, 8]
        num_res_blocks: 2
        temporal_downsample: [false, true, true, true]
        is_residual: true
        image_channels: 4
    decoder_config:
      target: vae_modules.wan.QwenImage21Decoder
      params:
        base_dim: 144
        z_dim: ${...encoder_config.params.z_dim}
        dim_mult: ${...encoder_config.params.dim_mult}
        num_res_blocks: ${...encoder_config.params.num_res_blocks}
        temporal_downsample: ${...encoder_config.params.temporal_downsample}
        is_residual: ${...encoder_config.params.is_residual}
        image_channels: ${...encoder_config.params.image_channels}

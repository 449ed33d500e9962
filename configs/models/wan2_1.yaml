# Wan 2.1's VAE at its published size: 16 channels at 4x8x8.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.wan.WanEncoder
      params:
        base_dim: 96
        z_dim: 16
        dim_mult: [1, 2, 4, 4]
        num_res_blocks: 2
        temporal_downsample: [false, true, true]
        is_residual: false
        patch_size: 1
    decoder_config:
      target: vae_modules.wan.WanDecoder
      params:
        base_dim: ${...encoder_config.params.base_dim}
        z_dim: ${...encoder_config.params.z_dim}
        dim_mult: ${...encoder_config.params.dim_mult}
        num_res_blocks: ${...encoder_config.params.num_res_blocks}
        temporal_downsample: ${...encoder_config.params.temporal_downsample}
        is_residual: ${...encoder_config.params.is_residual}
        patch_size: ${...encoder_config.params.patch_size}

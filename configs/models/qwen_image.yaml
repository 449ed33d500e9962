# Qwen-Image's VAE at its published size, which is Wan 2.1's: 16 channels at 4x8x8.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.wan.QwenImageEncoder
      params:
        base_dim: 96
        z_dim: 16
        dim_mult: [1, 2, 4, 4]
        num_res_blocks: 2
        temporal_downsample: [false, true, true]
    decoder_config:
      target: vae_modules.wan.WanDecoder
      params:
        base_dim: ${...encoder_config.params.base_dim}
        z_dim: ${...encoder_config.params.z_dim}
        dim_mult: ${...encoder_config.params.dim_mult}
        num_res_blocks: ${...encoder_config.params.num_res_blocks}
        temporal_downsample: ${...encoder_config.params.temporal_downsample}

# CogVideoX's VAE at its published size: 16 channels at 4x8x8.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.cp_enc_dec.ContextParallelEncoder3D
      params:
        ch: 128
        ch_mult: [1, 2, 2, 4]
        num_res_blocks: 3
        z_channels: 16
        temporal_compress_times: 4
        norm_groups: 32
        norm_window: 8
        patch_size: [1, 1]
        linear_shortcut: false
    decoder_config:
      target: vae_modules.cp_enc_dec.ContextParallelDecoder3D
      params:
        ch: ${...encoder_config.params.ch}
        ch_mult: ${...encoder_config.params.ch_mult}
        num_res_blocks: ${...encoder_config.params.num_res_blocks}
        z_channels: ${...encoder_config.params.z_channels}
        temporal_compress_times: ${...encoder_config.params.temporal_compress_times}
        norm_groups: ${...encoder_config.params.norm_groups}
        norm_window: ${...encoder_config.params.norm_window}
        patch_size: ${...encoder_config.params.patch_size}
        linear_shortcut: ${...encoder_config.params.linear_shortcut}

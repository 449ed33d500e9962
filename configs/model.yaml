# The quick run's model: CogVideoX's classes, small enough to learn on a CPU in minutes.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.cp_enc_dec.ContextParallelEncoder3D
      params:
        ch: 32
        ch_mult: [1]
        num_res_blocks: 1
        z_channels: 16
        temporal_compress_times: 4
        norm_groups: 1
        norm_window: frame
        patch_size: [4, 8]
        linear_shortcut: true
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

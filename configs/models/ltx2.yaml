# LTX-2's video VAE at its published size: 128 channels at 8x32x32.
model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    encoder_config:
      target: vae_modules.ltx.LTX2Encoder
      params:
        widths: [128, 256, 512, 1024, 2048]
        depths: [4, 6, 6, 2, 2]
        steps: [spatial, temporal, spatiotemporal, spatiotemporal]
        latent_channels: 128
        patch_size: 4
    decoder_config:
      target: vae_modules.ltx.LTXDecoder
      params:
        widths: [128, 256, 512, 1024]
        depths: [5, 5, 5, 5]
        steps: [spatiotemporal, spatiotemporal, spatiotemporal]
        upsample_factor: [2, 2, 2]
        upsample_residual: [true, true, true]
        timestep_conditioning: false
        causal: false
        padding_mode: reflect
        latent_channels: ${...encoder_config.params.latent_channels}
        patch_size: ${...encoder_config.params.patch_size}

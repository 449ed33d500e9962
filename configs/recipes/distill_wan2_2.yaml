# A student of Wan 2.2's decoder with under a sixth of its roofline count. It exports as Wan does.
#   --base configs/recipes/distill.yaml configs/recipes/distill_wan2_2.yaml args.train_data=clips
args:
  experiment_name: distill_wan2_2
  teacher: Wan-AI/Wan2.2-TI2V-5B-Diffusers

model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    decoder_config:
      target: vae_modules.wan.WanDecoder
      params:
        base_dim: 64  # the teacher has 256, and gives the other params

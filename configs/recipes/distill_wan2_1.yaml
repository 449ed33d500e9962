# A student of Wan 2.1's decoder with under a sixth of its roofline count. It exports as Wan does.
#   --base configs/recipes/distill.yaml configs/recipes/distill_wan2_1.yaml args.train_data=clips
args:
  experiment_name: distill_wan2_1
  teacher: Wan-AI/Wan2.1-T2V-1.3B-Diffusers

model:
  target: vae_modules.autoencoder.VideoAutoencoder
  params:
    decoder_config:
      target: vae_modules.wan.WanDecoder
      params:
        base_dim: 20  # the teacher has 96, and gives the other params
